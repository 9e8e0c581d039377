"""A ConvMixer. The step carries the batch statistics and the place in AdamW's schedule.

    $ python examples/training/conv_mixer.py

It prints the last of 60 steps: the loss falls to under a third.
"""

import numpy as np
import optax
from flax import nnx
from stripes import BATCH, CLASSES, SIZE, batch

from pinnion import export, runtime

WIDTH, STEPS = 16, 60


class ConvMixer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs):
        def block(inputs, kernel, **options):
            convolution = nnx.Conv(inputs, WIDTH, (kernel, kernel), rngs=rngs, **options)
            return nnx.Sequential(convolution, nnx.gelu, nnx.BatchNorm(WIDTH, momentum=0.9, rngs=rngs))

        self.patches = block(1, 4, strides=4)
        self.depthwise = block(WIDTH, 3, feature_group_count=WIDTH)
        self.pointwise = block(WIDTH, 1)
        self.head = nnx.Linear(WIDTH, CLASSES, rngs=rngs)

    def __call__(self, images):
        x = self.patches(images)
        return self.head(self.pointwise(x + self.depthwise(x)).mean((1, 2)))


def loss(model, images, labels):
    return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()


model = ConvMixer(nnx.Rngs(0))
optimizer = optax.adamw(optax.warmup_cosine_decay_schedule(1e-3, 3e-2, 3, STEPS), weight_decay=1e-2)
inputs, labels = {"images": export.fixed(BATCH, SIZE, SIZE, 1)}, {"labels": export.fixed(BATCH, dtype="int32")}
program = export.training(model, loss, optimizer, inputs, labels)

if __name__ == "__main__":
    net, random = runtime.load(export.build(program, "artifacts/conv_mixer")), np.random.default_rng(0)
    for _ in range(STEPS):
        report = net.step(*batch(random))
    print(f"step {net.steps}: loss {report['loss']:.4f}")
