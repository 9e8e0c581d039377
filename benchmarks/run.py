"""pinnion beside its peers, on one core, as Markdown.

    python benchmarks/run.py                        everything, in about five minutes
    python benchmarks/run.py burgers real           some parts
    python benchmarks/run.py --device cuda          pinnion on a GPU; the peers stay on their one core
    python benchmarks/run.py --plot speed.png

A ratio is the peer's time over ours. Each pair is first checked to give the same results.
"""

import argparse
import importlib
import importlib.metadata
import os
import platform
import re
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
PARTS = {  # each is a function of this module, which yields rows
    "burgers": "steps",
    "heat": "steps",
    "real": "networks",
    "double": "networks",
    "imported": "imported",
    "start": "networks",
    "linear": "networks",
}
VERSIONS = ("iree-base-compiler", "jax", "torch", "onnxruntime", "deepxde")


def duration(seconds):
    unit, scale = next((pair for pair in (("s", 1), ("ms", 1e-3)) if seconds >= pair[1]), ("µs", 1e-6))
    return f"{seconds / scale:.{2 if seconds < 10 * scale else 1 if seconds < 100 * scale else 0}f} {unit}"


def cells(*values):
    print("|", " | ".join(values), "|", flush=True)


def header(*names):
    print()
    cells(*names)
    cells(*["---"] * len(names))


def processor():
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return name[1] if name else platform.machine()


def measure(bench, parts):
    from pinnion.export._compile import cpus

    peak, rows = bench.peak(), []
    print(f"{processor()} ({cpus.named('host').name}), one core: {peak / 1e9:.1f} GFLOP/s at its float32 peak.")
    print(f"pinnion on {bench.device};", ", ".join(f"{n} {importlib.metadata.version(n)}" for n in VERSIONS) + ".")
    for part in parts:
        for row in getattr(importlib.import_module(PARTS[part]), part)(bench):
            if not rows:
                header("work", "peer", "ours", "peer's", "ratio", "GFLOP/s (of peak)")
            rate, own_peak = row.operations / row.ours, peak / (2 if row.dtype == "float64" else 1)
            speed = f"{rate / 1e9:.1f}" + f" ({rate / own_peak:.0%})" * (bench.device == "cpu") if rate else ""
            cells(row.work, row.peer, duration(row.ours), duration(row.theirs), f"{row.ratio:.2f}x", speed)
            rows.append(row)
    if bench.curves:
        header("time for each row, in a call of", *(f"{count:,}" for count in next(iter(bench.curves.values()))))
        for name, curve in bench.curves.items():
            cells(name, *(f"{seconds / count * 1e9:,.0f} ns" for count, seconds in curve.items()))
    print("", *bench.notes, sep="\n", flush=True)
    return rows


def plot(rows, curves, path):
    from matplotlib.figure import Figure

    figure = Figure((12 if curves else 8, 1.5 + 0.27 * max(len(rows), 10)), layout="constrained")
    bars, *others = figure.subplots(1, 1 + bool(curves), squeeze=False, width_ratios=[3, 2][: 1 + bool(curves)])[0]
    places, ratios = range(len(rows)), [row.ratio for row in rows]
    colours = ["#2a6f97" if row.ratio >= 1 else "#e09f3e" for row in rows]
    bars.barh(places, ratios, color=colours)
    for place, row in enumerate(rows):
        bars.text(row.ratio + 0.08, place, f"{row.ratio:.2f}x", va="center", fontsize=8)
    bars.axvline(1, color="grey", linewidth=0.8)
    bars.set_yticks(places, [f"{row.work}  vs  {row.peer.replace('`', '')}" for row in rows], fontsize=8)
    bars.invert_yaxis()
    bars.set(xlabel="the peer's time over ours", xmargin=0.12)
    for lines in others:
        for name, curve in curves.items():
            lines.loglog(curve.keys(), curve.values(), "o-", label=name)
        lines.set(xlabel="rows", ylabel="seconds for a call")
        lines.legend(fontsize=8)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} and scaling (threads, ranks and points)")
    parser.add_argument("--device", default="cpu")
    data = os.environ.get("PINNION_DATA", HERE.parents[1] / "shared" / "data")
    parser.add_argument("--data", type=Path, default=data, help="the folder of eddy_stress.npz and convection.npz")
    parser.add_argument("--folder", type=Path, help="keep the artifacts here, and use those that it holds")
    parser.add_argument("--seconds", type=float, default=0.5, help="how long to time each side of each row")
    parser.add_argument("--plot", type=Path, default=HERE.parent / "artifacts" / "performance.png")
    options = parser.parse_args()
    parts = options.parts or [*PARTS, "scaling"]
    if unknown := set(parts) - {*PARTS, "scaling"}:
        parser.error(f"there is no part {min(unknown)!r}")

    # Before any library is imported, since each counts its cores then.
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    os.environ |= {"JAX_PLATFORMS": "cpu", "PINNION_QUIET": "1"}
    sys.path[:0] = [str(HERE), str(HERE.parent / "examples")]
    from measuring import Bench

    with tempfile.TemporaryDirectory() as temporary:
        bench = Bench(options.device, options.folder or Path(temporary), options.data, options.seconds)
        if rows := measure(bench, [part for part in parts if part in PARTS]):
            plot(rows, bench.curves, options.plot)
        os.sched_setaffinity(0, cores)
        if "scaling" in parts and options.device == "cpu" and len(cores) > 1:
            print(flush=True)
            command = [sys.executable, HERE / "scaling.py", "--folder", bench.folder / "scaling", "--rounds", "2"]
            subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
