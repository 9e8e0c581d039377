"""Sorting. IREE's own is a bubble sort, which runs on one thread of a GPU and overwrites its argument."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ._indexing import take

_SHORT = 32  # comparing all pairs needs no loop


def _ordered(x: Array) -> Array:
    """Signed integers in the order of x, where -0 is below 0, and NaNs are at the ends, by their sign."""
    if x.dtype == bool:
        return x.astype(np.int32)
    signed = np.iinfo(f"int{8 * x.dtype.itemsize}")
    bits = lax.bitcast_convert_type(x, signed.dtype)
    if jnp.issubdtype(x.dtype, jnp.floating):
        return jnp.where(bits < 0, bits ^ signed.max, bits)
    return bits ^ signed.min if x.dtype.kind == "u" else bits


def _permutation(keys: Sequence[Array], axis: int) -> Array:
    """A stable argsort: the place of each element is its last key."""
    keys = [*keys, lax.broadcasted_iota(np.int32, keys[0].shape, axis)]
    return (_by_counting if keys[0].shape[axis] <= _SHORT else _by_network)(keys, axis)


def _is_before(first: Sequence[Array], second: Sequence[Array]) -> Array:
    before = first[-1] < second[-1]
    for a, b in zip(first[-2::-1], second[-2::-1], strict=True):
        before = (a < b) | (a == b) & before
    return before


def _by_counting(keys: list[Array], axis: int) -> Array:
    others, these = ([jnp.expand_dims(key, at) for key in keys] for at in (axis + 1, axis))
    ranks = _is_before(others, these).sum(axis, np.int32)
    return jnp.where(jnp.expand_dims(ranks, axis + 1) == these[-1], others[-1], 0).sum(axis, np.int32)


def _by_network(keys: list[Array], axis: int) -> Array:
    """Batcher's bitonic network. In this form every pair ascends, so any length will do."""
    shape, size = keys[0].shape, keys[0].shape[axis]
    masks = [mask for n in range((size - 1).bit_length()) for mask in [(2 << n) - 1, *(1 << m for m in range(n)[::-1])]]

    def exchange(mine: list[Array], mask: Array) -> tuple[list[Array], None]:
        place = lax.iota(np.int32, size)
        partner = jnp.where(place ^ mask < size, place ^ mask, place)
        theirs = [take(key, partner, axis) for key in mine]
        swap = _is_before(theirs, mine) == lax.broadcast_in_dim(place < partner, shape, [axis])
        return [lax.select(swap, a, b) for a, b in zip(theirs, mine, strict=True)], None

    return lax.scan(exchange, keys, jnp.array(masks, np.int32))[0][-1]


def _permuted(x: Array, order: Array, axis: int) -> Array:
    return jnp.take_along_axis(x, order, axis, mode="promise_in_bounds", wrap_negative_indices=False)


def _sort(*operands: Array, dimension: int, num_keys: int, is_stable: bool) -> list[Array]:
    keys = []
    for key in map(jnp.asarray, operands[:num_keys]):
        ordered = _ordered(key)
        if jnp.issubdtype(key.dtype, jnp.floating):  # JAX's sort takes -0 as 0, and puts every NaN last
            ordered = jnp.where(key == 0, 0, jnp.where(key == key, ordered, np.iinfo(ordered.dtype).max))
        keys.append(ordered)
    order = _permutation(keys, dimension)
    return [_permuted(x, order, dimension) for x in operands]


def _top_k(x: Array, *, k: int, axis: int, **_: Any) -> list[Array]:
    order = lax.slice_in_dim(_permutation([~_ordered(jnp.asarray(x))], axis), 0, k, axis=axis)
    return [_permuted(x, order, axis), order]


def first_extreme(extreme: Callable[..., Array], x: Array, axes: Sequence[int], index_dtype: Any = np.int32) -> Array:
    """argmax or argmin, in two reductions. In one, IREE's GPU threads read the index before others have zeroed it."""
    x, (axis,) = jnp.asarray(x, np.int32 if x.dtype == bool else None), axes
    places, size = lax.broadcasted_iota(np.int32, x.shape, axis), x.shape[axis]
    found = jnp.where(x == extreme(x, axis, keepdims=True), places, size - 1)
    first = jnp.where(x != x, places - size, found).min(axis)  # a NaN wins, though on HIP `extreme` may skip it
    return jnp.where(first < 0, first + size, first).astype(index_dtype)


RULES: dict[str, Callable[..., Any]] = {
    "argmax": partial(first_extreme, jnp.max),
    "argmin": partial(first_extreme, jnp.min),
    "sort": _sort,
    "top_k": _top_k,
}
