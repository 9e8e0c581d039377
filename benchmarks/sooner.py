"""How soon the answer to Poisson's equation comes, on one core, as Markdown.

    python benchmarks/sooner.py                     everything, in about ten minutes
    python benchmarks/sooner.py start cuda          some parts

    start       CPU time to the first step: beside an earlier commit, and for a second problem beside the first
    cuda        CPU time to export for `cuda`, beside the earlier commit; it needs no GPU
    jinns       wall time from a new process to an error of 1e-5, beside jinns with its natural gradient
    classical   wall time and error with every default, beside scikit-fem, and on Lotka-Volterra beside SciPy

Each run is a new process with an empty compile cache. The sides take turns, and each time is the best of the rounds.
One more round comes first and is not timed, so that both sides have Python's compiled files. Errors are relative L2,
on 10,000 points that training never saw. A ratio is the other time over ours.
"""

import argparse
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from run import cells, duration, header, processor

HERE = Path(__file__).resolve().parent
GOAL = 1e-5
VERSIONS = ("iree-base-compiler", "jax", "jinns", "scikit-fem", "scipy")


class Runner:
    def __init__(self, folder, before, rounds):
        self.folder, self.before, self.rounds = folder, before, rounds

    def empty(self):
        return tempfile.mkdtemp(dir=self.folder)

    def run(self, *command, **environment):
        environment = os.environ | {"PINNION_CACHE": self.empty()} | environment
        return json.loads(subprocess.check_output([sys.executable, *command], env=environment).splitlines()[-1])

    def ours(self, name, *arguments, **environment):
        return self.run(HERE / "sooner_cases.py", name, *map(json.dumps, arguments), **environment)

    def earlier(self, name, *arguments):
        source = self.folder / "before"
        if not source.exists():
            source.mkdir()
            archive = ["git", "archive", "--prefix=pinnion/", self.before, "cli", "export", "runtime", "train"]
            subprocess.run(
                ["tar", "x"], input=subprocess.check_output(archive, cwd=HERE.parent), cwd=source, check=True
            )
        return self.ours(name, *arguments, PYTHONPATH=str(source))

    def turns(self, one_round):
        """For each of the things that a round gives, its value in every timed round."""
        return zip(*[one_round() for _ in range(1 + self.rounds)][1:], strict=True)


def compare(work, beside, ours, theirs):
    cells(work, beside, duration(ours), duration(theirs), f"{theirs / ours:.2f}x")


def start(runner):
    def one_round():
        cache = runner.empty()  # a problem is its source's constant and its width
        first, constant, interval = runner.ours("first_steps", (2, 1), (3, 1), (2, 2), PINNION_CACHE=cache)
        [later] = runner.ours("first_steps", (5, 1), PINNION_CACHE=cache)
        [before] = runner.earlier("first_steps", (2, 1))
        return (
            *(found["from process"] for found in (first, later, before)),
            *(found["from problem"] for found in (first, constant, interval)),
        )

    new, later, before, first, constant, interval = map(min, runner.turns(one_round))
    header("CPU time to the first step", "beside", "ours", "theirs", "ratio")
    compare("from a new process", f"commit {runner.before}", new, before)
    compare("another constant, from making the problem", "the first solve in that process", constant, first)
    compare("another interval, from making the problem", "the first solve in that process", interval, first)
    compare("another constant, from a second process with the first's cache", "the first process", later, new)


def cuda(runner):
    ours, before = map(min, runner.turns(lambda: (runner.ours("for_cuda"), runner.earlier("for_cuda"))))
    header("CPU time, without imports", "beside", "ours", "theirs", "ratio")
    compare("export for `cuda`", f"commit {runner.before}", ours, before)


def jinns(runner):
    peer = HERE / "jinns_poisson.py"
    steps = runner.run(peer, "150", str(GOAL))["steps"]

    def timed(run, *arguments):
        launched = time.monotonic()  # this clock is the same in every process
        found = run(*arguments)
        if not found["error"] <= GOAL:
            raise SystemExit(f"{arguments[0]} ended at {found['error']:.1e}, so the times cannot be compared.")
        return found | {"imports": found["started"] - launched, "all": found["ended"] - launched}

    sides = runner.turns(lambda: (timed(runner.ours, "solve", "poisson", GOAL), timed(runner.run, peer, str(steps))))
    ours, theirs = (min(side, key=lambda found: found["all"]) for side in sides)
    header("new process to 1e-5", "error", "steps", "imports", "compiling and the rest", "training", "in all", "ratio")
    for name, found in (("pinnion", ours), ("jinns", theirs)):
        rest = found["all"] - found["imports"] - found["training"]
        times = map(duration, (found["imports"], rest, found["training"], found["all"]))
        cells(name, f"{found['error']:.1e}", str(found["steps"]), *times, f"{found['all'] / ours['all']:.2f}x")


def classical(runner):
    header("without imports", "method", "error", "time", "of which training")
    for name, title in (("poisson", "Poisson"), ("lotka_volterra", "Lotka-Volterra")):

        def one_round(name=name):
            ours = runner.ours("solve", name)
            return ours | {"seconds": ours["ended"] - ours["started"]}, runner.ours("classical", name, ours["error"])

        ours, theirs = (min(side, key=lambda found: found["seconds"]) for side in runner.turns(one_round))
        cells(title, "`train.solve`", f"{ours['error']:.1e}", duration(ours["seconds"]), duration(ours["training"]))
        cells(title, theirs["method"], f"{theirs['error']:.1e}", duration(theirs["seconds"]), "")


def main():
    parts = {part.__name__: part for part in (start, cuda, jinns, classical)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}")
    parser.add_argument("--before", default="880db4d", metavar="REV", help="the earlier commit")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)!r}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    print(f"{processor()}, one core;", ", ".join(f"{n} {importlib.metadata.version(n)}" for n in VERSIONS) + ".")
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"JAX_PLATFORMS": "cpu", "PINNION_QUIET": "1"}
        os.environ |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(Path(folder, "pycache"))}
        for name in options.parts or parts:
            parts[name](Runner(Path(folder), options.before, options.rounds))


if __name__ == "__main__":
    main()
