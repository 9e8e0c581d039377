"""A HyperNet: an embedding of the task and an MLP give the weights of a small CNN. Task 1 names the classes backwards.

    $ python examples/training/hyper_net.py

It prints the last of 100 steps: the loss falls to under a third.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import stripes
from flax import nnx
from stripes import BATCH, CLASSES, SIZE

from pinnion import export, runtime

CHANNELS, STEPS = 8, 100


class HyperNet(nnx.Module):
    def __init__(self, rngs: nnx.Rngs):
        self.weights = nnx.Sequential(
            nnx.Embed(2, 8, rngs=rngs),
            nnx.Linear(8, 16, rngs=rngs),
            nnx.tanh,
            nnx.Linear(16, (9 + CLASSES) * CHANNELS, rngs=rngs),
        )

    def __call__(self, task, images):
        kernel, head = jnp.split(self.weights(task).reshape(-1, CHANNELS), [9])
        layout = ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(images, kernel.reshape(3, 3, 1, -1), (2, 2), "VALID", dimension_numbers=layout)
        return nnx.relu(x).mean((1, 2)) @ head.T


def loss(model, task, images, labels):
    return optax.softmax_cross_entropy_with_integer_labels(model(task, images), labels).mean()


def batch(random):
    task, (images, labels) = random.integers(2, dtype=np.int32), stripes.batch(random)
    return task, images, CLASSES - 1 - labels if task else labels


model, optimizer = HyperNet(nnx.Rngs(0)), optax.adam(0.01)
inputs = {"task": export.fixed(dtype="int32"), "images": export.fixed(BATCH, SIZE, SIZE, 1)}
program = export.training(model, loss, optimizer, inputs, {"labels": export.fixed(BATCH, dtype="int32")})

if __name__ == "__main__":
    net, random = runtime.load(export.build(program, "artifacts/hyper_net")), np.random.default_rng(0)
    for _ in range(STEPS):
        report = net.step(*batch(random))
    print(f"step {net.steps}: loss {report['loss']:.4f}")
