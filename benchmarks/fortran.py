"""The eddy-stress and convection networks from Fortran, beside the same networks written in Fortran.

    python benchmarks/fortran.py [--keep FOLDER]

The peers are plain loops and `matmul`, each with x(feature, point) and x(point, feature), and OpenBLAS on one thread.
All are float32, built by gfortran -O3 -march=native with their work arrays on the stack. They are built twice: with the
layers' sizes as constants, which is their best case, and with sizes that are known only at run time, as when a model
reads its network from a file.

A ratio is the peer's time over pinnion's, so above 1 pinnion is faster. It needs gfortran and OpenBLAS.
"""

import argparse
import os
import runpy
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

import jinja2
import numpy as np

from pinnion import export

HERE = Path(__file__).parent
ROWS = (1, 16, 1372)
ROUNDS = 25
SIZES = ("constant", "run-time")
FLAGS = ("-O3", "-march=native", "-fstack-arrays")


def build(name: str, folder: Path) -> None:
    model = runpy.run_path(str(HERE.parent / "examples" / "real_networks.py"))[name]()
    scaled = hasattr(model, "network")
    layers = (model.network if scaled else model).layers
    sizes = [layers[0].in_features, *(layer.out_features for layer in layers)]
    program = export.inference(model, {"x": export.rows(sizes[0])})
    native = export.build(program, folder / name, targets=["native"], overwrite=True).absolute() / "native"

    arrays = [array for layer in layers for array in (layer.kernel, layer.bias)]
    if scaled:
        arrays += [model.input_mean, model.input_deviation, model.output_mean, model.output_deviation]
    arrays.append(np.random.default_rng(0).normal(size=sum(ROWS) * sizes[0]))
    (folder / "weights.bin").write_bytes(b"".join(np.asarray(array[...], np.float32).tobytes() for array in arrays))

    template = jinja2.Template((HERE / "fortran.f90.jinja").read_text(), trim_blocks=True, lstrip_blocks=True)
    facts = {"name": name, "sizes": sizes, "scaled": scaled, "rows": ROWS, "rounds": ROUNDS}
    for known in SIZES:
        (folder / f"{known}.f90").write_text(template.render(facts, constant=known == "constant"))
        files = [native / f"{name}.f90", f"{known}.f90", native / f"lib{name}.a"]
        subprocess.run(["gfortran", *FLAGS, *files, "-lopenblas", "-o", known], cwd=folder, check=True)


def measure(folder: Path, known: str) -> dict[int, dict[str, float]]:
    """Seconds a call, by rows and method."""
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    printed = subprocess.check_output([f"./{known}"], cwd=folder, env=environment, text=True)
    times: dict[int, dict[str, float]] = defaultdict(dict)
    for rows, method, seconds, error in map(str.split, printed.splitlines()):
        if not float(error) < 1e-5:
            raise SystemExit(f"{method} differs from plain loops by {error} at {rows} rows")
        times[int(rows)][method] = float(seconds)
    return times


def report(name: str, times: dict[int, dict[str, float]]) -> None:
    print(f"\n{name}: microseconds a call; ',points' is x(point, feature)")
    print(f"{'rows':>6}" + "".join(f"{method:>15}" for method in times[ROWS[0]]))
    for rows, row in times.items():
        print(f"{rows:6}" + "".join(f"{1e6 * seconds:15.3f}" for seconds in row.values()))
    print(
        f"{'rows':>6}{'over the best of all':>24}{'over loops and matmul':>24}{'the same, from x(point, feature)':>36}"
    )
    for rows, row in times.items():
        plain = min(seconds for method, seconds in row.items() if method.startswith(("loops", "matmul")))
        best, ours, transposed = min(plain, row["OpenBLAS"]), row["pinnion"], row["pinnion,points"]
        print(f"{rows:6}{best / ours:23.2f}x{plain / ours:23.2f}x{best / transposed:28.2f}x{plain / transposed:6.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="build here, or reuse what was built here")
    keep = parser.parse_args().keep
    with tempfile.TemporaryDirectory() as temporary:
        for name in ("eddy_stress", "convection"):
            folder = (keep or Path(temporary)) / name
            if not (folder / SIZES[-1]).exists():
                folder.mkdir(parents=True, exist_ok=True)
                build(name, folder)
            for known in SIZES:
                report(f"{name}, {known} sizes", measure(folder, known))


if __name__ == "__main__":
    main()
