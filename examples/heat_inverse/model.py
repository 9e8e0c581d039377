"""A PINN for the heat equation with an unknown diffusivity, for solver.c to feed and to train.

    python model.py build/heat

The observations here only set how many there are and their typical size. The solver replaces them.
"""

import sys

import numpy as np
import sympy as sp

from pinnion import export, train

SENSORS, READINGS = 8, 20

x, t, kappa = sp.symbols("x t kappa")
u = sp.Function("u")
places = np.tile(np.linspace(0.1, 0.9, SENSORS), READINGS)
problem = train.Problem(
    equations=[sp.Eq(u(x, t).diff(t), kappa * u(x, t).diff(x, 2))],
    conditions=[sp.Eq(u(0, t), 0), sp.Eq(u(1, t), 0)],
    domain={x: (0, 1), t: (0, 1)},
    unknowns={kappa: 0.2},
    observations=[train.Observed(u(x, t), {x: places, t: 0}, np.sin(np.pi * places), name="sensors")],
)
program = train.program(problem, network=train.MLP(10, 2), points=train.Sobol(256))

if __name__ == "__main__":
    export.build(program, sys.argv[1], targets=["cpu:host", "native"], overwrite=True)
