"""An LSTM that tells clockwise spirals from anticlockwise ones. A metric comes back with the loss.

    $ python examples/training/simple_rnn.py

It prints the last of 60 steps: the loss falls to under a third, and the accuracy passes 0.95.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from pinnion import export, runtime

POINTS, HIDDEN, STEPS = 50, 8, 60


class Classifier(nnx.Module):
    def __init__(self, rngs: nnx.Rngs):
        self.cell = nnx.LSTMCell(2, HIDDEN, rngs=rngs)
        self.head = nnx.Linear(HIDDEN, 1, rngs=rngs)

    def __call__(self, spirals):
        start = (jnp.zeros((len(spirals), HIDDEN)),) * 2
        (_, hidden), _ = jax.lax.scan(lambda carry, point: self.cell(carry, point), start, spirals.swapaxes(0, 1))
        return self.head(hidden)[:, 0]


def loss(model, spirals, clockwise):
    logits = model(spirals)
    right = (logits > 0) == clockwise
    return optax.sigmoid_binary_cross_entropy(logits, clockwise).mean(), {"accuracy": right.mean()}


def batch(random):
    clockwise = random.random(64) < 0.5
    along = np.linspace(0, 1, POINTS)
    angles = random.uniform(0, 2 * np.pi, (64, 1)) + np.where(clockwise, -1, 1)[:, None] * 6 * np.pi * along
    spirals = (0.5 + along[:, None]) * np.stack([np.cos(angles), np.sin(angles)], -1)
    return np.float32(spirals + 0.05 * random.normal(size=spirals.shape)), np.float32(clockwise)


model, optimizer = Classifier(nnx.Rngs(0)), optax.adam(0.03)
program = export.training(
    model, loss, optimizer, {"spirals": export.fixed(64, POINTS, 2)}, {"clockwise": export.fixed(64)}
)

if __name__ == "__main__":
    net, random = runtime.load(export.build(program, "artifacts/simple_rnn")), np.random.default_rng(0)
    for _ in range(STEPS):
        report = net.step(*batch(random))
    print(f"step {net.steps}: loss {report['loss']:.4f}, accuracy {report['accuracy']:.2f}")
