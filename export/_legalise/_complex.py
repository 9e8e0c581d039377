"""Complex operations in terms of real and imaginary parts.

A rule here is traced, and its trace is legalised in turn, so it may use any simpler complex operation.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from . import _fourier, _linalg

# These act on the two parts separately.
LINEAR = {
    *("add", "add_any", "sub", "neg", "cumsum", "reduce_sum", "reduce_window_sum", "select_n"),
    *("broadcast_in_dim", "concatenate", "pad", "reshape", "rev", "split", "squeeze", "stack", "tile", "transpose"),
    *("dynamic_slice", "dynamic_update_slice", "gather", "scatter", "slice", "unstack"),
    *("copy", "device_put", "name", "optimization_barrier", "sharding_constraint", "stage", "stop_gradient"),
}


def part(params: dict[str, Any], index: int) -> dict[str, Any]:
    """The parameters of a linear primitive, for the real (0) or the imaginary (1) part."""
    if (fill := params.get("fill_value")) is None:
        return params
    return {**params, "fill_value": (complex(fill).real, complex(fill).imag)[index]}


def _convert(z: Array, *, new_dtype: np.dtype[Any], **_: Any) -> Array:
    if new_dtype.kind != "c":
        return z != 0 if new_dtype.kind == "b" else z.real.astype(new_dtype)
    real = z.real.astype(np.finfo(new_dtype).dtype)
    return lax.complex(real, z.imag.astype(real.dtype) if jnp.iscomplexobj(z) else jnp.zeros_like(real))


def _product(primitive: Any, a: Array, b: Array, **params: Any) -> Array:
    """Any operation that is linear in each of two operands."""
    dtype = np.dtype(params.get("preferred_element_type") or jnp.result_type(a, b))
    if "preferred_element_type" in params:
        params["preferred_element_type"] = np.finfo(dtype).dtype
    a, b, times = a.astype(dtype), b.astype(dtype), partial(primitive.bind, **params)
    return lax.complex(times(a.real, b.real) - times(a.imag, b.imag), times(a.real, b.imag) + times(a.imag, b.real))


def _divide(a: Array, b: Array) -> Array:
    """Smith's method, in which nothing overflows before the result does."""
    wide = abs(b.real) >= abs(b.imag)
    large, small = jnp.where(wide, b.real, b.imag), jnp.where(wide, b.imag, b.real)
    first, second = jnp.where(wide, a.real, a.imag), jnp.where(wide, a.imag, a.real)
    ratio = jnp.where(small == 0, 0, small / large)
    scale, imag = large + small * ratio, second - first * ratio
    return lax.complex((first + second * ratio) / scale, jnp.where(wide, imag, -imag) / scale)


