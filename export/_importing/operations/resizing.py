"""Resampling to another size."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pinnion.export._importing.graph import Node

from .base import Ints, Unsupported, Value, operation

# Where output element `i` lies in the input, from the scale, the input's size and the output's.
_POSITIONS: dict[str, Callable[[np.ndarray, float, int, int], np.ndarray]] = {
    "half_pixel": lambda i, scale, n, m: (i + 0.5) / scale - 0.5,
    "half_pixel_symmetric": lambda i, scale, n, m: (n - m / scale) / 2 + (i + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda i, scale, n, m: (i + 0.5) / scale - 0.5 if m > 1 else 0 * i,
    "tf_half_pixel_for_nn": lambda i, scale, n, m: (i + 0.5) / scale,
    "align_corners": lambda i, scale, n, m: i * (n - 1) / max(m - 1, 1),
    "asymmetric": lambda i, scale, n, m: i / scale,
}
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda position: np.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@operation("Upsample", known="scales")
def _upsample(x: Value, scales: Sequence[float], mode: str = "nearest") -> Value:
    return resize(x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


@operation("Resize", known="roi scales sizes")
def resize(
    x: Value,
    roi: Any = None,
    scales: Sequence[float] | None = None,
    sizes: Ints | None = None,
    *,
    node: Node | None = None,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    if node and node.opset < 11:
        return _upsample(x, roi, mode)
    if (placing := coordinate_transformation_mode) not in _POSITIONS:
        raise Unsupported(f"with {placing}")
    if mode != "nearest" and x.dtype.kind != "f":
        raise Unsupported("that interpolates integers")
    axes = [axis % x.ndim for axis in axes or range(x.ndim)]
    before = [x.shape[axis] for axis in axes]
    if scales:
        sizes = [int(np.float32(scale) * np.float32(n)) for scale, n in zip(scales, before, strict=True)]
    else:
        assert sizes
        scales = [m / n for m, n in zip(sizes, before, strict=True)]
        if keep_aspect_ratio_policy != "stretch":
            scales = [(min if keep_aspect_ratio_policy == "not_larger" else max)(scales)] * len(axes)
            sizes = [int(scales[0] * n + 0.5) for n in before]

    centred = placing in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
    if mode == "nearest":
        as_jax = nearest_mode.startswith("round") if centred else nearest_mode == "floor" and placing != "align_corners"
    else:
        as_jax = mode == "linear" and centred
    if as_jax and all(float(scale).is_integer() for scale in scales):
        after = dict(zip(axes, sizes, strict=True))
        return jax.image.resize(x, [after.get(axis, n) for axis, n in enumerate(x.shape)], mode, antialias=False)

    for axis, scale, n, m in zip(axes, scales, before, sizes, strict=True):
        if scale == 1:
            continue
        positions = _POSITIONS[placing](np.arange(m), scale, n, m)
        if mode == "nearest":
            x = _taken(x, _ROUNDINGS[nearest_mode](positions.round(9)), axis)
            continue
        width = min(scale, 1) if antialias else 1
        reach = math.ceil((2 if mode == "cubic" else 1) / width)
        taps = np.floor(positions) + np.arange(1 - reach, reach + 1)[:, None]
        distances = abs(taps - positions) * width
        weights = _cubic(distances, cubic_coeff_a) if mode == "cubic" else np.maximum(1 - distances, 0)
        if exclude_outside:
            weights = weights * ((taps >= 0) & (taps < n))
        weights = (weights / weights.sum(0)).astype(x.dtype).reshape(-1, m, *[1] * (x.ndim - 1 - axis))
        x = sum(_taken(x, tap, axis) * weight for tap, weight in zip(taps, weights, strict=True))
    return x


def _taken(x: Value, places: np.ndarray, axis: int) -> Value:
    return jnp.take(x, places.clip(0, x.shape[axis] - 1).astype(np.int32), axis, mode="clip")


def _cubic(d: np.ndarray, a: float) -> np.ndarray:
    """Keys's kernel."""
    return np.select([d <= 1, d < 2], [((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)])
