"""Gathers and updates.

IREE trusts indices, so it reads and writes outside an array, and it updates in place even when the array is the
caller's. Here every index is in range by the time IREE sees it, and every update makes a new array.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import primitives

_FILL, _CLIP = lax.GatherScatterMode.FILL_OR_DROP, lax.GatherScatterMode.CLIP
_TRUSTED = lax.GatherScatterMode.PROMISE_IN_BOUNDS


def take(array: Array, indices: Any, axis: int) -> Array:
    """`jnp.take` for indices known to be in range."""
    offsets = (*range(axis), *range(axis + indices.ndim, array.ndim - 1 + indices.ndim))
    sizes = (*array.shape[:axis], 1, *array.shape[axis + 1 :])
    return lax.gather(
        array, indices[..., None], lax.GatherDimensionNumbers(offsets, (axis,), (axis,)), sizes, mode=_TRUSTED
    )


def _clamped(indices: Any, limits: Any) -> tuple[Array, Array]:
    """The nearest int32 indices from 0 to `limits`, and where the given ones were such."""
    if indices.dtype.itemsize < 4:
        indices = lax.convert_element_type(indices, np.int32)
    nearest = jnp.minimum(jnp.maximum(indices, 0), np.asarray(limits, indices.dtype))
    return lax.convert_element_type(nearest, np.int32), nearest == indices


def _gather(operand: Array, indices: Array, *, dimension_numbers: Any, slice_sizes: Any, **params: Any) -> Array:
    numbers = dimension_numbers
    indices, valid = _clamped(indices, [operand.shape[axis] - slice_sizes[axis] for axis in numbers.start_index_map])
    result = lax.gather(operand, indices, numbers, slice_sizes, mode=_TRUSTED)
    if params["mode"] != _FILL:
        return result
    batch = [axis for axis in range(result.ndim) if axis not in numbers.offset_dims]
    valid = lax.broadcast_in_dim(_all(valid), result.shape, batch)
    return lax.select(valid, result, lax.full_like(result, params["fill_value"]))


def _all(valid: Array) -> Array:
    columns = [lax.index_in_dim(valid, n, -1, keepdims=False) for n in range(valid.shape[-1])]
    return reduce(lax.bitwise_and, columns) if columns else jnp.ones(valid.shape[:-1], bool)


def _dynamic_update_slice(operand: Array, update: Array, *starts: Array) -> Array:
    limits = np.subtract(operand.shape, update.shape)
    return _placed(operand, update, {n: _clamped(starts[n], limit)[0] for n, limit in enumerate(limits) if limit})


def _placed(operand: Array, update: Array, starts: dict[int, Array], valid: Any = True, combine: Any = None) -> Array:
    """An update of one window as a choice for each element, which fuses with its neighbours and with other updates."""
    if update.size == 0:
        return operand
    inside = lax.broadcast(valid, operand.shape)
    for axis, (size, extent) in enumerate(zip(operand.shape, update.shape, strict=True)):
        if extent < size:
            offset = lax.iota(np.int32, size) - starts.get(axis, 0)
            inside &= lax.broadcast_in_dim((offset >= 0) & (offset < extent), operand.shape, [axis])
            if extent > 1:
                update = take(update, jnp.clip(offset, 0, extent - 1), axis)
    update = lax.broadcast_in_dim(update, operand.shape, range(operand.ndim))
    return lax.select(inside, update if combine is None else combine(operand, update), operand)


def _scatter(primitive: Any, combine: Any, operand: Array, indices: Array, updates: Array, **params: Any) -> Array:
    numbers = params["dimension_numbers"]
    if updates.size == 0 or operand.size == 0:
        return operand
    # Give the updates the shape (count, *window), where the window has an extent along each of the operand's axes.
    batch, extents = indices.shape[:-1], (updates.shape[axis] for axis in numbers.update_window_dims)
    single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    window = [1 if axis in single else next(extents) for axis in range(operand.ndim)]
    order = sorted(range(updates.ndim), key=lambda axis: axis in numbers.update_window_dims)
    updates = lax.transpose(updates, order).reshape(-1, *window)

    axes = numbers.scatter_dims_to_operand_dims
    indices, valid = _clamped(indices, [operand.shape[axis] - window[axis] for axis in axes])
    valid = jnp.ones(len(updates), bool) if params["mode"] == _CLIP else _all(valid).ravel()
    starts = {axis: lax.index_in_dim(indices, n, -1).ravel() for n, axis in enumerate(axes)}
    for axis, source in zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True):
        starts[axis] = lax.broadcasted_iota(np.int32, batch, source).ravel()

    if len(updates) == 1 and (combine or params["update_jaxpr"] is None) and operand.dtype != bool:
        starts = {axis: start.reshape(()) for axis, start in starts.items()}
        return _placed(operand, updates.reshape(window), starts, valid.reshape(()), combine)
    return _scatter_rows(partial(primitive.bind, **params), operand, updates, starts, valid)


def _scatter_rows(scatter: Any, operand: Array, updates: Array, starts: dict[int, Array], valid: Array) -> Array:
    """A scatter of whole rows of a matrix. An extra row takes the updates that are dropped, and makes the copy."""
    window = updates.shape[1:]
    indexed = [axis for axis in range(operand.ndim) if window[axis] < operand.shape[axis]]
    order = indexed + [axis for axis in range(operand.ndim) if axis not in indexed]
    operand, updates = lax.transpose(operand, order), lax.transpose(updates, [0] + [axis + 1 for axis in order])
    height, shape = math.prod(operand.shape[: len(indexed)]), updates.shape[: len(indexed) + 1]
    rows = jnp.zeros(shape, np.int32)
    for n, axis in enumerate(indexed):
        rows = rows * operand.shape[n] + lax.broadcasted_iota(np.int32, shape, n + 1)
        if axis in starts:
            rows += lax.broadcast_in_dim(starts[axis], shape, [0])
    rows = jnp.where(lax.broadcast_in_dim(valid, shape, [0]), rows, height).reshape(-1, 1)
    width = operand.size // height
    # With one column, nothing is shared out among a Vulkan workgroup's threads, and each of them makes every update.
    zero, columns = np.zeros((), operand.dtype), (0, int(width == 1), 0)
    matrix = lax.pad(operand.reshape(height, width), zero, [(0, 1, 0), columns])
    updates = lax.pad(updates.reshape(len(rows), width), zero, [(0, 0, 0), columns])
    numbers = lax.ScatterDimensionNumbers((1,), (0,), (0,))
    matrix = scatter(matrix, rows, updates, dimension_numbers=numbers, indices_are_sorted=False, mode=_TRUSTED)
    return lax.transpose(lax.slice(matrix, (0, 0), (height, width)).reshape(operand.shape), _inverse(order))


def _pad(operand: Array, value: Array, *, padding_config: Any) -> Array:
    """IREE fails to write some arrays into another with a stride, or as one column of it. So both are choices."""

    def around(x: Array, axis: int, low: int, high: int) -> Array:
        shape = (*x.shape[:axis], low + 1 + high, *x.shape[axis + 1 :])
        return jnp.where(lax.broadcasted_iota(np.int32, shape, axis) == low, x, value)

    config = list(padding_config)
    for axis, (low, high, between) in enumerate(padding_config):
        if operand.shape[axis] == 1 and min(low, high) >= 0 and low + high:
            operand, config[axis] = around(operand, axis, low, high), (0, 0, 0)
        elif operand.shape[axis] > 1 and between:
            spaced = around(jnp.expand_dims(operand, axis + 1), axis + 1, 0, between)
            operand, config[axis] = lax.collapse(spaced, axis, axis + 2), (low, high - between, 0)
    return lax.pad(operand, value, config)


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


RULES: dict[str, Callable[..., Any]] = {
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "pad": _pad,
    "scatter": partial(_scatter, primitives.scatter_p, None),
    "scatter-add": partial(_scatter, primitives.scatter_add_p, lax.add),
    "scatter-max": partial(_scatter, primitives.scatter_max_p, lax.max),
    "scatter-min": partial(_scatter, primitives.scatter_min_p, lax.min),
    "scatter-mul": partial(_scatter, primitives.scatter_mul_p, lax.mul),
    "scatter-sub": partial(_scatter, lax.scatter_sub_p, lax.sub),
}
