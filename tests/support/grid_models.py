"""Local models of many kinds, and a grid's tiles run in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pinnion.export.program.stages import StageCall
from pinnion.runtime.format import grids

MODES = "constant", "edge", "reflect", "wrap"


def weights(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("f4") / np.sqrt(np.prod(shape[1:]), dtype="f4")


def conv(x, kernel, mode=None, stride=1, dilation=1):
    """x[batch, channel, ...]. `mode` is NumPy's or "SAME", or one of NumPy's for each axis; None pads nothing."""
    rank = x.ndim - 2
    for dim, each in enumerate([] if mode in (None, "SAME") else [mode] * rank if isinstance(mode, str) else mode, 2):
        width = dilation * (kernel.shape[dim] // 2)
        x = jnp.pad(x, [(width, width) if n == dim else (0, 0) for n in range(x.ndim)], each)
    padding = "SAME" if mode == "SAME" else "VALID"
    return lax.conv_general_dilated(x, kernel, (stride,) * rank, padding, rhs_dilation=(dilation,) * rank)


def pool(x, kind, size, stride, padding="VALID"):
    start, combine = (-np.inf, lax.max) if kind == "max" else (0.0, lax.add)
    rank = x.ndim - 2
    return lax.reduce_window(x, start, combine, (1, 1, *[size] * rank), (1, 1, *[stride] * rank), padding)


def u_net(modes):
    """Two levels, for a grid of any size."""

    def model(x):
        skip = jnp.tanh(conv(x, weights(3, 2, 3, 3), modes))
        low = jnp.tanh(conv(pool(skip, "max", 3, 2, "SAME"), weights(3, 3, 3, 3, seed=1), modes))
        up = jax.image.resize(low, (*low.shape[:2], 2 * low.shape[2], 2 * low.shape[3]), "linear")
        joined = jnp.concatenate([up[..., : x.shape[2], : x.shape[3]], skip], 1)
        return {"fine": conv(joined, weights(2, 6, 3, 3, seed=2), modes), "coarse": low}

    return model


def tiled(program, name="predict"):
    """The entry point as a function of arrays and of a tile's number. It gives None if that tile cannot cover them."""
    entry = program.entries[name]
    grid = entry.grid
    calls = [
        jax.jit(lambda state, inputs, stage=stage: stage.fn(StageCall(state, inputs, {}, None, 0, "cpu"))[0])
        for stage in entry.stages
    ]

    def run(number, *arrays):
        inputs, tile = dict(zip(grid.inputs, arrays, strict=True)), grid.tiles[number]
        sizes = grids.sizes_of(grid, inputs)
        outputs = {key: np.full(array.on(sizes).shape, np.nan, array.dtype) for key, array in grid.outputs.items()}
        windows = grids.plan(type(grid)(**vars(grid) | {"tiles": (tile,)}), sizes)[1]
        for window in windows:
            given = window.inputs(grid, tile, inputs)
            window.deliver(grid, jax.device_get(calls[number](program.state, given)), outputs)
        return outputs if windows else None

    return run
