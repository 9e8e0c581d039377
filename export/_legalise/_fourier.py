"""Fast Fourier transforms of any length, as small products of real matrices.

An array here has the axes (part, before, position, after). Its parts are the real and the imaginary, or the real alone,
and the transform runs along the positions. A transform may be given fewer positions than its length, the rest being
zero, and be asked for only its first results or for their real part. It leaves out the work for what is missing, so a
real transform costs less than a complex one.
"""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.fft
from jax import Array, lax
from scipy.special import cosdg, sindg

_RADIX = 24  # the order of a matrix, at most, where the length's factors allow
_LARGEST_MATRIX = 128  # for a prime beyond this, Bluestein's two transforms are less work


def fft(x: Array, *, fft_type: Any, fft_lengths: tuple[int, ...]) -> Array:
    sign = -1 if fft_type in (lax.FftType.FFT, lax.FftType.RFFT) else 1
    from_real, to_real = fft_type == lax.FftType.RFFT, fft_type == lax.FftType.IRFFT
    x = x[None] if from_real else jnp.stack([x.real, x.imag])
    axes = list(enumerate(fft_lengths, x.ndim - len(fft_lengths)))
    for axis, size in axes if to_real else reversed(axes):
        before, after = x.shape[1:axis], x.shape[axis + 1 :]
        x = x.reshape(len(x), math.prod(before), x.shape[axis], math.prod(after))
        if to_real and not after:
            x = _transform(_doubled(x, size), size, sign, size, parts=1)
        else:
            x = _transform(x, size, sign, size // 2 + 1 if from_real and not after else size)
        x = x.reshape(len(x), *before, x.shape[2], *after)
    x = x * (1 / math.prod(fft_lengths)) if sign > 0 else x
    return x[0] if to_real else lax.complex(*x)


def _doubled(x: Array, size: int) -> Array:
    """Half a spectrum, each term also standing for its mirror image. One that is its own has no imaginary part."""
    mirrored = 2 * np.arange(x.shape[2]) % size != 0
    weights = np.array([1 + mirrored, 2 * mirrored], x.dtype)[:, None, :, None]
    return jnp.where(weights == 0, 0, x * weights)


def _transform(x: Array, size: int, sign: int, wanted: int, parts: int = 2) -> Array:
    """The first `wanted` sums of x[j] exp(sign 2πi jk / size), by Cooley and Tukey's splitting."""
    radix, (_, before, given, after) = _radix(size), x.shape
    if radix is None:
        return _bluestein(x, size, sign, wanted)[:parts]
    if radix == size:
        return _product(_roots(sign * np.outer(range(given), range(wanted)), size), x[:, :, :, None], parts)[:, :, 0]
    rest = size // radix
    blocks = -(-given // rest)
    x = jnp.pad(x, [(0, 0), (0, 0), (0, blocks * rest - given), (0, 0)]).reshape(len(x), before, blocks, rest, after)
    x = _product(_roots(sign * np.outer(range(blocks), range(radix)), radix), x)
    x = _times(_roots(sign * np.outer(np.arange(rest), range(radix)), size).ravel(), x.reshape(2, before, size, after))
    x = _transform(x.reshape(2, before, rest, radix * after), rest, sign, -(-wanted // radix), parts)
    return x.reshape(parts, before, x.shape[2] * radix, after)[:, :, :wanted]


def _radix(size: int) -> int | None:
    """The factor to split off, such that all come out about equal. None if its prime factors are all large."""
    ideal = math.log(size) / max(1, math.ceil(math.log(size, _RADIX)))
    factors = [factor for factor in range(min(size, 2), _LARGEST_MATRIX + 1) if size % factor == 0]
    return min(factors, key=lambda factor: abs(math.log(factor) - ideal), default=None)


def _bluestein(x: Array, size: int, sign: int, wanted: int) -> Array:
    """The transform as a convolution of a length that splits well, since 2jk = j² + k² - (k - j)²."""
    given = x.shape[2]
    length, lags = scipy.fft.next_fast_len(given + wanted - 1), np.arange(1 - given, wanted)
    chirp = _roots(sign * np.arange(size, dtype=np.int64) ** 2, 2 * size)
    kernel = np.zeros(length, complex)
    kernel[lags] = chirp[abs(lags)].conj() / length
    spectrum = _transform(_times(chirp[:given], x), length, -1, length)
    return _times(chirp[:wanted], _transform(_times(scipy.fft.fft(kernel), spectrum), length, 1, wanted))


def _roots(powers: np.ndarray, order: int) -> np.ndarray:
    """exp(2πi powers / order). Whole turns are taken off in integers, and in degrees a quarter turn is exact."""
    degrees = 360 * ((powers + order // 2) % order - order // 2) / order
    return cosdg(degrees) + 1j * sindg(degrees)


def _product(matrix: np.ndarray, x: Array, parts: int = 2) -> Array:
    """The sums over j of matrix[j, k] x[:, b, j, i, a], as [:, b, i, k, a].

    IREE fuses a product and its sum into one loop nest with any strides, where for `dot_general` it would copy `x` and
    the result. Without the barrier, it may join the broadcast of `x` to a transposition before it, and store it whole.
    """
    x = lax.optimization_barrier(x)
    return (_as_real(matrix, x)[:parts, :, None, :, None, :, None] * x[..., None, :]).sum((1, 3))


def _times(factors: np.ndarray, x: Array) -> Array:
    """`x` times a complex constant for each position."""
    real = _as_real(factors, x)[:, :, None, :, None]
    return x[0] * real[:, 0] + x[1] * real[:, 1] if len(x) == 2 else x[0] * real[:, 0]


def _as_real(factors: np.ndarray, x: Array) -> np.ndarray:
    """What each part of `x` (the second axis) gives to each part of a product (the first)."""
    return np.array([[factors.real, -factors.imag], [factors.imag, factors.real]], x.dtype)[:, : len(x)]
