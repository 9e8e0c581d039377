"""Checks and times pinnion on this machine's GPU. Run it in the folder that `make gpu-bundle` writes.

    python3 run.py                           # everything
    python3 run.py adam predict --no-peers   # some parts

It needs Python 3.12 or later and NumPy. JAX and PyTorch are timed too if they are installed.
"""

import argparse
import functools
import importlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import traceback
import zipfile
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent
CHECKED, TIMED = ("verify", "checks", "train", "kernels", "library"), ("gauss-newton", "adam", "predict")
KERNELS, PEERS = ("pinnion", "iree"), ("jax", "torch")
COLUMNS = {
    "pinnion": "pinnion",
    "iree": "IREE's kernels",
    "jax": "jax.jit",
    "own graph": "our graph, jit",
    "torch": "PyTorch",
    "replay": "PyTorch graph",
}
AGREEMENT = 1e-4  # relative, between the results of two columns


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(CHECKED + TIMED)} (default: all)")
    parser.add_argument("--device", default="cuda", help="cuda or hip, or with an index as in cuda:1")
    parser.add_argument("--no-peers", action="store_true", help="leave out JAX and PyTorch")
    parser.add_argument("--no-iree", action="store_true", help="leave out IREE's kernels")
    parser.add_argument("--small", action="store_true", help="few rows and steps, to try the script")
    parser.add_argument("--patience", type=float, default=180, help="seconds after which a process is ended")
    parser.add_argument("--as", dest="contender", help=argparse.SUPPRESS)
    parser.add_argument("--records", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.parts) - {*CHECKED, *TIMED}:
        parser.error(f"there is no part '{min(unknown)}'")
    options.parts, options.folder = options.parts or [*CHECKED, *TIMED], HERE
    return options


def work(options):
    """One contender's parts. Each yields records: a `note`, or a `row` and `column` with `seconds` and an `answer`."""
    for part in options.parts:
        module = "peers" if options.contender in PEERS else "times" if part in TIMED else "checks"
        with options.records.open("a", buffering=1) as file:
            try:
                module = importlib.import_module(f"gpu_{part if part in ('kernels', 'library') else module}")
                for record in module.run(part, options):
                    print(json.dumps(record), file=file)
            except Exception as error:
                traceback.print_exc()
                print(json.dumps({"failure": f"{part}, {options.contender}: {error!r}"[:400]}), file=file)


def unpack(scratch):
    """Make the wheels importable, here and in child processes, and give IREE the name that it opens CUDA by."""
    wheels = sorted(HERE.glob("wheels/*.whl")) if sys.version_info >= (3, 12) else []
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(scratch)
    sys.path.insert(1, str(scratch))
    from pinnion import runtime

    devices = runtime.devices()
    maps = Path("/proc/self/maps").read_text().split()
    if driver := next((path for path in maps if "/libcuda.so." in path), None):
        (scratch / "libcuda.so").symlink_to(driver)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(scratch), os.environ.get("PYTHONPATH")]))
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), str(scratch)]))
    os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PINNION_QUIET": "1"}
    os.environ.setdefault("PINNION_CACHE", str(scratch))
    return devices


def in_a_process(options, scratch, contender, parts):
    """A kernel's fault ends all GPU work in its process, so each part has its own. A peer, slow to start, has one."""
    records = scratch / "records"
    records.write_text("")
    command = [sys.executable, __file__, *parts, "--device", options.device, "--as", contender, "--records", records]
    try:
        status = subprocess.run([*command, *["--small"] * options.small], timeout=options.patience).returncode
        ending = status and f"its process ended with status {status}"
    except subprocess.TimeoutExpired:
        ending = f"it took more than {options.patience:g} s"
    found = [json.loads(line) for line in records.read_text().splitlines()]
    found += [{"failure": f"{', '.join(parts)}, {contender}: {ending}"}] * bool(ending)
    for record in found:
        if "row" not in record:
            print(record.get("note") or f"FAILED {record['failure']}", flush=True)
    return found


def print_table(records, on_a_gpu):
    """Gives how many results differ from the first in their row."""
    rows, wrong = {}, []
    for record in (record for record in records if "row" in record):
        rows.setdefault(record["row"], {})[record["column"]] = record
    columns = [column for column in COLUMNS if any(column in cells for cells in rows.values())]
    lines = [["", *map(COLUMNS.get, columns)]]
    for row, cells in rows.items():
        first, texts = next(iter(cells.values())), {}
        for column, cell in cells.items():
            error = np.linalg.norm(np.subtract(cell["answer"], first["answer"])) / np.linalg.norm(first["answer"])
            texts[column] = f"{cell['seconds'] * 1e6:,.1f}" if on_a_gpu else "ran"
            if not error <= AGREEMENT:
                texts[column] += " differs"
                wrong.append(f"FAILED {row}: {COLUMNS[column]} differs from {COLUMNS[first['column']]} by {error:.1e}")
            elif on_a_gpu and "pinnion" in cells and column != "pinnion":
                texts[column] += f" ({cell['seconds'] / cells['pinnion']['seconds']:.1f}x)"
        lines.append([row, *(texts.get(column, "-") for column in columns)])
    if rows:
        title = "Microseconds for each call, and how many times pinnion's that is. Products are in full precision."
        print("", title if on_a_gpu else "Not all of this ran on a real GPU, so no times are given.", sep="\n")
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        for label, *cells in lines:
            print(label.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep=" | ")
    print(*wrong, sep="\n")
    return len(wrong)


def main(options, scratch):
    devices = unpack(scratch)
    name = options.device if ":" in options.device else f"{options.device}:0"
    if name not in devices:
        sys.exit(f"There is no {name} here. `python3 -m pinnion.cli devices` in this folder says why.")
    print(f"{name}: {devices[name]}. Python {sys.version.split()[0]}, NumPy {np.__version__}.", flush=True)
    if shutil.which("nvidia-smi"):
        subprocess.run(["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader"])
    run, records = functools.partial(in_a_process, options, scratch), []
    for kernels in KERNELS[: 1 if options.no_iree else 2]:
        for part in options.parts:
            if kernels == "pinnion" or part not in ("kernels", "train", "library"):
                records += run(kernels, [part])
    for peer in () if options.no_peers else PEERS:
        if parts := [part for part in options.parts if part in TIMED or (part, peer) == ("checks", "torch")]:
            records += run(peer, parts)
    on_a_gpu = "stand-in" not in devices[name] and "PINNION_PEERS_ON_CPU" not in os.environ
    failures = print_table(records, on_a_gpu) + sum("failure" in record for record in records)
    print(f"{failures} failed." if failures else "Everything that ran passed.")
    return int(failures > 0)


if __name__ == "__main__":
    chosen = parse()
    if chosen.contender:
        work(chosen)
    else:
        with tempfile.TemporaryDirectory() as temporary:
            sys.exit(main(chosen, Path(temporary)))
