"""A system of ODEs with parameters: predators and their prey.

    $ python examples/lotka_volterra.py
    relative error: below 1e-5

`reported` is a set-up that failed on CUDA in another library: `train.solve(problem, **reported)`.
"""

import jax
import numpy as np
import optax
from scipy.integrate import solve_ivp

from pinnion import train

RATES = {"alpha": 1.5, "beta": 1.0, "gamma": 3.0, "delta": 1.0}


def f(u, t, alpha, beta, gamma, delta):
    prey, predators = u
    return [alpha * prey - beta * prey * predators, -gamma * predators + delta * prey * predators]


problem = train.ODE(f, [1.0, 1.0], (0, 3), parameters=RATES)
reported = {
    "network": train.MLP(512, 3, activation=jax.nn.relu),
    "points": train.Random(100),
    "optimizer": optax.adam(0.01),
    "dtype": "float32",
    "steps": 300,
}


def exact(ts):
    found = solve_ivp(
        lambda t, u: f(u, t, **RATES), (0, 3), [1, 1], "DOP853", dense_output=True, rtol=1e-12, atol=1e-12
    )
    return found.sol(ts).T


if __name__ == "__main__":
    solution = train.solve(problem)
    ts = np.random.default_rng(0).uniform(0, 3, 1000)
    print(f"relative error: {np.linalg.norm(solution(ts) - exact(ts)) / np.linalg.norm(exact(ts)):.0e}")
