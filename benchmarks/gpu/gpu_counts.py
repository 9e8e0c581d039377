"""What three calls ask of a GPU, counted on the stand-in driver. It needs no GPU, and says nothing about time.

python benchmarks/gpu/gpu_counts.py            # the counts, and each large kernel's blocks, registers, spills and bytes
python benchmarks/gpu/gpu_counts.py --train    # also trains Poisson there from the command line, to an error of 1e-5
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from gpu_bundle import ROOT, burgers, mlp, poisson
from gpu_kernels import assembled

from pinnion import export, runtime

sys.path.insert(0, str(ROOT / "tests"))
from support import stand_in

STEPS = 4
LARGE = 0.05  # of a call's instructions, in all or in series


def counted(net):
    """The counts of some calls, after a first, and how many calls those were."""
    trains = "step" in net.manifest.entries
    x = None if trains else net.put(np.ones((1372, 27), "float32"))
    for _ in range(2):
        with stand_in.counted() as counts:
            net.fit(STEPS, every=10**6) if trains else net(x)
    return counts, STEPS if trains else 1


def report(folder):
    calls = {"Gauss-Newton step, Poisson": poisson, "Adam step, Burgers": burgers, "predict, 1,372 rows": mlp}
    totals = ["| call | queued | waits | allocations | serial instructions |", "| --- " * 5 + "|"]
    large = ["| call | kernel | launches | blocks | shared KB | ptxas | MB read | MB written |", "| --- " * 8 + "|"]
    for call, make in calls.items():
        path = export.build(make(False), folder / make.__name__, targets=["cuda"])
        counts, times = counted(runtime.load(path, device="cuda"))
        figures = (counts.queued, counts.waits, counts.allocations, counts.serial)
        totals.append(f"| {call} | {' | '.join(f'{round(figure / times, 2):,g}' for figure in figures)} |")
        usage = assembled(next(path.glob("modules/*.ptx")), "sm_80") if shutil.which("ptxas") else {}
        instructions = sum(launch.instructions for launch in counts.launches)
        for name in dict.fromkeys(launch.name for launch in counts.launches):
            own = [launch for launch in counts.launches if launch.name == name]
            work, serial, read, written = np.sum([[k.instructions, k.serial, k.read, k.written] for k in own], 0)
            if work > LARGE * instructions or serial > LARGE * counts.serial:
                large.append(
                    f"| {call} | {name} | {len(own) / times:g} | {own[0].blocks} | {own[0].shared / 1e3:.0f} | "
                    f"{usage.get(name, '')} | {read / times / 1e6:.1f} | {written / times / 1e6:.2f} |"
                )
    print(*totals, "", *large, sep="\n")


def train(folder):
    from poisson_error import relative_error

    def pinnion(*arguments):
        subprocess.run(
            [sys.executable, "-m", "pinnion.cli", *arguments], check=True, env=os.environ | stand_in.environment()
        )

    path, steps = folder / "trained", 40
    pinnion("export", ROOT / "examples" / "poisson.py", "--target", "cuda,cpu:host", "-o", path)
    with stand_in.counted() as counts:
        pinnion("train", path, "--device", "cuda", "--steps", str(steps))
    print(f"\nPoisson, {steps} steps with the first load's checks: error {relative_error(path):.1e}; {counts}")
    return relative_error(path) < 1e-5


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--train", action="store_true")
    options = parser.parse_args()
    stand_in.activate()
    with tempfile.TemporaryDirectory() as temporary:
        report(Path(temporary))
        sys.exit(options.train and not train(Path(temporary)))
