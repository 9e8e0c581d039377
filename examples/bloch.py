"""The optical Bloch equations: four complex values, and a right-hand side that is not holomorphic.

    $ python examples/bloch.py
    at t = 2: 0.52124 0.47876 0.23053i -0.23053i

`reported` is a user's own network with complex weights: `train.solve(problem, **reported)`.
"""

import numpy as np
import optax
from scipy.integrate import solve_ivp

from pinnion import train

ATOM = {"rabi": 2.0, "detuning": 0.0, "decay": 1.0}
start = np.array([1, 0, 0, 0], complex)


def f(rho, t, rabi, detuning, decay):
    a, b, c, d = rho
    population = 1j * rabi * (c - d) + decay * b
    coherence = -(decay / 2 + 1j * detuning) * c - 1j * rabi * (b - a)
    return [population, -population, coherence, coherence.conj()]


problem = train.ODE(f, start, (0, 2), parameters=ATOM)
reported = {
    "network": train.MLP(16, 1, complex_weights=True),
    "points": train.Random(500),
    "optimizer": optax.adam(0.01),
    "steps": 5000,
}


def exact(ts):
    found = solve_ivp(lambda t, u: f(u, t, **ATOM), (0, 2), start, "DOP853", dense_output=True, rtol=1e-12, atol=1e-12)
    return found.sol(ts).T


if __name__ == "__main__":
    a, b, c, d = train.solve(problem)(2.0)
    print(f"at t = 2: {a.real:.5f} {b.real:.5f} {c.imag:.5f}i {d.imag:.5f}i")
