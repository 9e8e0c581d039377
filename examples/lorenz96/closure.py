"""Learn what the fast variables of the two-scale Lorenz-96 model do to the slow ones, and export that closure.

    python closure.py build

This writes build/closure, the artifact, and build/truth.npz, a fresh trajectory for forecast.py to score against.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from pinnion import export, runtime

K, J, F, h, b, c = 8, 32, 18.0, 1.0, 10.0, 10.0


def tendency(state):
    X, Y = state[:K], state[K:]
    dX = jnp.roll(X, 1) * (jnp.roll(X, -1) - jnp.roll(X, 2)) - X + F - h * c / b * Y.reshape(K, J).sum(1)
    dY = -c * b * jnp.roll(Y, -1) * (jnp.roll(Y, -2) - jnp.roll(Y, 1)) - c * Y + h * c / b * jnp.repeat(X, J)
    return jnp.concatenate([dX, dY])


def rk4(_, state, dt=0.001):
    k1 = tendency(state)
    k2 = tendency(state + dt / 2 * k1)
    k3 = tendency(state + dt / 2 * k2)
    k4 = tendency(state + dt * k3)
    return state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


def truth(time, seed):
    """X, and the fast variables' term in its equation, every 0.01 after a spin-up."""

    def sample(state, _):
        return jax.lax.fori_loop(0, 10, rk4, state), (state[:K], h * c / b * state[K:].reshape(K, J).sum(1))

    start = np.random.default_rng(seed).normal(size=K + K * J) * np.repeat([1, 0.1], [K, K * J])
    X, U = jax.lax.scan(sample, jnp.asarray(start), length=500 + 100 * time)[1]
    return np.asarray(X[500:]), np.asarray(U[500:])


class Closure(nnx.Module):
    def __init__(self, rngs: nnx.Rngs):
        self.layers = nnx.Sequential(
            nnx.Linear(1, 16, rngs=rngs),
            nnx.relu,
            nnx.Linear(16, 16, rngs=rngs),
            nnx.relu,
            nnx.Linear(16, 1, rngs=rngs),
        )

    def __call__(self, x):
        """One X_k a row. The scaling is compiled in with the network."""
        return 5 * self.layers(x[:, None] / 5)[:, 0]


def main(folder: Path) -> None:
    X, U = (array.ravel() for array in truth(200, seed=0))
    steps, rows = 3000, export.rows()
    optimizer = optax.adam(optax.cosine_decay_schedule(0.01, steps))
    program = export.training(
        Closure(nnx.Rngs(0)), lambda net, x, u: (net(x) - u) ** 2, optimizer, {"x": rows}, {"u": rows}
    )

    net = runtime.load(export.build(program, folder / "closure", targets=["cpu:host"], overwrite=True))
    for batch in np.random.default_rng(0).integers(len(X), size=(steps, 1024)):
        loss = net.step(X[batch], U[batch])["loss"]
    print(f"mean squared error of the closure: {loss:.2f}")

    net.save(net.path / "state.safetensors")  # the library is built with the artifact's own state
    export.rebuild(net.path, targets=["cpu:host", "native"])
    np.savez(folder / "truth.npz", X=truth(91, seed=1)[0], line=np.polyfit(X, U, 1))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
