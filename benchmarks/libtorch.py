"""The eddy-stress and convection networks from C++, beside frozen TorchScript in libtorch, which FTorch wraps.

    python benchmarks/libtorch.py

Both sides have one thread, and take and fill the caller's float32 arrays. The peer is the fastest of four: with the
weights stored by rows or by columns, and with TorchScript's optimiser on or off. A ratio is its time over pinnion's.
The weights are random. It needs a C++ compiler, and takes libtorch from the installed PyTorch.
"""

import os
import re
import runpy
import subprocess
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
from run import cells, duration, header, processor

from pinnion import export

HERE = Path(__file__).resolve().parent
TORCH = Path(torch.__file__).parent
NETWORKS = {"eddy_stress": "eddy stress", "convection": "convection"}
ROWS = (1, 16, 1372)


def tensor(variable):
    return torch.from_numpy(np.array(variable[...]))


class Network(torch.nn.Module):
    """A Flax model of `real_networks.py`, in the fewest operations."""

    def __init__(self, model, layout):
        super().__init__()
        self.layers = [(tensor(layer.kernel), tensor(layer.bias)) for layer in getattr(model, "network", model).layers]
        if layout == "columns":
            self.layers = [(kernel.T.contiguous().T, bias) for kernel, bias in self.layers]
        scales = ("input_mean", "input_deviation", "output_mean", "output_deviation")
        self.scales = [tensor(getattr(model, scale)) for scale in scales if hasattr(model, scale)]

    def forward(self, x):
        x = (x - self.scales[0]).div_(self.scales[1]) if self.scales else x
        for kernel, bias in self.layers[:-1]:
            x = torch.addmm(bias, x, kernel).relu_()
        x = torch.addmm(self.layers[-1][1], x, self.layers[-1][0])
        return torch.addcmul(self.scales[2], x, self.scales[3]) if self.scales else x


def build(name, folder):
    """Saves the TorchScript files, and gives pinnion's static library."""
    model = runpy.run_path(str(HERE.parent / "examples" / "real_networks.py"))[name]()
    features = getattr(model, "network", model).layers[0].in_features
    for layout in ("rows", "columns"):
        with warnings.catch_warnings(action="ignore"):  # that TorchScript is deprecated
            traced = torch.jit.trace(Network(model, layout).eval(), torch.ones(2, features))
            torch.jit.freeze(traced).save(folder / f"{name}_{layout}.pt")
    export.build(export.inference(model, {"x": export.rows(features)}), folder / name, targets=["native"])
    return folder / name / "native" / f"lib{name}.a"


def size(*files):
    return f"{sum(os.path.getsize(file) for file in files) / 1e6:,.2f} MB"


def main():
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    os.environ.setdefault("PINNION_QUIET", "1")
    print(f"{processor()}, one core; torch {torch.__version__}.")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        ours, program = {name: build(name, folder) for name in NETWORKS}, folder / "race"
        headers = [f"-I{path}" for path in (TORCH / "include", *(library.parent for library in ours.values()))]
        libraries = [*ours.values(), f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-ltorch_cpu", "-lc10"]
        command = ["c++", "-std=c++20", "-O2", *headers, HERE / "libtorch.cpp", *libraries, "-o", program]
        subprocess.run(command, check=True)

        printed = subprocess.check_output([program, *map(str, ROWS)], cwd=folder, text=True)
        header("network", "rows", "ours", "libtorch", "ratio")
        for name, rows, *times in map(str.split, printed.splitlines()):
            own, theirs = map(float, times)
            shown = duration(own) if own >= 1e-6 else f"{own * 1e9:.0f} ns"
            cells(NETWORKS[name], f"{int(rows):,}", shown, duration(theirs), f"{theirs / own:.1f}x")

        loaded = re.findall(r"=> (/.*) \(", subprocess.check_output(["ldd", program], text=True))
        shared = [Path(path) for path in loaded if Path(path).is_relative_to(TORCH.parent)]
        header("to ship, with the weights", "our static library", "libtorch and the TorchScript file")
        for name, title in NETWORKS.items():
            cells(title, size(ours[name]), size(*shared, folder / f"{name}_rows.pt"))
        print("\nOf libtorch, the program loads", ", ".join(path.name for path in shared) + ".")


if __name__ == "__main__":
    main()
