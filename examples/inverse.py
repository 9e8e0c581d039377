"""An inverse problem: find the four rates of the Lotka-Volterra equations from 100 samples, starting from 1.

$ python examples/inverse.py
alpha 1.5000, beta 1.0000, gamma 3.0000, delta 1.0000
"""

import numpy as np
from scipy.integrate import solve_ivp

from pinnion import train

RATES = {"alpha": 1.5, "beta": 1.0, "gamma": 3.0, "delta": 1.0}


def f(u, t, alpha, beta, gamma, delta):
    prey, predators = u
    return [alpha * prey - beta * prey * predators, -gamma * predators + delta * prey * predators]


ts = np.linspace(0, 3, 100)
samples = solve_ivp(lambda t, u: f(u, t, **RATES), (0, 3), [1, 1], "DOP853", ts, rtol=1e-12, atol=1e-12).y.T
problem = train.ODE(f, [1.0, 1.0], (0, 3), unknowns=dict.fromkeys(RATES, 1.0), observations=(ts, samples))

if __name__ == "__main__":
    solution = train.solve(problem)
    print(", ".join(f"{name} {value:.4f}" for name, value in solution.unknowns.items()))
