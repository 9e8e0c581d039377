"""A network and its training step, for simulation.f90 to train as it runs.

    python model.py build/flux

The optimiser is compiled in with it.
"""

import sys

import optax
from flax import nnx

from pinnion import export

rngs = nnx.Rngs(0)
net = nnx.Sequential(nnx.Linear(2, 16, rngs=rngs), nnx.tanh, nnx.Linear(16, 1, rngs=rngs))


def loss(net, x, y):
    return ((net(x) - y) ** 2).mean(axis=-1)


program = export.training(net, loss, optax.adam(0.02), {"x": export.rows(2)}, {"y": export.rows(1)})

if __name__ == "__main__":
    export.build(program, sys.argv[1], targets=["cpu:host", "native", "cuda"], overwrite=True)
