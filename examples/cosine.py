"""The smallest ODE: u' = cos 2πt, from u(0) = 0.

    $ python examples/cosine.py
    relative error: below 1e-6

`reported` and `reported_random` are set-ups that failed on CUDA in another library: `train.solve(problem, **reported)`.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from pinnion import train

problem = train.ODE(lambda u, t: jnp.cos(2 * jnp.pi * t), 0.0, (0, 1))
reported = {
    "network": train.MLP(5, 1, activation=jax.nn.sigmoid),
    "points": train.Grid(0.01),
    "optimizer": optax.adam(0.1, b1=0.9, b2=0.95),
    "steps": 200,
}
reported_random = reported | {"points": train.Random(100)}


def exact(ts):
    return np.sin(2 * np.pi * ts) / (2 * np.pi)


if __name__ == "__main__":
    solution = train.solve(problem)
    ts = np.random.default_rng(0).random(1000)
    print(f"relative error: {np.linalg.norm(solution(ts) - exact(ts)) / np.linalg.norm(exact(ts)):.0e}")
