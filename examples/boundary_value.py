"""A boundary-value problem in divergence form: -(k u')' = 1, with u = 0 at both ends.

    $ python examples/boundary_value.py
    relative error: below 1e-6

`reported` is a set-up that failed on an AMD GPU in another library: `train.solve(problem, **reported)`.
"""

import jax
import numpy as np
import optax
import sympy as sp

from pinnion import train

x, k = sp.symbols("x k")
u = sp.Function("u")

problem = train.Problem(
    equations=[sp.Eq(-(k * u(x).diff(x)).diff(x), 1)],
    conditions=[sp.Eq(u(0), 0), sp.Eq(u(1), 0)],
    domain={x: (0, 1)},
    parameters={k: 1.0},
)
reported = {
    "network": train.MLP(30, 5, activation=jax.nn.sigmoid),
    "points": train.Grid(0.1),
    "optimizer": optax.adam(0.01),
    "dtype": "float32",
    "steps": 2000,
    "callback": lambda step, losses: print(f"step {step}: loss {losses['loss']:.3g}"),
}


def exact(xs):
    return xs * (1 - xs) / 2


if __name__ == "__main__":
    solution = train.solve(problem)
    xs = np.random.default_rng(0).random(1000)
    print(f"relative error: {np.linalg.norm(solution(xs) - exact(xs)) / np.linalg.norm(exact(xs)):.0e}")
