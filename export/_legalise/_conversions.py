"""Conversions between types."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def needs_rule(old: Any, new: Any) -> bool:
    return bool(jnp.issubdtype(old, jnp.floating) and jnp.issubdtype(new, jnp.integer))


def _convert(x: Array, **params: Any) -> Array:
    """JAX saturates a float that an integer cannot hold, and takes NaN to 0. IREE leaves both undefined."""
    dtype = params["new_dtype"]
    if not needs_rule(x.dtype, dtype):
        return lax.convert_element_type_p.bind(x, **params)
    x, limits = jnp.asarray(x, jnp.promote_types(x.dtype, np.float32)), np.iinfo(dtype)
    low, high = x <= float(limits.min), x >= float(limits.max)
    inside = lax.convert_element_type(jnp.where(low | high | (x != x), 0, x), dtype)
    return jnp.where(low, dtype.type(limits.min), jnp.where(high, dtype.type(limits.max), inside))


RULES: dict[str, Callable[..., Any]] = {"convert_element_type": _convert}
