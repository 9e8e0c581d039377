"""Constants and polynomials for the elementary functions, derived in exact arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from functools import cache

_BITS = 1400  # reducing the largest float64 by 2π takes about 1,250 bits of π


def _inverse_tangent(n: int, sign: int) -> Fraction:
    """atan(1/n) for `sign` -1, atanh(1/n) for +1."""
    total, power, k = 0, (1 << _BITS) // n, 0
    while power:
        total += sign**k * (power // (2 * k + 1))
        power, k = power // (n * n), k + 1
    return Fraction(total, 1 << _BITS)


PI = 16 * _inverse_tangent(5, -1) - 4 * _inverse_tangent(239, -1)
LN2 = 2 * _inverse_tangent(3, 1)


def economised(term: Callable[[int], Fraction], low: float, high: float, degree: int) -> list[float]:
    """Nearly the best polynomial on [low, high] for the power series with coefficients `term`, lowest power first.

    This is Lanczos's economisation: each excess power is cancelled with the interval's Chebyshev polynomial.
    """
    series = [term(n) for n in range(2 * degree + 6)]
    chebyshev = _chebyshev(Fraction(str(low)), Fraction(str(high)), len(series))
    while len(series) > degree + 1:
        cancel = chebyshev[len(series) - 1]
        scale = series[-1] / cancel[-1]
        series = [a - scale * b for a, b in zip(series[:-1], cancel, strict=False)]
    return [float(a) for a in series]


@cache
def _chebyshev(low: Fraction, high: Fraction, count: int) -> list[list[Fraction]]:
    zero, offset, slope = Fraction(0), (low + high) / (low - high), 2 / (high - low)
    found = [[Fraction(1)], [offset, slope]]
    while len(found) < count:
        terms = zip([*found[-1], zero], [zero, *found[-1]], [*found[-2], zero, zero], strict=True)
        found.append([2 * (offset * same + slope * lower) - older for same, lower, older in terms])
    return found
