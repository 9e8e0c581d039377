"""A ResNet in ImageNet's form, cut to one block: an overlapping max-pool, SGD with momentum, and top-1 as a metric.

    $ python examples/training/resnet.py

It prints the last of 60 steps: the loss falls to under a third, and top-1 passes 0.95.
"""

import numpy as np
import optax
from flax import nnx
from stripes import BATCH, CLASSES, SIZE, batch

from pinnion import export, runtime

WIDTH, STEPS = 8, 60


class ResNet(nnx.Module):
    def __init__(self, rngs: nnx.Rngs):
        def normed(inputs, kernel, stride):
            convolution = nnx.Conv(inputs, WIDTH, (kernel, kernel), stride, use_bias=False, rngs=rngs)
            return nnx.Sequential(convolution, nnx.BatchNorm(WIDTH, momentum=0.9, rngs=rngs))

        self.stem = normed(1, 7, 2)
        self.block = nnx.Sequential(normed(WIDTH, 3, 1), nnx.relu, normed(WIDTH, 3, 1))
        self.head = nnx.Linear(WIDTH, CLASSES, rngs=rngs)

    def __call__(self, images):
        x = nnx.max_pool(nnx.relu(self.stem(images)), (3, 3), (2, 2), "SAME")
        return self.head(nnx.relu(x + self.block(x)).mean((1, 2)))


def loss(model, images, labels):
    logits = model(images)
    top1 = (logits.argmax(-1) == labels).mean()
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), {"top1": top1}


model, optimizer = ResNet(nnx.Rngs(0)), optax.sgd(0.05, momentum=0.9)
inputs, labels = {"images": export.fixed(BATCH, SIZE, SIZE, 1)}, {"labels": export.fixed(BATCH, dtype="int32")}
program = export.training(model, loss, optimizer, inputs, labels)

if __name__ == "__main__":
    net, random = runtime.load(export.build(program, "artifacts/resnet")), np.random.default_rng(0)
    for _ in range(STEPS):
        report = net.step(*batch(random))
    print(f"step {net.steps}: loss {report['loss']:.4f}, top-1 {report['top1']:.2f}")
