"""Windows that slide over an array.

IREE has no `select_and_scatter` for windows that overlap, so the derivatives of a max-pool or a min-pool are gathers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ._conversions import product
from ._indexing import take
from ._refusals import Refusal
from ._sorting import first_extreme


def _trimmed(sizes: Any, spacings: Any, extents: Any, dilations: Any, strides: Any, padding: Any) -> tuple[Any, ...]:
    """Padding that cuts off what lies after an axis's only window. IREE takes that into the window, or refuses it."""
    spans = [
        (np.subtract(counts, 1) * steps + 1).tolist() for counts, steps in [(sizes, spacings), (extents, dilations)]
    ]
    return tuple(
        (low, window - size - low if 0 < low + size + high - window < stride else high)
        for size, window, stride, (low, high) in zip(*spans, strides, padding, strict=True)
    )


def _reduce_window(primitive: Any, *operands: Array, **params: Any) -> Array:
    names = "base_dilation", "window_dimensions", "window_dilation", "window_strides", "padding"
    params["padding"] = _trimmed(operands[0].shape, *(params[name] for name in names))
    return primitive.bind(*operands, **params)


def _convolution(x: Array, kernel: Array, **params: Any) -> Array:
    numbers = params["dimension_numbers"]
    sizes, extents = [x.shape[n] for n in numbers.lhs_spec[2:]], [kernel.shape[n] for n in numbers.rhs_spec[2:]]
    steps = params["rhs_dilation"], params["window_strides"]
    params["padding"] = _trimmed(sizes, params["lhs_dilation"], extents, *steps, params["padding"])
    return product(lax.conv_general_dilated_p, x, kernel, **params)


def _spread(x: Array, tables: dict[int, np.ndarray]) -> Array:
    """Gathers along each axis by its table, of shape (positions, choices). All the choices make one leading axis."""
    for n, (axis, table) in enumerate(tables.items()):
        x = jnp.moveaxis(take(x, table.T.astype(np.int32), axis + n), axis + n, n)
    return x.reshape(-1, *x.shape[len(tables) :])


def _windows(x: Array, fill: Any, window: Sequence[int], strides: Sequence[int], padding: Any) -> Array:
    x = lax.pad(x, np.array(fill, x.dtype), [(low, high, 0) for low, high in padding])
    tables = {
        axis: np.arange(0, size - extent + 1, stride)[:, None] + np.arange(extent)
        for axis, (size, extent, stride) in enumerate(zip(x.shape, window, strides, strict=True))
        if (extent, stride) != (1, 1)
    }
    return _spread(x, tables)


def _winners(operand: Array, select: Any, *geometry: Any) -> Array:
    """The place in each window, counted row by row, of its first maximum or minimum."""
    if select is lax.ge_p:
        return first_extreme(jnp.max, _windows(operand, -np.inf, *geometry), [0])
    return first_extreme(jnp.min, _windows(operand, np.inf, *geometry), [0])


def _select_and_scatter_add(
    source: Array, operand: Array, *, select_prim: Any, window_dimensions: Any, window_strides: Any, padding: Any
) -> Array:
    # Each element looks at the few windows that cover it, and collects from those that it won.
    tables, places = {}, np.zeros((1,) * (operand.ndim + 1), np.int32)
    for axis, (extent, stride, (low, high)) in enumerate(zip(window_dimensions, window_strides, padding, strict=True)):
        if (extent, stride, low, high) == (1, 1, 0, 0):
            continue
        position = np.arange(operand.shape[axis])[:, None] + low
        windows = position // stride - np.arange(-(-extent // stride))
        place = position - windows * stride
        place = np.where((place < extent) & (windows >= 0) & (windows < source.shape[axis]), place, -1).T
        tables[axis] = windows.clip(0, source.shape[axis] - 1)
        place = np.expand_dims(place, [0, *(n + 2 for n in range(operand.ndim) if n != axis)])
        places = np.where((places[:, None] < 0) | (place < 0), -1, places[:, None] * extent + place)
        places = places.reshape(-1, *places.shape[2:]).astype(np.int32)
    winners = _winners(operand, select_prim, window_dimensions, window_strides, padding)
    return jnp.where(_spread(winners, tables) == places, _spread(source, tables), 0).sum(0)


def _select_and_gather_add(tangents: Array, operand: Array, *, select_prim: Any, **params: Any) -> Array:
    if {*params["base_dilation"], *params["window_dilation"]} != {1}:
        raise Refusal("the derivative of a dilated max-pool", "Take the maximum of strided slices")
    geometry = params["window_dimensions"], params["window_strides"], params["padding"]
    windows = _windows(tangents, 0, *geometry)
    won = lax.broadcasted_iota(np.int32, windows.shape, 0) == _winners(operand, select_prim, *geometry)
    return jnp.where(won, windows, 0).sum(0)


RULES: dict[str, Callable[..., Any]] = {
    "conv_general_dilated": _convolution,
    "reduce_window": partial(_reduce_window, lax.reduce_window_p),
    "reduce_window_max": partial(_reduce_window, lax.reduce_window_max_p),
    "reduce_window_min": partial(_reduce_window, lax.reduce_window_min_p),
    "reduce_window_sum": partial(_reduce_window, lax.reduce_window_sum_p),
    "select_and_gather_add": _select_and_gather_add,
    "select_and_scatter_add": _select_and_scatter_add,
}
