"""The differential equations of `examples/`: each one's error and estimate, and where its time goes.

    python benchmarks/cases.py                      every case, then Poisson and Burgers beside DeepXDE (40 minutes)
    python benchmarks/cases.py poisson heat         some cases
    python benchmarks/cases.py deepxde-poisson      one comparison
    python benchmarks/cases.py --reported cosine    the set-ups that users reported, in place of the defaults

Errors are relative L2, on points that training never saw. Compile times are with an empty cache. Both libraries use the
cores that the process is allowed, so `taskset -c 0` gives the figures for one.
"""

import argparse
import contextlib
import functools
import importlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np

from pinnion import train
from pinnion.train._estimating.estimate import Estimator

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "examples"))

# The seconds of training allowed.
CASES = {
    **dict.fromkeys(["boundary_value", "cosine", "lotka_volterra", "three_levels", "bloch"], 60),
    **dict.fromkeys(["heat", "poisson", "inverse"], 60),
    "burgers": 300,
    "schrodinger": 600,
}
RACES = ("deepxde-poisson", "deepxde-burgers")


@functools.cache
def truth(name):
    """Test points, one array for each coordinate, and the exact values there."""
    case = importlib.import_module(name)
    if name == "schrodinger":
        xs, ts, values = case.reference()
        return np.meshgrid(xs, ts, indexing="ij"), values
    points = np.random.default_rng(0).uniform(*case.problem.box.T, (10_000, len(case.problem.coordinates))).T
    return points, case.exact(*points)


def error_of(name, solution):
    if name == "inverse":
        return max(abs(solution.unknowns[rate] - value) for rate, value in importlib.import_module(name).RATES.items())
    points, expected = truth(name)
    return np.linalg.norm(solution(*points) - expected) / np.linalg.norm(expected)


def solve_cold(problem, **options):
    with tempfile.TemporaryDirectory() as cache:
        os.environ["PINNION_CACHE"] = cache
        return train.solve(problem, **options)


@contextlib.contextmanager
def timing_estimates():
    """Gives a list, which gets the seconds of each step in estimating an error."""
    seconds = []

    def timed(method):
        def run(*arguments):
            started = time.perf_counter()
            found = method(*arguments)
            seconds.append(time.perf_counter() - started)
            return found

        return run

    methods = {name: timed(getattr(Estimator, name)) for name in ("__init__", "correct", "gather")}
    with mock.patch.multiple(Estimator, **methods):
        yield seconds


def run_case(name, arguments):
    case, seconds = importlib.import_module(name), CASES[name]
    problem, options = case.problem, getattr(case, "options", {}) | {"seconds": arguments.seconds or seconds}
    if arguments.steps and hasattr(case, "options"):
        options["steps"] = arguments.steps
    options = {} if arguments.defaults else options
    options |= {"tolerance": arguments.tolerance}
    if arguments.reported:
        problem, options = getattr(case, "with_data", problem), case.reported | {"callback": None}
    with timing_estimates() as estimating:
        solution = solve_cold(problem, device=arguments.device, seed=arguments.seed, **options)
    error, share = error_of(name, solution), sum(estimating) / (solution.compile_seconds + solution.seconds)
    print(
        f"{name:16}{error:9.1e}{solution.error:10.1e}{solution.compile_seconds:11.1f}{solution.seconds:9.1f}"
        f"{share:12.0%}{solution.steps:8}  {solution.reason}{', warned' * (not solution.success)}",
        flush=True,
    )
    if arguments.plots:
        arguments.plots.mkdir(parents=True, exist_ok=True)
        solution.plot(arguments.plots / f"{name}.png")


def race(name, arguments):
    """How much sooner we reach the error at which DeepXDE ends."""
    points, expected = truth(name)
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "points.npy"), points.T)
        peer = [sys.executable, str(HERE.resolve() / "deepxde_cases.py"), name, str(arguments.seed)]
        subprocess.run(peer, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        with np.load(Path(folder, "result.npz")) as result:
            goal, theirs = np.linalg.norm(result["u"] - expected) / np.linalg.norm(expected), float(result["seconds"])
    case, started = importlib.import_module(name), time.perf_counter()
    solution = solve_cold(case.problem, steps=0, seed=arguments.seed, **getattr(case, "options", {}))
    compiling, training = time.perf_counter() - started, 0.0
    while (error := error_of(name, solution)) > goal and training < theirs:
        started = time.perf_counter()
        solution.model.fit(1 + solution.steps // 30)
        training += time.perf_counter() - started
    print(f"\n{name}: DeepXDE, with Adam and then L-BFGS, ends at {goal:.1e} after {theirs:.1f} s")
    print(f"  pinnion is at {error:.1e} after {compiling:.1f} s of compiling and {training:.2f} s of training")
    if error <= goal:
        print(
            f"  {theirs / (compiling + training):.1f}x sooner in all, {theirs / training:.0f}x in training", flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join([*CASES, *RACES]))
    parser.add_argument("--reported", action="store_true", help="run the reported set-ups")
    parser.add_argument("--defaults", action="store_true", help="leave out each example's own options")
    parser.add_argument("--tolerance", type=float)
    parser.add_argument("--seconds", type=float, help="the training time, in place of each case's own")
    parser.add_argument("--steps", type=int, help="the steps for Burgers and Schrödinger, which are the long cases")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plots", type=Path, metavar="FOLDER", help="draw each solution there")
    arguments = parser.parse_args()
    known = [*CASES, *RACES]
    if arguments.reported:
        known = [name for name in CASES if hasattr(importlib.import_module(name), "reported")]
    if stray := [name for name in arguments.names if name not in known]:
        parser.error(f"{stray[0]} is not one of {', '.join(known)}")
    names = arguments.names or known
    os.environ.setdefault("PINNION_QUIET", "1")
    if set(names) & set(CASES):
        print("case                error  estimate  compile s  train s  estimating   steps  stopped")
    for name in names:
        if name in CASES:
            run_case(name, arguments)
    for name in names:
        if name in RACES:
            race(name.removeprefix("deepxde-"), arguments)


if __name__ == "__main__":
    main()
