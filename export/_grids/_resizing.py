"""`jax.image.resize` by whole factors, as a stencil. JAX's own has a matrix or a table for each whole axis."""

from __future__ import annotations

import functools
import itertools
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

_METHODS = "nearest", "linear", "cubic", "lanczos3", "lanczos5"
_REACH = 8  # of any of them, in elements of the coarser grid


def padded(x: Array, fill: Any, padding: Any, dilation: Any = None) -> Array:
    gaps = [step - 1 for step in dilation or [1] * x.ndim]
    return lax.pad(x, np.array(fill, x.dtype), [(*ends, gap) for ends, gap in zip(padding, gaps, strict=True)])


def resize(eqn: JaxprEqn, x: Array) -> list[Array]:
    """The results of a call of it, or none if a factor is not whole."""
    result: Any = eqn.outvars[0].aval
    factors = [Fraction(new, old) for new, old in zip(result.shape, x.shape, strict=True)]
    if any(1 not in factor.as_integer_ratio() for factor in factors):
        return []
    for method, antialias in itertools.product(_METHODS, (True, False)):  # the equation does not say which it is
        other = functools.partial(jax.image.resize, shape=result.shape, method=method, antialias=antialias)
        if str(jax.make_jaxpr(other)(x).eqns[-1].params["jaxpr"]) == str(eqn.params["jaxpr"]):
            x = x.astype(result.dtype)
            for dim, factor in enumerate(factors):
                if factor != 1:
                    phases = _phases(method, antialias, factor, jax.dtypes.canonicalize_dtype(np.float64))
                    parts = [_stencil(x, dim, taps, factor.denominator) for taps in phases]
                    x = lax.collapse(jnp.stack(parts, dim + 1), dim, dim + 2)
            return [x]
    return []


@functools.cache
def _phases(method: str, antialias: bool, factor: Fraction, dtype: Any) -> list[dict[int, float]]:
    """For each new element that an old one becomes, the weights of the old ones, by their distance."""
    up, down = factor.as_integer_ratio()
    with jax.ensure_compile_time_eval():
        units = np.eye(2 * _REACH * down, dtype=dtype)
        matrix = np.asarray(jax.image.resize(units, (2 * _REACH * up, len(units)), method, antialias))
    return [{int(n) - _REACH * down: float(row[n]) for n in np.flatnonzero(row)} for row in matrix[_REACH * up :][:up]]


def _stencil(x: Array, dim: int, taps: dict[int, float], stride: int) -> Array:
    """At an edge, the weights that remain are scaled to add up to 1."""

    def shifted(x: Array, by: int) -> Array:
        x = padded(x, 0, [(-by, by) if n == dim else (0, 0) for n in range(x.ndim)])
        return lax.slice_in_dim(x, None, None, stride, dim)

    if len(taps) == 1:
        return shifted(x, *taps)
    ones = jnp.ones([size if n == dim else 1 for n, size in enumerate(x.shape)], x.dtype)
    total, weight = (sum(weight * shifted(each, by) for by, weight in taps.items()) for each in (x, ones))
    return jnp.divide(total, weight)
