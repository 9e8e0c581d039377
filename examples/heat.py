"""The heat equation in two dimensions, with its initial and edge values taken from an exact solution.

    $ python examples/heat.py          # trains for up to a minute
    relative error: below 5e-5

`reported` is the set-up of Lux.jl's tutorial, which adds exact values as data: `train.solve(with_data, **reported)`.
"""

import numpy as np
import optax
import sympy as sp

from pinnion import train

x, y, t = sp.symbols("x y t")
u = sp.Function("u")
known = sp.exp(x + y) * sp.cos(x + y + 4 * t)
exact = sp.lambdify((x, y, t), known)

statement = {
    "equations": [sp.Eq(u(x, y, t).diff(t), u(x, y, t).diff(x, 2) + u(x, y, t).diff(y, 2))],
    "conditions": [sp.Eq(u(x, y, t), known).subs(*face) for face in [(t, 0), (x, 0), (x, 2), (y, 0), (y, 2)]],
    "domain": {x: (0, 2), y: (0, 2), t: (0, 2)},
}
problem = train.Problem(**statement)

grid = np.mgrid[0:2:16j, 0:2:16j, 0:2:16j].reshape(3, -1)
data = train.Observed(u(x, y, t), dict(zip((x, y, t), grid, strict=True)), exact(*grid))
with_data = train.Problem(**statement, observations=[data])
reported = {
    "network": train.MLP(128, 3),
    "points": train.Grid(2 / 15),
    "batch": 128,
    "optimizer": optax.adam(optax.piecewise_constant_schedule(5e-3, {5000: 0.1, 10_000: 0.1})),
    "dtype": "float32",
    "steps": 50_000,
}

if __name__ == "__main__":
    solution = train.solve(problem)
    points = np.random.default_rng(0).uniform(0, 2, (3, 10_000))
    print(f"relative error: {np.linalg.norm(solution(*points) - exact(*points)) / np.linalg.norm(exact(*points)):.0e}")
