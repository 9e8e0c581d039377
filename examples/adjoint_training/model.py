"""A closure with its derivatives and its optimiser, for solver.f90 to train through its own adjoint.

    python model.py build/closure

The loss belongs to the solver, so there is none here. In float64, finite differences can check many digits.
"""

import sys

import jax
import optax
from flax import nnx

from pinnion import export

with jax.enable_x64():
    options = {"param_dtype": "float64", "rngs": nnx.Rngs(0)}
    net = nnx.Sequential(nnx.Linear(1, 16, **options), nnx.tanh, nnx.Linear(16, 1, **options))

optimizer = optax.adam(optax.cosine_decay_schedule(0.05, 1000), b2=0.9)
program = export.training(net, None, optimizer, {"u": export.rows(1, dtype="float64")}, derivatives=True)

if __name__ == "__main__":
    export.build(program, sys.argv[1], targets=["native"], overwrite=True)
