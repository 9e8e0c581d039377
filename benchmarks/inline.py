"""A loop over a million points through the `inline` target, against the forward pass written by hand.

    python benchmarks/inline.py [--cc clang] [--only c fortran numba]

Both sides of each ratio are compiled together with the same flags, take their weights by pointer, run on one thread in
turn, and must agree with the artifact's own answers. A time is the best of several.
"""

import argparse
import ctypes
import functools
import math
import subprocess
import tempfile
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from flax import nnx

from pinnion import export, runtime

POINTS = 1_000_000
FLAGS = ("-O2", "-O3", "-O3 -march=native", "-Ofast -march=native")
NETWORKS = {"pointwise": ((1, 4, 1), jnp.tanh), "eddy": ((27, 20, 3), nnx.relu)}
LOOPS = {  # ours, and then the peers
    "c": {"pointwise": ("header", "libm", "rational"), "eddy": ("header", "rows", "sums")},
    "fortran": {"pointwise": ("module", "intrinsics"), "eddy": ("module", "intrinsics")},
}


def load(folder, name):
    (inputs, hidden, outputs), activation = NETWORKS[name]
    linear = functools.partial(nnx.Linear, bias_init=nnx.initializers.normal(0.5), rngs=nnx.Rngs(0))
    model = nnx.Sequential(linear(inputs, hidden), activation, linear(hidden, outputs))
    program = export.inference(model, {"x": export.rows(inputs)})
    return runtime.load(export.build(program, folder / name, targets=["cpu:host", "inline"]))


def compiled(folder, language, compiler, flags):
    """The loops of inline_loops.c or .f90, by network and name."""
    source = Path(__file__).absolute().with_name("inline_loops.c" if language == "c" else "inline_loops.f90")
    library = folder / f"{language}{FLAGS.index(flags)}.so"
    if "gfortran" in compiler:  # without this it inlines no procedure of this size, and so cannot vectorise the loop
        flags += " -finline-limit=1000"
    includes = [f"-I{name}/inline" for name in NETWORKS]
    command = [
        compiler,
        *flags.split(),
        "-fPIC",
        "-fno-semantic-interposition",
        *includes,
        "-c",
        source,
        "-o",
        "loops.o",
    ]
    subprocess.run(command, cwd=folder, check=True)
    subprocess.run([compiler, "-shared", "loops.o", "-o", library, "-lm"], cwd=folder, check=True)

    def call(function, *arrays):
        function(ctypes.c_long(POINTS), *(ctypes.c_void_p(array.ctypes.data) for array in arrays))

    symbols = ctypes.CDLL(library)
    return {
        name: {way: functools.partial(call, symbols[f"{name}_{way}"]) for way in ways}
        for name, ways in LOOPS[language].items()
    }


def in_numba(nets):
    import numba

    def through(name, kernel):
        @numba.njit
        def loop(w, x, y):
            for i in range(len(x)):
                kernel(x[i], y[i])

        @numba.njit
        def numbers(w, x, y):
            for i in range(len(x)):
                y[i, 0] = kernel(x[i, 0])

        return numbers if name == "pointwise" else loop

    @numba.njit(fastmath=True)
    def pointwise(w, x, y):
        for i in range(len(x)):
            total = w[8]
            for j in range(4):
                total += w[9 + j] * math.tanh(w[4 + j] * x[i, 0] + w[j])
            y[i, 0] = total

    @numba.njit(fastmath=True)
    def eddy(w, x, y):
        h = np.empty(20, np.float32)
        for i in range(len(x)):
            for j in range(20):
                h[j] = w[j]
            for k in range(27):
                for j in range(20):
                    h[j] += x[i, k] * w[20 + 20 * k + j]
            for k in range(3):
                total = w[560 + k]
                for j in range(20):
                    total += max(h[j], np.float32(0)) * w[563 + 3 * j + k]
                y[i, k] = total

    by_hand = {"pointwise": pointwise, "eddy": eddy}
    return {name: {"kernel": through(name, net.kernel()), "loops": by_hand[name]} for name, net in nets.items()}


def compare(title, loops, nets):
    for name, ways in loops.items():
        sizes = NETWORKS[name][0]
        x = np.random.default_rng(0).standard_normal((POINTS, sizes[0]), np.float32)
        weights, expected, best = nets[name].flat_weights(), nets[name](x), dict.fromkeys(ways, math.inf)
        for _ in range(5):
            for way, loop in ways.items():
                y = np.ones_like(expected)
                start = time.thread_time()
                loop(weights, x, y)
                best[way] = min(best[way], (time.thread_time() - start) * 1e9 / POINTS)
                assert np.abs(y - expected).max() < 1e-5, f"{name} {way} is wrong"
        (_, ours), *peers = best.items()
        against = ", ".join(f"{way} {taken:.1f} ns ({taken / ours:.1f}x)" for way, taken in peers)
        print(f"{title:30} {'-'.join(map(str, sizes)):8} {ours:6.1f} ns a point; by hand: {against}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cc", default="gcc")
    parser.add_argument("--fc", default="gfortran")
    parser.add_argument("--only", nargs="+", choices=["c", "fortran", "numba"], default=["c", "fortran", "numba"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        nets = {network: load(folder, network) for network in NETWORKS}
        for language, compiler in (("c", options.cc), ("fortran", options.fc)):
            for flags in FLAGS if language in options.only else ():
                compare(f"{compiler} {flags}", compiled(folder, language, compiler, flags), nets)
        if "numba" in options.only:
            compare("numba", in_numba(nets), nets)


if __name__ == "__main__":
    main()
