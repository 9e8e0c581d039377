"""Conversions between types, and operations that IREE gets wrong only for some types."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def _convert(x: Array, **params: Any) -> Array:
    if jnp.issubdtype(x.dtype, jnp.floating) and jnp.issubdtype(params["new_dtype"], jnp.integer):
        return _saturated(x, params["new_dtype"])
    return lax.convert_element_type_p.bind(x, **params)


def _saturated(x: Array, dtype: np.dtype[Any]) -> Array:
    """JAX saturates a float that an integer cannot hold, and takes NaN to 0. IREE leaves both undefined."""
    x, limits = jnp.asarray(x, jnp.promote_types(x.dtype, np.float32)), np.iinfo(dtype)
    low, high = x <= float(limits.min), x >= float(limits.max)
    inside = lax.convert_element_type(jnp.where(low | high | (x != x), 0, x), dtype)
    return jnp.where(low, dtype.type(limits.min), jnp.where(high, dtype.type(limits.max), inside))


def product(primitive: Any, *operands: Array, **params: Any) -> Array:
    """IREE takes operands that it must widen as signed, adds Booleans modulo 2, and crashes on an empty sum."""
    dtype = np.dtype(params["preferred_element_type"] or operands[0].dtype)
    if not all(x.size for x in operands):
        return jnp.zeros(jax.eval_shape(partial(primitive.bind, **params), *operands).shape, dtype)
    if dtype.kind == "b":
        return product(primitive, *operands, **{**params, "preferred_element_type": np.dtype(np.int32)}) != 0
    return primitive.bind(*(x.astype(dtype) if x.dtype.kind in "ub" else x for x in operands), **params)


def _cumulative(primitive: Any, combine: Any, x: Array, *, axis: int, reverse: bool) -> Array:
    """IREE's own scan cannot take unsigned integers."""
    if x.dtype.kind == "u":
        return lax.associative_scan(combine, x, reverse, axis)
    return primitive.bind(x, axis=axis, reverse=reverse)


RULES: dict[str, Callable[..., Any]] = {
    "convert_element_type": _convert,
    "cummax": partial(_cumulative, lax.cummax_p, lax.max),
    "cummin": partial(_cumulative, lax.cummin_p, lax.min),
    "cumprod": partial(_cumulative, lax.cumprod_p, lax.mul),
    "cumsum": partial(_cumulative, lax.cumsum_p, lax.add),
    "dot_general": partial(product, lax.dot_general_p),
}
