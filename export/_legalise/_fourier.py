"""The fast Fourier transform along one axis whose length is a power of two, as small matrix products."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.special import cosdg, sindg

from ._refusals import Refusal

_RADIX = 32


def fft(x: Array, *, fft_type: Any, fft_lengths: tuple[int, ...]) -> Array:
    if len(fft_lengths) > 1:
        raise Refusal("an FFT over several axes", "Apply jax.numpy.fft.fft along each axis in turn")
    (size,) = fft_lengths
    if size & size - 1:
        raise Refusal(f"an FFT of length {size}", "Use a power of two, or multiply by the matrix scipy.linalg.dft(n)")
    match fft_type:
        case lax.FftType.FFT:
            return _transform(x, -1)
        case lax.FftType.IFFT:
            return _transform(x, 1) / size
        case lax.FftType.RFFT:
            return _transform(lax.complex(x, jnp.zeros_like(x)), -1)[..., : size // 2 + 1]
    return _transform(jnp.concatenate([x, jnp.flip(x[..., 1:-1], -1).conj()], -1), 1).real / size


def _transform(x: Array, sign: int) -> Array:
    """Cooley and Tukey's splitting."""
    size = x.shape[-1]

    def roots(rows: int, columns: int, order: int) -> np.ndarray:
        degrees = sign * 360 / order * np.outer(range(rows), range(columns))  # exact, as radians would not be
        return (cosdg(degrees) + 1j * sindg(degrees)).astype(x.dtype)

    if size <= _RADIX:
        return x @ roots(size, size, size)
    inner = _transform(x.reshape(*x.shape[:-1], -1, _RADIX).mT, sign) * roots(_RADIX, size // _RADIX, size)
    return _transform(inner.mT, sign).mT.reshape(x.shape)
