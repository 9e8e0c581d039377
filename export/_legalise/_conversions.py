"""Conversions between types."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def _convert(x: Array, **params: Any) -> Array:
    old, new = x.dtype, params["new_dtype"]
    if jnp.issubdtype(old, jnp.floating) and jnp.issubdtype(new, jnp.integer):
        return _saturated(x, new)
    result = lax.convert_element_type_p.bind(x, **params)
    if jnp.issubdtype(old, jnp.unsignedinteger) and new.itemsize > old.itemsize:
        # IREE moves a widening into the matrix product that follows it, as if signed. This hides the widening.
        return lax.max(result, np.zeros((), new))
    return result


def _saturated(x: Array, dtype: np.dtype[Any]) -> Array:
    """JAX saturates a float that an integer cannot hold, and takes NaN to 0. IREE leaves both undefined."""
    x, limits = jnp.asarray(x, jnp.promote_types(x.dtype, np.float32)), np.iinfo(dtype)
    low, high = x <= float(limits.min), x >= float(limits.max)
    inside = lax.convert_element_type(jnp.where(low | high | (x != x), 0, x), dtype)
    return jnp.where(low, dtype.type(limits.min), jnp.where(high, dtype.type(limits.max), inside))


def _product(primitive: Any, *operands: Array, **params: Any) -> Array:
    """A product may widen its operands itself, with the same fault."""
    dtype = params["preferred_element_type"]
    widen = partial(_convert, new_dtype=dtype, weak_type=False, sharding=None)
    return primitive.bind(*(widen(x) if dtype and x.dtype.kind == "u" else x for x in operands), **params)


RULES: dict[str, Callable[..., Any]] = {
    "conv_general_dilated": partial(_product, lax.conv_general_dilated_p),
    "convert_element_type": _convert,
    "dot_general": partial(_product, lax.dot_general_p),
}
