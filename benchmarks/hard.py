"""Solves the hard problems with the defaults of `train.solve`, and prints each one's true error, estimate and time.

$ python benchmarks/hard.py                    # all, with seed 0
$ python benchmarks/hard.py allen_cahn --seconds 600 --seeds 0 1 2
"""

import argparse
import math
import os
import sys
import time
import warnings

from hard_problems import FURTHER, REPORTED, errors
from shape_problems import SHAPES

from pinnion import train

CASES = REPORTED | FURTHER | SHAPES


def row(name, seed, seconds):
    """A line of the table, and whether the case reached its figure, or has none and is right or warned."""
    case, started = CASES[name](), time.perf_counter()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        solution = train.solve(case.problem, seed=seed, seconds=seconds)
    elapsed = time.perf_counter() - started
    error, judged = errors(case, solution) if case.truth or case.measure else (math.nan, math.nan)
    passed = judged <= case.figure and not warned if case.figure else bool(warned) or error < 1e-3
    cells = [
        name + " (short)" * (not passed),
        seed,
        f"{case.figure:.0e}" if case.figure else "right or warned",
        (f"{error:.1e}" if case.truth or case.measure else "") + f" ({judged:.1e})" * bool(case.offset),
        f"{solution.error:.1e}" + ", warned" * bool(warned),
        f"{solution.seconds:.1f} s",
        f"{elapsed:.0f} s",
        ", ".join(
            solution.tried if solution.slabs is None else [f"{len(solution.slabs) - 1} slabs", *solution.tried[1:]]
        ),
    ]
    return "| " + " | ".join(map(str, cells)) + " |", passed


def main():
    groups = {"reported": REPORTED, "further": FURTHER, "shapes": SHAPES}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join([*groups, *CASES])}")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--seconds", type=float, default=60)
    arguments = parser.parse_args()
    os.environ.setdefault("PINNION_QUIET", "1")
    print("| case | seed | figure | true error | estimate | training | in all | how |\n" + "| --- " * 8 + "|")
    failures = 0
    for name in [name for given in arguments.names or groups for name in groups.get(given, [given])]:
        for seed in arguments.seeds:
            line, passed = row(name, seed, arguments.seconds)
            print(line, flush=True)
            failures += not passed
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
