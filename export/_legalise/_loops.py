"""Loops in forms that IREE runs well, above all those that fill a large array.

IREE copies a loop's carried array at every use in every turn, so filling one takes quadratic time. It makes no copy of
what comes out of an optimisation barrier, but then also no check that the buffer is the loop's own: `owned` sees
to that.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun

_SMALL = 1 << 15  # bytes: copying this takes less time than a turn of a loop does anyway


def owned(shape: Sequence[int], dtype: Any) -> Array:
    """Zeros in a buffer that IREE shares with nothing else, for a loop to carry and update through `in_place`."""
    return lax.broadcast(lax.optimization_barrier(np.zeros((), dtype)), shape)


def in_place(carried: Array) -> Array:
    """Call this once in a loop's body on an array from `owned`, and use only the result."""
    return lax.optimization_barrier(carried)


def block(array: Array, *index: Any) -> Array:
    """array[index], for indices known to be in range."""
    starts = [*index, *[np.int32(0)] * (array.ndim - len(index))]
    sizes = (1,) * len(index) + array.shape[len(index) :]
    return lax.squeeze(lax.dynamic_slice(array, starts, sizes, allow_negative_indices=False), range(len(index)))


def with_block(array: Array, value: Array, *index: Any) -> Array:
    starts = [*index, *[np.int32(0)] * value.ndim]
    return lax.dynamic_update_slice(
        array, lax.expand_dims(value, range(len(index))), starts, allow_negative_indices=False
    )


def count(start: Any, stop: Any, body: Callable[[Array, Any], Any], carry: Any) -> Any:
    """`lax.fori_loop` in the one form whose counter IREE keeps on the host, so that no turn waits for the device."""
    start, stop = jnp.int32(start), np.int32(stop) if isinstance(stop, int) else stop
    return lax.while_loop(lambda c: c[0] < stop, lambda c: (c[0] + 1, body(*c)), (start, carry))[1]


def stacks_much(slices: Sequence[Any], length: int) -> bool:
    plain = all(isinstance(aval.dtype, np.dtype) for aval in slices)  # not random keys
    return plain and length > 2 and length * sum(math.prod(a.shape) * a.dtype.itemsize for a in slices) > _SMALL


def scan_in_place(body: Callable[..., Any], carry: Any, xs: Any, length: int, reverse: bool) -> tuple[Any, Any]:
    """`lax.scan`, in linear time."""
    body = jax.jit(body)  # traced once, for both the shapes and the loop
    sliced = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), xs)
    ys = jax.tree.map(lambda y: owned((length, *y.shape), y.dtype), body.eval_shape(carry, sliced)[1])

    def turn(step: Array, state: Any) -> Any:
        at = length - 1 - step if reverse else step
        carry, y = body(state[0], jax.tree.map(lambda x: block(x, at), xs))
        return carry, jax.tree.map(lambda stack, value: with_block(in_place(stack), value, at), state[1], y)

    return count(0, length, turn, (carry, ys))


def fold(*operands: Array, jaxpr: Any, dimensions: Sequence[int], **_: Any) -> list[Array]:
    """`lax.reduce` of several arrays. In IREE's GPU kernels for it, threads read results before they are set."""
    arrays, initial = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    shape = [size for axis, size in enumerate(arrays[0].shape) if axis not in dimensions]
    flat = math.prod(arrays[0].shape[axis] for axis in dimensions), math.prod(shape)
    terms = [jnp.moveaxis(x, sorted(dimensions), range(len(dimensions))).reshape(flat) for x in arrays]
    combine = jax.vmap(jaxpr_as_fun(jaxpr))
    totals, _ys = lax.scan(lambda a, b: (combine(*a, *b), None), [jnp.full(flat[1], x) for x in initial], terms)
    return [total.reshape(shape) for total in totals]


def while_loop(test: Callable[[Any], Array], body: Callable[[Any], Any], carry: Any, batched: bool) -> Any:
    """`lax.while_loop`. After `jax.vmap` the test may give an array, one for each leading index of the carry."""
    if not batched:
        return lax.while_loop(test, body, carry)

    def masked(old: Any) -> Any:
        going = test(old)
        return jax.tree.map(
            lambda a, b: lax.select(lax.broadcast_in_dim(going, a.shape, range(going.ndim)), a, b), body(old), old
        )

    return lax.while_loop(lambda carry: test(carry).any(), masked, carry)
