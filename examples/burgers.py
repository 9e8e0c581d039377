"""Burgers' equation, whose solution steepens into a shock. The collocation points gather there by themselves.

$ python examples/burgers.py       # trains for up to five minutes, and draws burgers.png
relative error: below 1e-5
"""

import numpy as np
import sympy as sp

from pinnion import train

x, t = sp.symbols("x t")
u = sp.Function("u")

problem = train.Problem(
    equations=[sp.Eq(u(x, t).diff(t) + u(x, t) * u(x, t).diff(x), 0.01 / sp.pi * u(x, t).diff(x, 2))],
    conditions=[sp.Eq(u(x, 0), -sp.sin(sp.pi * x)), sp.Eq(u(-1, t), 0), sp.Eq(u(1, t), 0)],
    domain={x: (-1, 1), t: (0, 1)},
)
options = {"network": train.MLP(16, 4), "points": train.Adaptive(3072)}
program = train.program(problem, **options)


def exact(xs, ts):
    """By the Cole-Hopf transformation, with Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(200)
    starts = np.pi * (xs[:, None] - np.sqrt(0.04 / np.pi * ts)[:, None] * nodes)
    kernel = weights * np.exp(-50 * np.cos(starts))
    return -(kernel * np.sin(starts)).sum(1) / kernel.sum(1)


if __name__ == "__main__":
    solution = train.solve(problem, seconds=300, **options)
    solution.plot("burgers.png")
    xs, ts = np.random.default_rng(0).uniform((-1, 0), (1, 1), (10_000, 2)).T
    print(f"relative error: {np.linalg.norm(solution(xs, ts) - exact(xs, ts)) / np.linalg.norm(exact(xs, ts)):.0e}")
