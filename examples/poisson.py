"""Poisson's equation on the unit square, with every default.

$ python examples/poisson.py
relative error: below 1e-6
"""

import numpy as np
import sympy as sp

from pinnion import train

x, y = sp.symbols("x y")
u = sp.Function("u")

problem = train.Problem(
    equations=[sp.Eq(-u(x, y).diff(x, 2) - u(x, y).diff(y, 2), 2 * sp.pi**2 * sp.sin(sp.pi * x) * sp.sin(sp.pi * y))],
    conditions=[sp.Eq(u(0, y), 0), sp.Eq(u(1, y), 0), sp.Eq(u(x, 0), 0), sp.Eq(u(x, 1), 0)],
    domain={x: (0, 1), y: (0, 1)},
)
program = train.program(problem)


def exact(xs, ys):
    return np.sin(np.pi * xs) * np.sin(np.pi * ys)


if __name__ == "__main__":
    solution = train.solve(problem)
    xs, ys = np.random.default_rng(0).random((2, 10_000))
    print(f"relative error: {np.linalg.norm(solution(xs, ys) - exact(xs, ys)) / np.linalg.norm(exact(xs, ys)):.0e}")
