"""Time and memory of `train.Mesh` as its cells grow: python benchmarks/meshes.py [cells ...]

Each size runs in a process of its own, on a binary Gmsh file of a square or cube with a quarter cut out.
"""

import itertools
import math
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import meshio
import numpy as np

POINTS = 2**16


def write(path, d, size):
    n = 2 * round((size / math.factorial(d) / 0.75) ** (1 / d) / 2)
    nodes = np.indices([n + 1] * d).reshape(d, -1).T
    low = np.flatnonzero((nodes < n).all(1) & (nodes[:, :2] < n // 2).any(1))
    paths = [np.cumsum([0, *strides]) for strides in itertools.permutations((n + 1) ** np.arange(d))]
    cells = (low[:, None, None] + paths).reshape(-1, d + 1)
    points = np.pad(nodes / n + 0.05 * np.sin(3 * nodes[:, ::-1] / n), ((0, 0), (0, 3 - d)))
    meshio.gmsh.write(path, meshio.Mesh(points, [("triangle" if d == 2 else "tetra", cells)]))
    return len(cells)


def measure(path):
    from pinnion.train._geometry.meshes import Mesh

    random, seconds = np.random.default_rng(0), []

    def timed(function, *arguments, **options):
        start = time.perf_counter()
        result = function(*arguments, **options)
        seconds.append(time.perf_counter() - start)
        return result

    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    mesh = timed(Mesh, path)
    timed(mesh.interior, POINTS, random)
    timed(mesh.interior, POINTS, random, gathered=True)
    timed(mesh.boundary, None, POINTS, random)
    timed(mesh.contains, random.random((POINTS, mesh.dimension)))
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


if __name__ == "__main__":
    print(f"Seconds, for {POINTS:,} points.\n")
    print("| d | cells | read | interior | gathered | boundary | contains | added MB |\n" + "| --- " * 8 + "|")
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as folder, pool:
        for d, size in itertools.product((2, 3), [*map(float, sys.argv[1:])] or (1e4, 1e5, 1e6)):
            path = Path(folder, "mesh.msh")
            cells = pool.submit(write, path, d, size).result()
            seconds, memory = pool.submit(measure, path).result()
            print(f"| {d} | {cells:,} | {' | '.join(f'{s:.2f}' for s in seconds)} | {memory:.0f} |", flush=True)
