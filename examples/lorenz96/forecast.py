"""Forecast with the hybrid Lorenz-96 model, in Python and in Fortran, and plot its error. It needs no JAX.

make

mean absolute error over 90 forecasts of 100 steps
  no closure      3.154
  linear closure  0.640
  network         0.411
Fortran and Python differ by 0.0e+00

The model is chaotic, so the errors vary a little from one machine to another.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from pinnion import runtime

F, DT, STEPS, STARTS = 18.0, 0.01, 100, 90


def forecast(X, closure):
    """(start, k) -> (start, step, k), by RK4 with the closure at every stage."""

    def tendency(X):
        return np.roll(X, 1, 1) * (np.roll(X, -1, 1) - np.roll(X, 2, 1)) - X + F - closure(X)

    path = []
    for _ in range(STEPS):
        k1 = tendency(X)
        k2 = tendency(X + DT / 2 * k1)
        k3 = tendency(X + DT / 2 * k2)
        k4 = tendency(X + DT * k3)
        path.append(X := X + DT / 6 * (k1 + 2 * k2 + 2 * k3 + k4))
    return np.stack(path, 1)


def forecast_in_fortran(X, solver: Path):
    starts = "\n".join(" ".join(map(repr, row)) for row in X.tolist())
    printed = subprocess.run([solver], input=starts, stdout=subprocess.PIPE, text=True, check=True).stdout
    return np.loadtxt(printed.splitlines()).reshape(len(X), STEPS, -1)


def main(folder: Path) -> None:
    net, data = runtime.load(folder / "closure"), np.load(folder / "truth.npz")
    starts = data["X"][: STARTS * STEPS : STEPS].astype(float)
    truth = data["X"][1 : STARTS * STEPS + 1].reshape(STARTS, STEPS, -1)
    line = np.poly1d(data["line"])
    forecasts = {
        "no closure": forecast(starts, np.zeros_like),
        "linear closure": forecast(starts, line),
        "network": forecast(starts, lambda X: net(X.ravel()).reshape(X.shape)),
    }

    figure = Figure(layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "lead time", "ylabel": "mean absolute error of X"})
    print(f"mean absolute error over {STARTS} forecasts of {STEPS} steps")
    for name, paths in forecasts.items():
        error = np.abs(paths - truth).mean((0, 2))
        axes.plot(DT * np.arange(1, STEPS + 1), error, label=name)
        print(f"  {name:15} {error.mean():.3f}")
    axes.legend()
    figure.savefig(folder / "forecast_error.png")

    difference = np.abs(forecast_in_fortran(starts, folder / "solver") - forecasts["network"]).max()
    print(f"Fortran and Python differ by {difference:.1e}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
