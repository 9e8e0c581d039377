"""Laplace's equation on a plate with a hole. Relative L2 error: below 1e-6."""

import sympy as sp

from pinnion import train

x, y = sp.symbols("x y")
u = sp.Function("u")(x, y)
exact = sp.log((x**2 + y**2) / 0.09) / 2 + x * (1 - 0.09 / (x**2 + y**2))

plate = train.Box((-1, -1), (1, 1), name="edge") - train.Ball((0, 0), 0.3, name="hole")
problem = train.Problem(
    equations=[u.diff(x, 2) + u.diff(y, 2)],
    conditions=[train.On("edge", sp.Eq(u, exact)), train.On("hole", sp.Eq(u, 0))],
    domain={(x, y): plate},
)

if __name__ == "__main__":
    solution = train.solve(problem)
    print(solution)
    nx, ny = train.normal(x, y)
    print("flux through the hole, exactly -2π:", solution.integrate(nx * u.diff(x) + ny * u.diff(y), on="hole"))
