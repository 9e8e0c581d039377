"""The smallest programs of each kind, for tests of what surrounds them."""

import dataclasses
import functools
from unittest import mock

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from pinnion import export
from pinnion.export._compile import tuning


class Network(nnx.Module):
    def __init__(self, width):
        rngs = nnx.Rngs(0)
        self.hidden = nnx.Linear(2, width, param_dtype=jnp.float32, rngs=rngs)
        self.last = nnx.Linear(width, 1, param_dtype=jnp.float32, rngs=rngs)

    def __call__(self, x):
        return self.last(nnx.relu(self.hidden(x)))


def supervised(width=4):
    def loss(model, x, y):
        return jnp.sum((model(x) - y) ** 2, axis=-1)

    return export.training(Network(width), loss, optax.adam(1e-2), {"x": export.rows(2)}, {"y": export.rows(1)})


def samples(count, seed=0):
    x = np.random.default_rng(seed).normal(size=(count, 2)).astype(np.float32)
    return {"x": x, "y": x[:, :1] - 2 * x[:, 1:]}


def difference():
    return export.inference(lambda x: x[:, 0] - 2 * x[:, 1], {"x": export.rows(2)})


def decay(optimizer, points, rate=1):
    """u' = -rate u, as a PINN."""
    import sympy as sp

    from pinnion import train

    t, u = sp.Symbol("t"), sp.Function("u")
    equation = sp.Eq(u(t).diff(t), -rate * u(t))
    problem = train.Problem(equations=[equation], conditions=[sp.Eq(u(0), 1)], domain={t: (0, 1)})
    program = train.program(problem, network=train.MLP(4, 1), optimizer=optimizer, points=points)
    return dataclasses.replace(program, entries={name: program.entries[name] for name in ("predict", "step")})


def decay_by_adam(rate=1):
    from pinnion import train

    return decay(optax.adam(1e-2), train.Random(700), rate)


def decay_by_gauss_newton():
    from pinnion import train

    return decay(train.GaussNewton(), train.Random(900))


def shared_however_small():
    """In this context, a build does not limit the threads that share a step."""
    return mock.patch.object(tuning, "threads", return_value=0)


@functools.cache
def built(build, name):
    """The artifact of one of these programs, made once by the `build` fixture. Copy it before changing it."""
    with shared_however_small():
        return build(globals()[name](), name, ["cpu:host"])
