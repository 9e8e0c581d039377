"""The same stencil in Numba, on every core: python diffuse.py ARTIFACT"""

import sys

import numba
import numpy as np

from pinnion import runtime


@numba.njit(parallel=True)
def step(reaction, u, following):
    for i in numba.prange(1, len(u) - 1):
        following[i] = u[i] + 0.2 * (u[i - 1] - 2 * u[i] + u[i + 1]) + 0.01 * reaction(u[i])


if __name__ == "__main__":
    reaction = runtime.load(sys.argv[1]).kernel()
    u = 0.1 * np.sin(np.linspace(0, 2 * np.pi, 1001))
    following = u.copy()
    for _ in range(500):
        step(reaction, u, following)
        u, following = following, u
    print(f"u(0.25) = {u[250]:.4f}, u(0.75) = {u[750]:.4f}")
