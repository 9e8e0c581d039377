"""Elementary functions with no branch, call or table, so that a compiler can vectorise the loop around them.

Each is within 3 ulp (float32 tanh: 6) and treats NaN and infinities as C does. Hosts often compile with -ffast-math, so
none depends on a rounding error that regrouping would remove: integers are read from a float's bits instead.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ._code import BITS, Expr, apply, constant, select

# tanh(x) = x P(x²) / Q(x²): a minimax fit up to 8.7, where tanh is within an ulp of 1. Its own error is 1.6e-8.
_TANH_RANGE = 8.7
_TANH_P = (1.0, 0.13403215, 0.0035219386, 2.1043757e-05, 1.3962077e-08)
_TANH_Q = (1.0, 0.46736538, 0.025977224, 0.00033287567, 8.0238925e-07)

# ln 2 in two parts; the first is short enough for its product with any exponent to be exact.
_LN2 = {"float32": (0.693359375, -2.1219444005469058e-4), "float64": (0.6931471803691238, 1.9082149292705877e-10)}


def copysign(size: Expr | float, sign: Expr) -> Expr:
    """Of a `size` that is not negative."""
    return (sign.like(size).bitcast() | (sign.bitcast() & sign.like(-0.0).bitcast())).bitcast()


def tanh(x: Expr) -> Expr:
    if x.type == "float64":
        grown, _ = _expm1_by_half(2 * _at_most(abs(x), 20))
        return copysign(grown / (grown + 1), x)
    square = (x * x).bitcast().min(x.like(_TANH_RANGE**2).bitcast()).bitcast()
    return apply("limit", x * _polynomial(square, _TANH_P) / _polynomial(square, _TANH_Q), x.like(1))


def exp(x: Expr) -> Expr:
    info = np.finfo(x.type)
    lowest, highest = (info.minexp - info.nmant - 2) * math.log(2), (info.maxexp + 1) * math.log(2)
    exponent, fraction = _split_exponential(_at_most(_at_least(x, lowest), highest))
    return _scaled(1 + fraction, exponent)


def exp2(x: Expr) -> Expr:
    info = np.finfo(x.type)
    x = _at_most(_at_least(x, info.minexp - info.nmant - 2), info.maxexp + 1)
    exponent = _nearest_integer(x)
    return _scaled(1 + _small_expm1((x - exponent.to(x.type)) * math.log(2)), exponent)


def expm1(x: Expr) -> Expr:
    half, fraction = _expm1_by_half(_at_most(_at_least(x, -50), (np.finfo(x.type).maxexp + 0.25) * math.log(2)))
    return select(abs(x) < 0.25, fraction, 2 * half)


def logistic(x: Expr) -> Expr:
    small = exp(-abs(x))
    return select(x < 0, small, 1) / (1 + small)


def log(x: Expr) -> Expr:
    return _logarithm(x, *_split_any_float(x))


def log2(x: Expr) -> Expr:
    exponent, fraction = _split_any_float(x)
    return exponent + _logarithm(x, x.like(0), fraction) * math.log2(math.e)


def log1p(x: Expr) -> Expr:
    exponent, fraction = _split_float(1 + x)
    return _logarithm(1 + x, exponent, select(exponent.eq(0), x, fraction))


def cbrt(x: Expr) -> Expr:
    size = abs(x)
    ordinary = (size > 0) & (size <= float(np.finfo(x.type).max))
    size = select(ordinary, size, 1)
    guess = apply("pow", size, x.like(1 / 3))
    return select(ordinary, copysign(guess + (size / (guess * guess) - guess) / 3, x), x)


def round_to_even(x: Expr) -> Expr:
    """Adding 2**nmant rounds to an integer. Its bits go through `min` so that the subtraction cannot cancel it."""
    big = x.like(2.0 ** np.finfo(x.type).nmant)
    rounded = (abs(x) + big).bitcast().min((2 * big).bitcast()).bitcast() - big
    return select(abs(x) < big, copysign(rounded, x), x)


def floor(x: Expr) -> Expr:
    nearest = round_to_even(x)
    return nearest - select(nearest > x, x.like(1), 0)


def round_away(x: Expr) -> Expr:
    below_half = np.nextafter(np.array(0.5, x.type), 0, dtype=x.type)
    return copysign(floor(abs(x) + float(below_half)), x)


def _at_most(x: Expr, limit: float) -> Expr:
    return select(x > limit, limit, x)


def _at_least(x: Expr, limit: float) -> Expr:
    return select(x < limit, limit, x)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = result * x + coefficient
    return result


def _power_of_two(exponent: Expr, type: str) -> Expr:
    info = np.finfo(type)
    return ((exponent + (info.maxexp - 1)).to(BITS[type]) << info.nmant).bitcast()


def _split_exponential(x: Expr) -> tuple[Expr, Expr]:
    """The integer k and the fraction f in exp(x) = 2**k (1 + f)."""
    exponent, (high, low) = _nearest_integer(x * math.log2(math.e)), _LN2[x.type]
    return exponent, _small_expm1(x - exponent.to(x.type) * high - exponent.to(x.type) * low)


def _nearest_integer(x: Expr) -> Expr:
    shifter = x.like(1.5 * 2.0 ** np.finfo(x.type).nmant)
    return ((x + shifter).bitcast() - shifter.bitcast()).to("int32")


def _small_expm1(x: Expr) -> Expr:
    """For |x| up to ln(2) / 2."""
    degree = 7 if x.type == "float32" else 13
    return x + x * x * _polynomial(x, [1 / math.factorial(n) for n in range(2, degree + 1)])


def _scaled(x: Expr, exponent: Expr) -> Expr:
    half = exponent.sar(1)  # two factors reach both the subnormals and infinity
    return x * _power_of_two(half, x.type) * _power_of_two(exponent - half, x.type)


def _expm1_by_half(x: Expr) -> tuple[Expr, Expr]:
    """expm1(x) / 2, whose parts overflow no sooner than expm1 does, and the fraction of `_split_exponential`."""
    exponent, fraction = _split_exponential(x)
    scale = _power_of_two(exponent - 1, x.type)
    return scale * fraction + _apart(scale - 0.5), fraction


def _apart(x: Expr) -> Expr:
    """A finite `x`, in a form that -ffast-math cannot regroup with its neighbours."""
    return x.bitcast().min(constant(np.inf, x.type).bitcast()).bitcast()


def _split_float(x: Expr) -> tuple[Expr, Expr]:
    """The whole number k and the fraction f in x = 2**k (1 + f), with 1 + f within a factor √2 of 1."""
    info, start = np.finfo(x.type), x.like(math.sqrt(0.5)).bitcast()
    bits = x.bitcast() + (x.like(1).bitcast() - start)
    exponent = (bits >> info.nmant).to("int32") - (info.maxexp - 1)
    return exponent.to(x.type), _apart(((bits & (2**info.nmant - 1)) + start).bitcast() - 1)


def _split_any_float(x: Expr) -> tuple[Expr, Expr]:
    """`_split_float` for an `x` that may be subnormal."""
    info = np.finfo(x.type)
    subnormal = x < float(info.tiny)
    exponent, fraction = _split_float(x * select(subnormal, x.like(2.0**info.nmant), 1))
    return select(subnormal, exponent - info.nmant, exponent), fraction


def _logarithm(x: Expr, exponent: Expr, f: Expr) -> Expr:
    """log(x) for x = 2**exponent (1 + f), by log(1 + f) = 2 atanh(s) with s = f / (2 + f)."""
    s = f / (2 + f)
    terms = 4 if x.type == "float32" else 10
    tail = s * s * _polynomial(s * s, [2 / (2 * n + 3) for n in range(terms)])
    high, low = _LN2[x.type]
    ordinary = exponent * high + (f - (s * (f - tail) - exponent * low))
    special = select(x < 0, np.nan, select(x.eq(0), -np.inf, x))
    return select((x > 0) & (x <= float(np.finfo(x.type).max)), ordinary, special)
