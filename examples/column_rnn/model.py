"""A network for one column of an atmosphere: a GRU that runs down 60 levels of 10 inputs, and one that runs back up.

    python model.py build/column_rnn

The weights are random, as they would be before training.
"""

import sys

import jax
import jax.numpy as jnp
from flax import nnx

from pinnion import export

LEVELS, INPUTS, HIDDEN, OUTPUTS = 60, 10, 16, 2


class ColumnRNN(nnx.Module):
    def __init__(self, rngs: nnx.Rngs):
        self.down = nnx.GRUCell(INPUTS, HIDDEN, rngs=rngs)
        self.up = nnx.GRUCell(HIDDEN, HIDDEN, rngs=rngs)
        self.heating = nnx.Linear(HIDDEN, OUTPUTS, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        """(column, level, input) -> (column, level, output)"""
        top = jnp.zeros((len(x), HIDDEN), x.dtype)
        surface, downward = jax.lax.scan(lambda h, level: self.down(h, level), top, x.swapaxes(0, 1))
        _, upward = jax.lax.scan(lambda h, level: self.up(h, level), surface, downward, reverse=True)
        return self.heating(upward.swapaxes(0, 1))


net = ColumnRNN(nnx.Rngs(0))
program = export.inference(net, {"x": export.rows(LEVELS, INPUTS)})

if __name__ == "__main__":
    export.build(program, sys.argv[1], targets=["cpu:host", "native"], overwrite=True)
