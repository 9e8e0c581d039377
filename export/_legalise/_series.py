"""Constants and polynomials for the elementary functions, derived in exact arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from functools import cache

import mpmath

_BITS = 1400  # reducing the largest float64 by 2π takes about 1,250 bits of π

with mpmath.workprec(_BITS):
    PI, LN2 = (Fraction(int(mpmath.ldexp(constant, _BITS)), 1 << _BITS) for constant in (mpmath.pi, mpmath.ln2))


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
