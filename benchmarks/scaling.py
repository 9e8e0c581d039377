"""How a call or a step scales: with threads, with MPI ranks, and with ten times the rows or points.

    python benchmarks/scaling.py [--cores 2] [--folder artifacts/scaling]

Each setting runs in a process of its own, and the best of several rounds counts. Artifacts that are already in the
folder are used again: delete it after a change to the exporter.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from pinnion import runtime

ROWS, POINTS, INPUTS, OUTPUTS = 16_384, 8_192, 32, 8
CASES = {
    "predict": f"evaluation, {INPUTS}-128x3-{OUTPUTS}, {ROWS:,} rows",
    "supervised": f"Adam step, the same network, {ROWS:,} rows",
    "adam": f"Burgers, Adam, 2-64x4-1, {POINTS:,} points",
    "gauss_newton": f"Burgers, Gauss-Newton, 2-16x3-1, {POINTS:,} points",
}


def supervised():
    import optax
    from flax import linen

    from pinnion import export

    layers = [part for _ in range(3) for part in (linen.Dense(128), linen.relu)]
    network = linen.Sequential([*layers, linen.Dense(OUTPUTS)])
    variables = network.init(np.zeros(2, np.uint32), np.zeros((1, INPUTS), np.float32))
    return export.training(
        network,
        lambda model, x, y: ((model(x) - y) ** 2).sum(-1),
        optax.adam(1e-3),
        {"x": export.rows(INPUTS)},
        {"y": export.rows(OUTPUTS)},
        variables=variables,
    )


def burgers(case, points):
    import runpy

    import optax

    from pinnion import train

    problem = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "burgers.py"))["problem"]
    if case == "adam":
        options = {"network": train.MLP(64, 4), "optimizer": optax.adam(1e-3), "dtype": "float32"}
    else:
        options = {"network": train.MLP(16, 3), "optimizer": train.GaussNewton()}
    return train.program(problem, points=train.Sobol(points), **options)


def artifact(folder, case, scale):
    by_rows = case in ("predict", "supervised")
    path = folder / ("supervised" if by_rows else f"{case}_{scale}")
    if not path.exists():
        from pinnion import export

        export.build(supervised() if by_rows else burgers(case, POINTS * scale), path, targets=["cpu:host"])
    return path


def peak_memory():
    with open("/proc/self/status") as lines:
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))


def measure(case, path, scale, threads, mpi):
    """In a worker: print the seconds of the best call, and the peak memory beyond the caller's arrays."""
    comm, rows = None, ROWS * scale
    if mpi:
        from mpi4py import MPI

        comm, rows = MPI.COMM_WORLD, rows // MPI.COMM_WORLD.size
    x, y = (np.random.default_rng(0).random((rows, width), np.float32) for width in (INPUTS, OUTPUTS))
    before = peak_memory()
    net = runtime.load(path, threads=threads)
    calls = {"predict": lambda: net(x, out=y), "supervised": lambda: net.step(x, y, comm=comm)}
    call = calls.get(case, lambda: net.step(comm=comm))
    times = []
    for _ in range(3 if scale > 1 else 25):
        if comm:
            comm.Barrier()
        start = time.perf_counter()
        call()
        if comm:
            comm.Barrier()
        times.append(time.perf_counter() - start)
    if not comm or comm.rank == 0:
        print(json.dumps([min(times), peak_memory() - before]))


def in_worker(case, path, scale=1, threads=1, ranks=0):
    launcher = ["mpirun", "-n", str(ranks)] if ranks else []
    job = json.dumps([case, str(path), scale, threads, bool(ranks)])
    as_root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    env = {"OMPI_MCA_hwloc_base_use_hwthreads_as_cpus": "1", "OPENBLAS_NUM_THREADS": "1", **as_root, **os.environ}
    return json.loads(subprocess.check_output([*launcher, sys.executable, __file__, "--worker", job], env=env))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--folder", type=Path, default=Path("artifacts/scaling"))
    parser.add_argument("--rounds", type=int, default=3, help="0 only builds the artifacts")
    parser.add_argument("--case", action="append", choices=CASES)
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return measure(*options.worker)
    paths = {case: [artifact(options.folder, case, scale) for scale in (1, 10)] for case in options.case or CASES}
    cores = options.cores
    if options.rounds:
        print(f"| case | one core | {cores} threads | {cores} ranks | time at 10x | memory at 1x and 10x |")
        print("| --- " * 6 + "|")
    for case, (path, larger) in paths.items() if options.rounds else ():
        settings = [{}, {"threads": cores}, {"ranks": cores}]
        rounds = [[in_worker(case, path, **setting) for setting in settings] for _ in range(options.rounds)]
        (one, memory), (threads, _), (ranks, _) = np.min(rounds, axis=0)
        tenfold, more_memory = in_worker(case, larger, scale=10)
        print(
            f"| {CASES[case]} | {one * 1e3:.1f} ms | {one / threads:.2f}x | {one / ranks:.2f}x | {tenfold / one:.1f}x "
            f"| {memory / 1e6:.0f} MB, {more_memory / 1e6:.0f} MB |",
            flush=True,
        )
    return None


if __name__ == "__main__":
    main()
