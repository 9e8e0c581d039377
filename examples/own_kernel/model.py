"""A pointwise closure, 1-4-1 with tanh, for a kernel that you already have: the reaction term of a diffusion equation.

make run        diffuse.cpp on the CPU, diffuse.f90 and diffuse.py; each prints
                u(0.25) = 1.0204, u(0.75) = -1.0204
make cuda hip   compile diffuse.cpp for NVIDIA and AMD GPUs
"""

import sys

import jax.numpy as jnp
from flax import nnx

from pinnion import export


class Reaction(nnx.Module):
    """Near u - u³. These weights stand for ones that training gave."""

    def __init__(self):
        self.hidden, self.out = nnx.Linear(1, 4, rngs=nnx.Rngs(0)), nnx.Linear(4, 1, rngs=nnx.Rngs(0))
        self.hidden.kernel[...] = jnp.array([[0.5, 1.0, 1.5, 1.5]])
        self.hidden.bias[...] = jnp.array([0.0, 0.0, -2.0, 2.0])
        self.out.kernel[...] = jnp.array([[0.6], [1.1], [-2.0], [-2.0]])

    def __call__(self, u):
        return self.out(jnp.tanh(self.hidden(u)))


program = export.inference(Reaction(), {"u": export.rows(1)})

if __name__ == "__main__":
    export.build(program, sys.argv[1], targets=["cpu:host", "inline"], overwrite=True)
