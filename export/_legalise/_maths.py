"""Elementary functions of one number, from arithmetic and bit operations alone.

IREE's own do not link in float64 on the CPU, lose digits in float32, and differ from target to target. These have no
branch and no table, so they vectorise. They hold whether or not a target fuses a multiply with an add: wherever a
product must be exact, its factors are short enough to make it so.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from jax import Array, lax

from ._series import LN2, PI, economised

_Pair = tuple[Array, Array]  # a head with half a mantissa of bits, and a tail: their sum has extra precision


class Maths:
    """The functions for one of float32 and float64. Each public method is named after its StableHLO operation."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        info = np.finfo(dtype)
        self._real, self._integer = dtype.type, np.dtype(f"int{info.bits}").type
        self._width, self._digits, self._bias = int(info.bits), int(info.nmant), int(info.maxexp) - 1
        self._double = info.bits == 64
        self._rounder = 1.5 * 2.0**self._digits  # adding this rounds to an integer, which is then in the lowest bits

    def tanh(self, x: Array) -> Array:
        # With |x| = h + k ln(2)/2 and tanh(h) = odd/even (from Lambert's continued fraction), the addition formula
        # needs only one division.
        size = lax.min(lax.abs(x), self._real(20))
        shifted = size * float(2 / LN2) + (self._rounder + self._bias - 1)
        h = size - self._unshifted(shifted, self._bias - 1) * float(LN2 / 2)
        top, bottom = (
            ([1, 4 / 33, 1 / 495], [1, 5 / 11, 2 / 99, 1 / 10395]) if self._double else ([1, 1 / 15], [1, 0.4])
        )
        z = h * h
        odd, even = h * _horner(z, top), _horner(z, bottom)
        shared = (self._float(self._bits(shifted) << self._digits) - 0.5) * (even + odd)
        return self._flipped((shared + odd) / (shared + even), self._bits(x))

    def exponential(self, x: Array) -> Array:
        shifted, rest = self._reduced(self._clamped(x, -(self._bias + self._digits + 3) * math.log(2)))
        return self._scaled(1 + self._small_expm1(rest), shifted)

    def exponential_minus_one(self, x: Array) -> Array:
        shifted, rest = self._reduced(self._clamped(x, -40))
        half = self._float((self._bits(shifted) - (self._bias + 1)) << self._digits)  # 2^k itself may overflow
        return self._where(lax.abs(x) < 2.0**-60, x, 2 * (half * self._small_expm1(rest) + (half - 0.5)))

    def exp2(self, x: Array) -> Array:
        x = lax.clamp(self._real(-self._bias - self._digits - 3), x, self._real(self._bias + 2))
        shifted = x + (self._rounder + 2 * self._bias)
        rest = self._kept(x - self._unshifted(shifted, 2 * self._bias))
        return self._scaled(1 + self._small_expm1(rest * float(LN2)), shifted)

    def log2(self, x: Array) -> Array:
        head, tail = self._long_log2(x)
        return self._logarithm_of(x, head + tail)

    def logistic(self, x: Array) -> Array:
        return 1 / (1 + self.exponential(-x))

    def log(self, x: Array) -> Array:
        return self._log(x, None)

    def log_plus_one(self, x: Array) -> Array:
        rounded = self._kept(1 + x)
        return self._where(rounded == 1, x, self._log(rounded, (x - self._kept(rounded - 1)) / rounded))

    def sine(self, x: Array) -> Array:
        quadrant, sin, cos = self._circular(x)
        return self._flipped(lax.select(quadrant & 1 == 0, sin, cos), (quadrant << self._width - 2) ^ self._bits(x))

    def cosine(self, x: Array) -> Array:
        quadrant, sin, cos = self._circular(x)
        return self._flipped(lax.select(quadrant & 1 == 0, cos, sin), (quadrant + 1) << self._width - 2)

    def tan(self, x: Array) -> Array:
        quadrant, sin, cos = self._circular(x)
        even = quadrant & 1 == 0
        return self._flipped(lax.select(even, sin, -cos) / lax.select(even, cos, sin), self._bits(x))

    def atan2(self, y: Array, x: Array) -> Array:
        steep = lax.abs(y) > lax.abs(x)
        small, large = lax.select(steep, lax.abs(x), lax.abs(y)), lax.select(steep, lax.abs(y), lax.abs(x))
        ratio = self._where(small == large, self._where(large == 0, 0, 1), small / large)
        far = ratio > 0.5
        t = lax.select(far, (ratio - 1) / (ratio + 1), ratio)
        z = t * t
        series = economised(lambda n: Fraction((-1) ** (n + 1), 2 * n + 3), 0, 0.25, 11 if self._double else 4)
        angle = t + t * z * _horner(z, series)
        angle = lax.select(far, angle + math.pi / 4, angle)
        angle = lax.select(steep, math.pi / 2 - angle, angle)
        return self._flipped(lax.select(self._bits(x) < 0, math.pi - angle, angle), self._bits(y))

    def cbrt(self, x: Array) -> Array:
        guess = self.exponential(self.log(lax.abs(x)) / 3)
        root = guess - (guess - lax.abs(x) / (guess * guess)) / 3
        return self._where((x == 0) | (lax.abs(x) == math.inf), x, self._flipped(root, self._bits(x)))

    def power(self, x: Array, y: Array) -> Array:
        size = lax.abs(x)
        log_head, log_tail = self._long_log2(size)
        y_head, y_tail = self._split(y)
        head, tail = y_head * log_head, y_tail * log_head + y * log_tail
        shifted = head + tail + (self._rounder + 2 * self._bias)
        rest = (head - self._unshifted(shifted, 2 * self._bias) + tail) * float(LN2)
        result = self._scaled(1 + self._small_expm1(rest), shifted)

        rough = y * self._where(size == 0, -math.inf, self._where(size < math.inf, log_head, size))
        result = self._where(rough > self._bias + 2, math.inf, result)
        result = self._where(rough < -(self._bias + self._digits + 3), 0, result)
        result = self._where((size == 1) & (y == y), 1, self._where(size == size, result, size))
        whole = self.floor(y) == y
        odd = whole & (self.floor(y * 0.5) != y * 0.5)
        result = lax.select(odd, self._flipped(result, self._bits(x)), result)
        result = self._where((x < 0) & (x > -math.inf) & ~whole, math.nan, result)
        return self._where((x == 1) | (y == 0), 1, result)

    def fma(self, a: Array, b: Array, c: Array) -> Array:
        # Newer JAX asks for this to find a product's rounding error.
        (a_head, a_tail), (b_head, b_tail) = self._split(a), self._split(b)
        result = self._kept(self._kept(a_head * b_head + c) + (a_head * b_tail + a_tail * b_head)) + a_tail * b_tail
        return lax.select(lax.abs(result) < math.inf, result, a * b + c)

    # The baseline x86-64 has no instruction for rounding, and no CPU has one for the remainder.

    def round_nearest_even(self, x: Array) -> Array:
        size, whole = lax.abs(x), 2.0**self._digits
        return self._flipped(lax.select(size < whole, self._kept(size + whole) - whole, size), self._bits(x))

    def round_nearest_afz(self, x: Array) -> Array:
        below = self.floor(lax.abs(x))
        return self._flipped(lax.select(lax.abs(x) - below >= 0.5, below + 1, below), self._bits(x))

    def floor(self, x: Array) -> Array:
        nearest = self.round_nearest_even(x)
        return lax.select(nearest > x, nearest - 1, nearest)

    def ceil(self, x: Array) -> Array:
        return -self.floor(-x)

    def remainder(self, x: Array, y: Array) -> Array:
        # Exactly, as (x's mantissa times 2 to the difference of the exponents) modulo y's mantissa.
        (top, high), (modulus, low) = self._integers(x), self._integers(y)
        modulus, gap = lax.max(modulus, self._integer(1)), lax.max(high - low, self._integer(0))

        def product(a: Array, b: Array) -> Array:
            """Congruent to a b, and small: the quotient is only rough, but the wrapping arithmetic is exact."""
            quotient = a.astype(self._real) * b.astype(self._real) / modulus.astype(self._real)
            return a * b - quotient.astype(self._integer) * modulus

        squarings = 6 if self._double else 4
        power = lax.rem(self._integer(1) << (gap >> squarings), modulus)
        for bit in reversed(range(squarings)):
            power = lax.rem(product(power, power) << (gap >> bit & 1), modulus)
        rest = lax.rem(product(lax.rem(top, modulus), power), modulus)
        rest = lax.select(rest < 0, rest + modulus, rest).astype(self._real)
        result = self._flipped(rest * 2.0**-self._digits * self._float(low << self._digits), self._bits(x))
        defined = (lax.abs(x) < math.inf) & (lax.abs(y) > 0)
        return self._where(defined, lax.select(lax.abs(x) < lax.abs(y), x, result), math.nan)

    def _integers(self, x: Array) -> tuple[Array, Array]:
        """The mantissa and the biased exponent of |x|."""
        bits = self._bits(lax.abs(x))
        exponent = lax.max(self._right(bits, self._digits), self._integer(1))
        return bits - (exponent - 1 << self._digits), exponent

    def _clamped(self, x: Array, low: float) -> Array:
        return lax.min(lax.max(x, self._real(low)), self._real((self._bias + 1.25) * math.log(2)))

    def _reduced(self, x: Array) -> tuple[Array, Array]:
        """x as k ln(2) + rest. The lowest bits of the first result hold k plus twice the exponent's bias."""
        shifted = x * float(1 / LN2) + (self._rounder + 2 * self._bias)
        k = self._unshifted(shifted, 2 * self._bias)
        head, tail = self._constant(LN2)
        return shifted, self._kept(x - k * head) - k * tail

    def _small_expm1(self, x: Array) -> Array:
        series = economised(lambda n: Fraction(1, math.factorial(n + 2)), -0.35, 0.35, 10 if self._double else 5)
        z = x * x
        return x + z * (_horner(z, series[::2]) + x * _horner(z, series[1::2]))

    def _scaled(self, x: Array, shifted: Array) -> Array:
        """x 2^k for a k from `_reduced`, in two steps so that it overflows and underflows only when the result does."""
        both = self._bits(shifted)
        first = self._right(both, 1)
        return x * self._float(first << self._digits) * self._float((both - first) << self._digits)

    def _decomposed(self, x: Array) -> tuple[Array, Array]:
        """k and f such that x = 2^k (1 + f), with 1 + f between √½ and √2."""
        subnormal = x < 2.0 ** (1 - self._bias)
        root = int(self._real(math.sqrt(0.5)).view(self._integer))
        bits = self._bits(lax.select(subnormal, x * 2.0**self._digits, x)) + ((self._bias << self._digits) - root)
        k = self._counted(self._right(bits, self._digits), 0) - self._bias - self._where(subnormal, self._digits, 0)
        return k, self._kept(self._float((bits & (1 << self._digits) - 1) + root) - 1)

    def _log(self, x: Array, correction: Array | None) -> Array:
        k, f = self._decomposed(x)
        s = f / (2 + f)  # log(1 + f) = 2 atanh(s)
        z = s * s
        series = economised(lambda n: Fraction(2, 2 * n + 3), 0, 0.0295, 6 if self._double else 2)
        head, tail = self._constant(LN2)
        small = k * tail if correction is None else k * tail + correction
        return self._logarithm_of(x, k * head + (f - (s * (f - z * _horner(z, series)) - small)))

    def _logarithm_of(self, x: Array, result: Array) -> Array:
        """`result`, unless x is no positive number."""
        return self._where(x > 0, self._where(x < math.inf, result, x), self._where(x == 0, -math.inf, math.nan))

    def _long_log2(self, x: Array) -> _Pair:
        k, f = self._decomposed(x)
        s = f / (2 + f)
        s_head, below = self._split(s)[0], self._split(2 + f)[0]
        s_tail = (self._kept(f - s_head * below) - s_head * (f - self._kept(below - 2))) / (2 + f)
        z = s * s
        series = economised(lambda n: Fraction(3, 2 * n + 5), 0, 0.0295, 7 if self._double else 2)
        square, rest = s_head * s_head, s_tail * (s + s_head) + z * z * _horner(z, series)
        factor = self._split(3 + square + rest)[0]  # 3 atanh(s) / s
        head, tail = self._times((s_head, s_tail), (factor, rest - self._kept(self._kept(factor - 3) - square)))
        head, tail = self._times((head, tail), self._constant(2 / (3 * LN2)))
        total = self._split(k + head + tail)[0]
        return total, tail - self._kept(self._kept(total - k) - head)

    def _circular(self, x: Array) -> tuple[Array, Array, Array]:
        """The quadrant of |x|, and the sine and cosine of what is left."""
        size = lax.abs(x)
        quadrant, rest = self._quarter_turns(self._bits(size))
        r = lax.select(size < 1, size, rest * (math.pi / 2) + self._where(size < math.inf, 0, math.nan))
        z = r * r
        degree = 6 if self._double else 3
        sin = economised(lambda n: Fraction((-1) ** (n + 1), math.factorial(2 * n + 3)), 0, 1, degree)
        cos = economised(lambda n: Fraction((-1) ** n, math.factorial(2 * n + 4)), 0, 1, degree - 1)
        quadrant = lax.select(size < 1, self._integer(0), quadrant)
        return quadrant, r + r * z * _horner(z, sin), 1 + z * (z * _horner(z, cos) - 0.5)

    def _quarter_turns(self, bits: Array) -> tuple[Array, Array]:
        """x / (π/2) as an integer modulo 4 and a rest in [-½, ½], for the bits of any x ≥ 1 (Payne and Hanek's way).

        The mantissa, an integer, is multiplied by the only three words of 1/2π that matter at x's exponent.
        """
        width, digits, half = self._width, self._digits, self._width // 2
        exponent = self._right(bits, digits) - self._bias
        starts = (self._bias + 1) // width
        table = [int(2 ** (width * (n + 1) - digits) / (2 * PI)) % 2**width for n in range(starts + 3)]
        words: list[Any] = [self._integer(word - (word >> width - 1 << width)) for word in table]
        while starts := starts // 2:  # a barrel shifter in place of a look-up
            skip = exponent & starts * width != 0
            words = [lax.select(skip, words[n + starts], words[n]) for n in range(starts + 3)]
        shift = exponent & width - 1
        first, second, third = (
            words[n] << shift | lax.shift_right_logical(self._right(words[n + 1], 1), shift ^ width - 1)
            for n in range(3)
        )

        mantissa, mask = bits & (1 << digits) - 1 | 1 << digits, (1 << half) - 1
        upper, lower = self._right(mantissa, half), mantissa & mask
        a, b, c, d = self._right(second, half), second & mask, self._right(third, half), third & mask
        by_a, by_b = lower * a, lower * b
        last = (by_b & mask) + upper * c + self._right(lower * c, half) + self._right(upper * d, half)
        middle = (by_a & mask) + upper * b + self._right(by_b, half) + self._right(last, half)
        high = mantissa * first + upper * a + self._right(by_a, half) + self._right(middle, half) + (1 << width - 3)
        low = middle << half | last & mask

        spare, whole = width - 2 - digits, (1 << digits) - 1
        left = width - digits + spare
        rest = self._kept(self._counted(self._right(high, spare) & whole, -digits) - 0.5)
        rest += self._counted(high << digits - spare & whole | self._right(low, left), -2 * digits)
        return self._right(high, width - 2), rest + self._counted(low & (1 << left) - 1, 2 - 2 * width)

    def _split(self, x: Array) -> _Pair:
        head = self._float(self._bits(x) & -(1 << (self._digits + 2) // 2))
        return head, x - head

    def _constant(self, value: Fraction) -> tuple[Any, Any]:
        """`_split` for a number between ½ and 1."""
        unit = 2 ** ((self._digits + 1) // 2)
        head = Fraction(int(value * unit), unit)
        return float(head), float(value - head)

    def _times(self, a: _Pair, b: _Pair) -> _Pair:
        exact, rest = a[0] * b[0], a[0] * b[1] + a[1] * (b[0] + b[1])
        head = self._split(exact + rest)[0]
        return head, rest - self._kept(head - exact)

    def _unshifted(self, shifted: Array, offset: int) -> Array:
        """The integer k, from k + `_rounder` + offset."""
        if self._double:
            return shifted - (self._rounder + offset)
        return (self._bits(shifted) - self._real(self._rounder + offset).view(self._integer)).astype(self._real)

    def _kept(self, x: Array) -> Array:
        """x, rounded here. Vulkan's drivers, which get only float32, regroup sums as if they were exact."""
        return x if self._double else self._flipped(lax.abs(x), self._bits(x))

    def _counted(self, count: Array, exponent: int) -> Array:
        """count 2^exponent, for a count that fits a mantissa. AVX2 cannot convert a vector of 64-bit integers."""
        if not self._double:
            return count.astype(self._real) * 2.0**exponent
        return self._float(count | self._bias + self._digits + exponent << self._digits) - 2.0 ** (
            self._digits + exponent
        )

    def _flipped(self, x: Array, bits: Array) -> Array:
        """-x where the highest of `bits` is set."""
        return self._float(self._bits(x) ^ bits & -(1 << self._width - 1))

    def _where(self, condition: Array, *choices: Array | float) -> Array:
        return lax.select(condition, *(c if isinstance(c, Array) else self._real(c) for c in choices))

    def _right(self, bits: Array, count: int) -> Array:
        return lax.shift_right_logical(bits, self._integer(count))

    def _bits(self, x: Array) -> Array:
        return lax.bitcast_convert_type(x, self._integer)

    def _float(self, bits: Array) -> Array:
        return lax.bitcast_convert_type(bits, self._real)


FUNCTIONS: dict[str, Callable[..., Array]] = {name: fn for name, fn in vars(Maths).items() if name[0] != "_"}


def _horner(x: Array, coefficients: Sequence[float]) -> Array:
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        total = total * x + coefficient
    return total
