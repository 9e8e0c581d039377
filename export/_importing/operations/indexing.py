"""Gathers and scatters."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from pinnion.export._importing.graph import OPEN_SCATTER

from .base import Unsupported, Value, is_known, library, operation

_MOST_RUNS = 16
_SCATTERS = {"none": "set", "add": "add", "mul": "multiply", "max": "max", "min": "min"}


@operation("Gather")
def _gather(x: Value, indices: Value, axis: int = 0) -> Value:
    if is_known(indices) and indices.size and not -x.shape[axis] <= indices.min() <= indices.max() < x.shape[axis]:
        raise IndexError(f"an index is outside an axis of {x.shape[axis]}")
    if is_known(indices) and not is_known(x) and not indices.ndim:
        return lax.index_in_dim(x, int(indices), axis % x.ndim, keepdims=False)
    return library(x, indices).take(x, indices, axis)


@operation("GatherElements")
def _gather_elements(x: Value, indices: Value, axis: int = 0) -> Value:
    x = x[tuple(slice(None if n == axis % x.ndim else size) for n, size in enumerate(indices.shape))]
    return library(x, indices).take_along_axis(x, indices, axis)


@operation("GatherND")
def _gather_nd(x: Value, indices: Value, batch_dims: int = 0) -> Value:
    xp = library(x, indices)
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return xp.asarray(x)[(*batches, *xp.moveaxis(indices, -1, 0))]


@operation("ScatterElements")
def _scatter_elements(x: Value, indices: Value, updates: Value, axis: int = 0, reduction: str = "none") -> Value:
    places: list[Any] = list(np.indices(indices.shape, sparse=True))
    places[axis] = indices
    return _scattered(x, tuple(places), updates, reduction)


@operation("ScatterND")
def _scatter_nd(x: Value, indices: Value, updates: Value, reduction: str = "none") -> Value:
    return _scattered(x, tuple(library(indices).moveaxis(indices, -1, 0)), updates, reduction)


@operation(OPEN_SCATTER)
def _scatter_open(x: Value, updates: Value, *places: Value, reduction: str = "none") -> Value:
    """ScatterND with an index for each axis, which broadcast. Those that count along their own axis become slices."""
    shape = updates.shape[: updates.ndim - x.ndim + len(places)]

    def along(axis: int, index: Value) -> bool:
        sizes = (1,) * (len(shape) - index.ndim) + index.shape
        return is_known(index) and len(shape) == len(places) and index.size == sizes[axis] == shape[axis]

    if all(along(axis, index) for axis, index in enumerate(places)):
        parts = [
            (axis, i.ravel()) for axis, i in enumerate(places) if not np.array_equal(i.ravel(), range(x.shape[axis]))
        ]
        if len(parts) == 1 and reduction == "none" and parts[0][1].size:
            return _assigned(jnp.asarray(x), updates, *parts[0])
    return _scattered(x, tuple(library(index).broadcast_to(index, shape) for index in places), updates, reduction)


def _assigned(x: Value, updates: Value, axis: int, indices: np.ndarray) -> Value:
    """`x[indices] = updates` along one axis, from runs of the two."""
    sources = np.arange(size := x.shape[axis])
    sources[indices] = size + np.arange(len(indices))
    both = lax.concatenate([x, jnp.asarray(updates, x.dtype)], axis)
    runs = np.split(sources, np.flatnonzero(np.diff(sources) != 1) + 1)
    if len(runs) > _MOST_RUNS:
        return jnp.take(both, sources, axis)
    return lax.concatenate([lax.slice_in_dim(both, run[0], run[-1] + 1, axis=axis) for run in runs], axis)


def _scattered(x: Value, places: tuple[Value, ...], updates: Value, reduction: str) -> Value:
    if reduction not in _SCATTERS:
        raise Unsupported(f"with the reduction {reduction}")
    return getattr(jnp.asarray(x).at[places], _SCATTERS[reduction])(updates)


@operation("ReverseSequence")
def _reverse_sequence(x: Value, lengths: Value, batch_axis: int = 1, time_axis: int = 0) -> Value:
    if is_known(lengths) and (lengths == x.shape[time_axis]).all():
        return jnp.flip(x, time_axis)
    steps, lengths = jnp.arange(x.shape[time_axis], dtype=np.int32), jnp.asarray(lengths)[:, None]
    places = jnp.where(steps < lengths, lengths - 1 - steps, steps)
    return jnp.take_along_axis(x, jnp.expand_dims(places.T if batch_axis else places, range(2, x.ndim)), time_axis)


@operation("OneHot", known="depth")
def _one_hot(indices: Value, depth: Any, values: Value, axis: int = -1) -> Value:
    count, indices = int(np.ravel(depth)[0]), jnp.asarray(indices).astype(np.int32)
    hot = jnp.where(indices < 0, indices + count, indices)[..., None] == jnp.arange(count, dtype=np.int32)
    return jnp.moveaxis(jnp.where(hot, values[1], values[0]), -1, axis)
