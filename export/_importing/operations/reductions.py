"""Reductions, running sums, softmax and the largest elements."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pinnion.export._importing.graph import Node

from .base import Ints, Value, converted, library, operation
from .elementwise import level_root, magnitude


def _extreme(x: Value, largest: bool) -> Any:
    if x.dtype.kind == "b":
        return largest
    if x.dtype.kind == "f":
        return np.inf if largest else -np.inf
    return np.iinfo(x.dtype).max if largest else np.iinfo(x.dtype).min


_REDUCTIONS: dict[str, Callable[..., Value]] = {
    "Sum": lambda x, **along: x.sum(**along),
    "Mean": lambda x, **along: x.mean(**along),
    "Prod": lambda x, **along: x.prod(**along),
    "Max": lambda x, **along: x.max(**along, initial=None if x.size else _extreme(x, False)),
    "Min": lambda x, **along: x.min(**along, initial=None if x.size else _extreme(x, True)),
    "L1": lambda x, **along: magnitude(x).sum(**along),
    "L2": lambda x, **along: level_root((abs(x) ** 2).sum(**along)),
    "SumSquare": lambda x, **along: (x * x).sum(**along),
    "LogSum": lambda x, **along: jnp.log(x.sum(**along)),
    "LogSumExp": lambda x, **along: jax.nn.logsumexp(x.astype(np.promote_types(x.dtype, np.float32)), **along),
}


def _reduction(reduce: Callable[..., Value]) -> Callable[..., Value]:
    def run(x: Value, axes: Ints | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Value:
        axis = tuple(np.ravel(axes).tolist()) if axes not in (None, []) else () if noop_with_empty_axes else None
        return converted(reduce(x, axis=axis, keepdims=bool(keepdims)), x.dtype)

    return run


def _place(name: str) -> Callable[..., Value]:
    def run(x: Value, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
        find = getattr(library(x), name)
        if select_last_index:
            return x.shape[axis] - 1 - find(library(x).flip(x, axis), axis, keepdims=bool(keepdims))
        return find(x, axis, keepdims=bool(keepdims))

    return run


def _normalised(function: Callable[..., Value]) -> Callable[..., Value]:
    def run(x: Value, *, node: Node, axis: int | None = None) -> Value:
        if node.opset >= 13:
            return function(x, -1 if axis is None else axis)
        return function(x, tuple(range(x.ndim))[1 if axis is None else axis :])

    return run


def _log_softmax(x: Value, axis: Any) -> Value:
    """The largest term's 1 is kept out of the sum, so that a probability near 1 has an accurate logarithm."""
    shifted = x - lax.stop_gradient(x.max(axis, keepdims=True))
    rest = jnp.where(shifted == 0, jnp.expm1(shifted), jnp.exp(shifted)).sum(axis, keepdims=True)
    return shifted - jnp.log1p(rest + ((shifted == 0).sum(axis, keepdims=True, dtype=x.dtype) - 1))


def _running(name: str, neutral: int) -> Callable[..., Value]:
    def run(x: Value, axis: Any, exclusive: int = 0, reverse: int = 0) -> Value:
        along = np.ravel(axis).item() % x.ndim
        x = jnp.asarray(x)
        if exclusive:
            shift = (-1, 1, 0) if reverse else (1, -1, 0)
            x = lax.pad(x, np.array(neutral, x.dtype), [shift if n == along else (0, 0, 0) for n in range(x.ndim)])
        return getattr(lax, name)(x, along, reverse=bool(reverse))

    return run


for _name, _reduce in _REDUCTIONS.items():
    operation(f"Reduce{_name}", known="axes")(_reduction(_reduce))
operation("ArgMax")(_place("argmax"))
operation("ArgMin")(_place("argmin"))
operation("Softmax")(_normalised(jax.nn.softmax))
operation("LogSoftmax")(_normalised(_log_softmax))
operation("CumSum", known="axis")(_running("cumsum", 0))
operation("CumProd", known="axis")(_running("cumprod", 1))
operation("GlobalAveragePool")(lambda x: x.mean(tuple(range(2, x.ndim)), keepdims=True))
operation("GlobalMaxPool")(lambda x: x.max(tuple(range(2, x.ndim)), keepdims=True))


@operation("TopK", known="k")
def _top(x: Value, k: Any, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Value, Value]:
    order = jnp.argsort(x, axis, stable=True, descending=bool(largest))
    places = lax.slice_in_dim(order, 0, np.ravel(k).item(), axis=axis)
    return jnp.take_along_axis(x, places, axis), converted(places, np.int64)