def _integer_power(z: Array, *, y: int) -> Array:
    if y < 0:
        return 1 / _integer_power(z, y=-y)
    if y < 2:
        return z if y else jnp.ones_like(z)
    even = _integer_power(z * z, y=y // 2)
    return even * z if y % 2 else even


def _power(z: Array, w: Array) -> Array:
    w = w.astype(z.dtype)
    return jnp.where(w == 0, 1, jnp.where((z == 0) & (w.real > 0), 0, jnp.exp(w * jnp.log(z))))


def _scaled(factor: Array, x: Array) -> Array:
    """factor x, which is 0 with x even when the factor has overflowed."""
    return jnp.where(x == 0, x, factor * x)


def _exp(z: Array) -> Array:
    size = jnp.exp(z.real)
    return lax.complex(size * jnp.cos(z.imag), _scaled(size, jnp.sin(z.imag)))


def _expm1(z: Array) -> Array:
    return lax.complex(jnp.expm1(z.real) * jnp.cos(z.imag) - 2 * jnp.sin(z.imag / 2) ** 2, _exp(z).imag)


def _log(z: Array) -> Array:
    large, small = jnp.maximum(abs(z.real), abs(z.imag)), jnp.minimum(abs(z.real), abs(z.imag))
    ratio = jnp.where(large == small, 1, small / large)
    return lax.complex(jnp.log(large) + jnp.log1p(ratio * ratio) / 2, jnp.arctan2(z.imag, z.real))


def _log1p(z: Array) -> Array:
    far = _log(1 + z)
    return lax.complex(jnp.where(abs(z) < 0.5, jnp.log1p(z.real * (2 + z.real) + z.imag**2) / 2, far.real), far.imag)


def _sqrt(z: Array) -> Array:
    large = jnp.sqrt(abs(z.real) / 2 + abs(z) / 2)
    small = jnp.where(large == 0, 0, abs(z.imag) / (2 * large))
    real, imag = jnp.where(z.real < 0, small, large), jnp.where(z.real < 0, large, small)
    return lax.complex(real, jnp.where(z.imag < 0, -imag, imag))


def _tanh(z: Array) -> Array:
    """Kahan's form, which is accurate near the poles. Beyond the clip, the result is ±1 to the last digit."""
    tan, sinh = jnp.tan(z.imag), jnp.sinh(jnp.clip(z.real, -22, 22))
    secant = 1 + tan * tan
    below = 1 + secant * sinh * sinh
    return lax.complex(secant * jnp.sqrt(1 + sinh * sinh) * sinh / below, tan / below)


def _sinh(z: Array) -> Array:
    return lax.complex(jnp.sinh(z.real) * jnp.cos(z.imag), _scaled(jnp.cosh(z.real), jnp.sin(z.imag)))


def _cosh(z: Array) -> Array:
    return lax.complex(jnp.cosh(z.real) * jnp.cos(z.imag), _scaled(jnp.sinh(z.real), jnp.sin(z.imag)))


def _turned(z: Array, sign: int) -> Array:
    """±i z"""
    return lax.complex(-sign * z.imag, sign * z.real)


def _is_less(a: Array, b: Array) -> Array:
    return (a.real < b.real) | (a.real == b.real) & (a.imag < b.imag)


def _scatter(method: Any, z: Array, indices: Array, w: Array, *, dimension_numbers: Any, mode: Any, **_: Any) -> Array:
    return lax.complex(*(method(get(z), indices, get(w), dimension_numbers, mode=mode) for get in (lax.real, lax.imag)))


def _cumprod(z: Array, *, axis: int, reverse: bool) -> Array:
    return lax.associative_scan(lax.mul, z, reverse, axis)


def _prod(z: Array, *, axes: tuple[int, ...], **_: Any) -> Array:
    z = jnp.moveaxis(z, axes, range(len(axes)))
    z = z.reshape(math.prod(z.shape[: len(axes)]), *z.shape[len(axes) :])
    return lax.scan(lambda total, factor: (total * factor, None), jnp.ones(z.shape[1:], z.dtype), z)[0]


def _unary(function: Callable[[Array], Array]) -> Callable[..., Array]:
    return lambda z, **_: function(z)  # the only parameter is a request for accuracy


RULES: dict[str, Callable[..., Any]] = {
    "abs": lambda z: jnp.hypot(z.real, z.imag),
    "cholesky": _linalg.RULES["cholesky"],
    "conj": lambda z, **_: lax.complex(z.real, -z.imag),
    "conv_general_dilated": partial(_product, lax.conv_general_dilated_p),
    "convert_element_type": _convert,
    "cos": _unary(lambda z: _cosh(_turned(z, 1))),
    "cosh": _cosh,
    "cumprod": _cumprod,
    "div": _divide,
    "dot_general": partial(_product, lax.dot_general_p),
    "empty": lambda *, shape, dtype, **_: jnp.zeros(shape, dtype),
    "empty2": lambda *, dtype, **_: jnp.zeros((), dtype),
    "eq": lambda a, b: (a.real == b.real) & (a.imag == b.imag),
    "exp": _unary(_exp),
    "exp2": _unary(lambda z: _exp(math.log(2) * z)),
    "expm1": _unary(_expm1),
    "fft": _fourier.fft,
    "integer_pow": _integer_power,
    "iota": lambda *, dtype, shape, dimension, **_: lax.broadcasted_iota(np.int32, shape, dimension).astype(dtype),
    "log": _unary(_log),
    "log1p": _unary(_log1p),
    "logistic": _unary(lambda z: 1 / (1 + _exp(-z))),
    "lu": _linalg.RULES["lu"],
    "max": lambda a, b: jnp.where(_is_less(b, a), a, b),
    "min": lambda a, b: jnp.where(_is_less(a, b), a, b),
    "mul": partial(_product, lax.mul_p),
    "ne": lambda a, b: (a.real != b.real) | (a.imag != b.imag),
    "pow": _power,
    "reduce_prod": _prod,
    "rsqrt": _unary(lambda z: 1 / _sqrt(z)),
    "scatter-add": partial(_scatter, lax.scatter_add),
    "scatter-sub": partial(_scatter, lax.scatter_sub),
    "sign": lambda z: jnp.where(z == 0, 0, lax.complex(z.real / abs(z), z.imag / abs(z))),
    "sin": _unary(lambda z: _turned(_sinh(_turned(z, 1)), -1)),
    "sinh": _sinh,
    "sqrt": _unary(_sqrt),
    "square": lambda z: z * z,
    "tan": _unary(lambda z: _turned(_tanh(_turned(z, 1)), -1)),
    "tanh": _unary(_tanh),
    "triangular_solve": _linalg.RULES["triangular_solve"],
}
