"""A complex matrix ODE: the Lindblad equation for a driven, decaying atom with three levels.

    $ python examples/three_levels.py
    populations at t = 2: 0.21338 0.17507 0.61154

`reported` is a network with complex weights that failed on CUDA in another library: `train.solve(problem, **reported)`.
"""

import numpy as np
import optax
from scipy.integrate import solve_ivp

from pinnion import train

levels = np.eye(3)
hamiltonian = np.array([[0, 1, 0], [1, 0.5, 0.75], [0, 0.75, 0]])
jumps = [np.sqrt(0.5) * np.outer(levels[to], levels[1]) for to in (0, 2)]
start = np.outer(levels[0], levels[0]).astype(complex)


def f(rho, t):
    effective = hamiltonian - 0.5j * sum(jump.T @ jump for jump in jumps)
    return -1j * (effective @ rho - rho @ effective.conj().T) + sum(jump @ rho @ jump.T for jump in jumps)


problem = train.ODE(f, start, (0, 2))
reported = {
    "network": train.MLP(16, 3, complex_weights=True),
    "points": train.Random(300),
    "optimizer": optax.adam(0.01),
    "steps": 1000,
}


def exact(ts):
    tight = {"dense_output": True, "rtol": 1e-12, "atol": 1e-12}
    found = solve_ivp(lambda t, rho: f(rho.reshape(3, 3), t).ravel(), (0, 2), start.ravel(), "DOP853", **tight)
    return found.sol(ts).T.reshape(-1, 3, 3)


if __name__ == "__main__":
    rho = train.solve(problem)(np.linspace(0, 2, 2001))
    print("populations at t = 2:", *(f"{population:.5f}" for population in rho[-1].diagonal().real))
