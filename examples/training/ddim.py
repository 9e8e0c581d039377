"""The denoiser of a diffusion model (DDIM): a U-Net. The step draws its own noise, and carries the random key.

    $ python examples/training/ddim.py

It prints the last of 100 steps: the loss falls to under a third.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import stripes
from flax import nnx
from stripes import BATCH, SIZE

from pinnion import export, runtime

WIDTH, STEPS = 8, 100


class UNet(nnx.Module):
    def __init__(self, rngs: nnx.Rngs):
        self.down = nnx.Conv(1, WIDTH, (3, 3), rngs=rngs)
        self.level = nnx.Linear(1, WIDTH, rngs=rngs)
        self.middle = nnx.Conv(WIDTH, WIDTH, (3, 3), rngs=rngs)
        self.up = nnx.Conv(2 * WIDTH, 1, (3, 3), rngs=rngs)
        self.noise = rngs.noise.fork()

    def __call__(self, noisy, time):
        """The noise in images, at a time of the diffusion between 0 and 1."""
        skip = nnx.swish(self.down(noisy) + self.level(time[:, None, None, None]))
        coarse = nnx.swish(self.middle(nnx.avg_pool(skip, (2, 2), (2, 2))))
        return self.up(jnp.concatenate([jax.image.resize(coarse, skip.shape, "bilinear"), skip], -1))


def loss(model, images, time):
    angle = 0.3 + 1.2 * time[:, None, None, None]  # the cosine schedule
    noise = jax.random.normal(model.noise(), images.shape)
    predicted = model(jnp.cos(angle) * images + jnp.sin(angle) * noise, time)
    return ((predicted - noise) ** 2).mean()


def batch(random):
    return stripes.batch(random)[0], random.random(BATCH, np.float32)


model, optimizer = UNet(nnx.Rngs(0, noise=1)), optax.adam(0.01)
inputs = {"images": export.fixed(BATCH, SIZE, SIZE, 1), "time": export.fixed(BATCH)}
program = export.training(model, loss, optimizer, inputs, {})

if __name__ == "__main__":
    net, random = runtime.load(export.build(program, "artifacts/ddim")), np.random.default_rng(0)
    for _ in range(STEPS):
        report = net.step(*batch(random))
    print(f"step {net.steps}: loss {report['loss']:.4f}")
