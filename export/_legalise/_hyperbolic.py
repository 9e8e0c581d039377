"""sinh and cosh. JAX's formula rounds the argument of its exponential, and so loses digits as x grows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array


def _halves(x: Array) -> tuple[Array, Array]:
    """exp(|x|) / 2 and exp(-|x|) / 2. The first overflows only when it must."""
    root = jnp.exp(abs(x) / 2)
    return root / 2 * root, 0.5 / (root * root)


def _cosh(x: Array, **_: Any) -> Array:
    return jnp.add(*_halves(x))


def _sinh(x: Array, **_: Any) -> Array:
    less_one = jnp.expm1(abs(x))
    return jnp.copysign(jnp.where(abs(x) < 2, (less_one + less_one / (less_one + 1)) / 2, jnp.subtract(*_halves(x))), x)


RULES: dict[str, Callable[..., Any]] = {"cosh": _cosh, "sinh": _sinh}
