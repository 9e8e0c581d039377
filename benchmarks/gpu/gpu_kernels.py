"""The part of `run.py` that lists the large kernels: their blocks and shared bytes, and what `ptxas -v` says."""

import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

from gpu_times import ARTIFACTS

from pinnion.runtime.format.artifact import read_kernels, read_manifest

LARGEST = 5  # kernels of each artifact, by the length of their code


def assembled(path, architecture):
    """Each kernel's registers and bytes of spills, as text."""
    command = ["ptxas", "-v", f"-arch={architecture}", path, "-o", os.devnull]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    found = re.findall(r"entry function '(\w+)'.*?(\d+) bytes spill stores.*?Used (\d+) registers", report, re.DOTALL)
    return {name: f"{registers} registers, {spills} bytes of spills" for name, spills, registers in found}


def describe(path, backend):
    manifest = read_manifest(path)
    target = next(target for target in manifest.targets if target.backend == backend)
    kernels = read_kernels(path, manifest, target)
    lines = [f"{path.name}: {name} is left to IREE: {why}" for name, why in kernels.left_to_iree.items()]
    launches = {launch.kernel: launch for schedule in kernels.schedules.values() for launch in schedule.launches()}
    sizes, usage = {name: launch.blocks for name, launch in launches.items()}, {}
    if backend == "cuda" and launches:
        entries = (path / target.files[1]).read_text().split(".entry ")[1:]
        sizes = {entry.partition("(")[0]: len(entry) for entry in entries}
        usage = assembled(path / target.files[1], target.name.partition(":")[2]) if shutil.which("ptxas") else {}
    for name in sorted(launches, key=sizes.get, reverse=True)[:LARGEST]:
        launch = launches[name]
        lines.append(
            f"{path.name} ({target.name}) {name}: at most {launch.blocks} blocks of {launch.threads}, "
            f"{launch.shared} shared bytes, {usage.get(name, 'registers unknown without ptxas')}"
        )
    return lines


def run(part, options):
    paths = [options.folder / "artifacts" / "pinnion" / name for name in ARTIFACTS.values()]
    with ThreadPoolExecutor() as pool:
        for lines in pool.map(lambda path: describe(path, options.device.partition(":")[0]), paths):
            yield from ({"note": line} for line in lines)
