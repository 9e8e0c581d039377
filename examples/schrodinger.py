"""A complex, periodic PDE: the nonlinear Schrödinger equation, whose pulse narrows to a peak and widens again.

$ python examples/schrodinger.py   # trains for up to ten minutes, and draws schrodinger.png
relative error: below 1e-3
"""

import numpy as np
import sympy as sp
from scipy.integrate import solve_ivp

from pinnion import train

x, t = sp.symbols("x t")
h = sp.Function("h")
slope = h(x, t).diff(x)

statement = {
    "equations": [sp.I * h(x, t).diff(t) + h(x, t).diff(x, 2) / 2 + abs(h(x, t)) ** 2 * h(x, t)],
    "conditions": [
        sp.Eq(h(x, 0), 2 / sp.cosh(x)),
        sp.Eq(h(-5, t), h(5, t)),
        sp.Eq(slope.subs(x, -5), slope.subs(x, 5)),
    ],
}
problem = train.Problem(**statement, domain={x: (-5, 5), t: (0, sp.pi / 2)})
options = {"network": train.MLP(20, 4), "points": train.Adaptive(2048)}


def reference():
    """x, t and h[x, t] on a grid, by a Fourier method."""
    xs, ts = np.linspace(-5, 5, 256, endpoint=False), np.linspace(0, np.pi / 2, 101)
    k = 2 * np.pi * np.fft.fftfreq(256, 10 / 256)

    def rate(t, h):
        return 1j * (np.fft.ifft(-(k**2) / 2 * np.fft.fft(h)) + abs(h) ** 2 * h)

    return (
        xs,
        ts,
        solve_ivp(rate, ts[[0, -1]], 2 / np.cosh(xs) + 0j, "DOP853", ts, rtol=1e-9, atol=1e-9, max_step=1e-3).y,
    )


if __name__ == "__main__":
    solution = train.solve(problem, seconds=600, **options)
    solution.plot("schrodinger.png")
    xs, ts, expected = reference()
    found = solution(*np.meshgrid(xs, ts, indexing="ij"))
    print(f"relative error: {np.linalg.norm(found - expected) / np.linalg.norm(expected):.0e}")
