"""Arithmetic, logic, activations and casts."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .base import Value, converted, dtype_of, is_known, library, operation

# ONNX's name: that of NumPy and jax.numpy
_UNARY = {
    **{
        name: name.lower()
        for name in [
            "Ceil",
            "Cos",
            "Cosh",
            "Exp",
            "Floor",
            "IsNaN",
            "Log",
            "Round",
            "Sign",
            "Sin",
            "Sinh",
            "Sqrt",
            "Tan",
            "Tanh",
        ]
    },
    **{f"A{name}": f"arc{name}" for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh")},
    **{"Neg": "negative", "Not": "logical_not", "Reciprocal": "reciprocal"},
}
_FOLDED = {
    **{"Add": "add", "Sum": "add", "Sub": "subtract", "Mul": "multiply", "Max": "maximum", "Min": "minimum"},
    **{"And": "logical_and", "Or": "logical_or", "Xor": "logical_xor", "Equal": "equal"},
    **{"Greater": "greater", "GreaterOrEqual": "greater_equal", "Less": "less", "LessOrEqual": "less_equal"},
}


def alike(*values: Value) -> list[Value]:
    """Known numbers take the type of the array beside them. TorchScript's are float64 where it knew no better."""
    like: Any = next((v.dtype for v in values if not is_known(v) and v.dtype.kind in "fc"), None)

    def matched(value: Value) -> Value:
        return np.asarray(value, np.promote_types(like, np.complex64) if value.dtype.kind == "c" else like)

    return [matched(value) if like and is_known(value) and not value.ndim else value for value in values]


def _unary(name: str) -> Callable[..., Value]:
    return lambda x: getattr(library(x), name)(x)


def _folded(name: str) -> Callable[..., Value]:
    return lambda *values: functools.reduce(getattr(library(*values), name), alike(*values))


for _kind, _name in _UNARY.items():
    operation(_kind)(_unary(_name))
for _kind, _name in _FOLDED.items():
    operation(_kind)(_folded(_name))

operation("Identity")(lambda x: x)
operation("Mean")(lambda *values: functools.reduce(jnp.add, values) / len(values))
operation("Erf")(lambda x: lax.erf(x))
operation("Erfc")(lambda x: lax.erfc(x))  # not ONNX's, but Keras writes it
operation("Relu")(lambda x: jax.nn.relu(x))
operation("Sigmoid")(lambda x: jax.nn.sigmoid(x))
operation("Softplus")(lambda x: jax.nn.softplus(x))
operation("Softsign")(lambda x: jax.nn.soft_sign(x))
operation("Mish")(lambda x: jax.nn.mish(x))
operation("HardSwish")(lambda x: jax.nn.hard_swish(x))
operation("Swish")(lambda x, alpha=1.0: x * jax.nn.sigmoid(alpha * x))
operation("Gelu")(lambda x, approximate="none": jax.nn.gelu(x, approximate == "tanh"))
operation("Elu")(lambda x, alpha=1.0: jax.nn.elu(x, alpha))
operation("Celu")(lambda x, alpha=1.0: jax.nn.celu(x, alpha))
operation("Selu")(lambda x, alpha=1.6732632423543772, gamma=1.0507009873554805: gamma * jax.nn.elu(x, alpha))
operation("LeakyRelu")(lambda x, alpha=0.01: jnp.where(x > 0, x, alpha * x))
operation("PRelu")(lambda x, slope: jnp.where(x > 0, x, slope * x))
operation("ThresholdedRelu")(lambda x, alpha=1.0: jnp.where(x > alpha, x, 0))
operation("HardSigmoid")(lambda x, alpha=0.2, beta=0.5: jnp.clip(alpha * x + beta, 0, 1))


@operation("Abs")
def magnitude(x: Value) -> Value:
    """At 0 the derivative is 0, as in PyTorch and TensorFlow."""
    return abs(x) if is_known(x) or x.dtype.kind != "f" else jnp.where(x == 0, 0, abs(x))


def level_root(x: Value) -> Value:
    """A square root with a derivative of 0 at 0, as a norm has in PyTorch."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


@operation("Where")
def _where(condition: Value, a: Value, b: Value) -> Value:
    return library(condition, a, b).where(condition, *alike(a, b))


@operation("Div")
def _divide(a: Value, b: Value) -> Value:
    xp, (a, b) = library(a, b), alike(a, b)
    if a.dtype.kind in "iu" and b.dtype.kind in "iu":  # towards zero
        return xp.floor_divide(a - xp.fmod(a, b), b)
    return xp.divide(a, b)


@operation("Mod")
def _remainder(a: Value, b: Value, fmod: int = 0) -> Value:
    return getattr(library(a, b), "fmod" if fmod else "mod")(*alike(a, b))


@operation("Pow")
def _power(x: Value, exponent: Value) -> Value:
    if is_known(exponent) and exponent.size == 1 and exponent.ndim <= x.ndim and x.dtype.kind in "fc":
        number = exponent.item()
        return x ** (int(number) if float(number).is_integer() else number)  # whole powers are products
    return library(x, exponent).power(*alike(x, exponent)).astype(x.dtype)


@operation("Clip")
def _clip(x: Value, min: Value = None, max: Value = None) -> Value:
    """At a bound the derivative is 1, as in PyTorch and TensorFlow."""
    for bound, beyond in ((min, operator.lt), (max, operator.gt)):
        if bound is not None:
            bound = library(bound).asarray(bound, x.dtype)
            x = library(x, bound).where(beyond(x, bound) | (bound != bound), bound, x)
    return x


@operation("IsInf")
def _is_infinite(x: Value, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    return ((x == -np.inf) & bool(detect_negative)) | ((x == np.inf) & bool(detect_positive))


@operation("Cast")
def _cast(x: Value, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return _in_type(x, dtype_of(to))


@operation("CastLike")
def _cast_like(x: Value, like: Value, saturate: int = 1, round_mode: str = "up") -> Value:
    return _in_type(x, like.dtype)


def _in_type(x: Value, dtype: Any) -> Value:
    if x.dtype.kind == "c" and dtype.kind == "f":  # PyTorch's exporter is told that complex arrays are real
        dtype = np.result_type(dtype, np.complex64)
    return converted(x, dtype)
