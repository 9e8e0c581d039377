"""Convolutions and pools. Channels come first, as (batch, channel, *space)."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from .base import Ints, Value, operation
from .layers import per_channel

Padding = list[tuple[int, int]]


def _geometry(kernel: Ints, strides: Ints | None, dilations: Ints | None) -> tuple[Ints, Ints, Ints]:
    """The strides, the dilations, and the span of a window."""
    ones = [1] * len(kernel)
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations or ones, strict=True)]
    return strides or ones, dilations or ones, spans


def _halved(totals: Ints, upper: bool) -> Padding:
    """With `upper`, an odd one goes at the end."""
    return [(total // 2, total - total // 2) if upper else (total - total // 2, total // 2) for total in totals]


def _pairs(pads: Ints | None, rank: int) -> Padding:
    return list(zip(pads[:rank], pads[rank:], strict=True)) if pads else [(0, 0)] * rank


def _padding(sizes: Ints, spans: Ints, strides: Ints, pads: Ints | None, auto_pad: str) -> Padding:
    if not auto_pad.startswith("SAME"):
        return _pairs(pads, len(sizes))
    totals = [max(span - 1 - (n - 1) % stride, 0) for n, span, stride in zip(sizes, spans, strides, strict=True)]
    return _halved(totals, auto_pad == "SAME_UPPER")


def _convolved(x: Value, w: Value, bias: Value, strides: Ints, padding: Padding, **options: Any) -> Value:
    y = lax.conv_general_dilated(x, w, strides, padding, **options)
    if 0 in y.shape[2:]:
        raise ValueError("the input is smaller than the kernel")
    return y if bias is None else y + per_channel(bias, y)


@operation("Conv")
def _conv(
    x: Value,
    w: Value,
    bias: Value = None,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    strides, dilations, spans = _geometry(w.shape[2:], strides, dilations)
    padding = _padding(x.shape[2:], spans, strides, pads, auto_pad)
    return _convolved(x, w, bias, strides, padding, rhs_dilation=dilations, feature_group_count=group)


@operation("ConvTranspose")
def _conv_transpose(
    x: Value,
    w: Value,
    bias: Value = None,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    sizes, rank = np.array(x.shape[2:]), x.ndim - 2
    strides, dilations, spans = _geometry(w.shape[2:], strides, dilations)
    extras, cuts = output_padding or [0] * rank, _pairs(pads, rank)
    if output_shape or auto_pad.startswith("SAME"):
        totals = (sizes - 1) * strides + extras + spans - (output_shape[-rank:] if output_shape else sizes * strides)
        halves = _halved(totals.tolist(), auto_pad == "SAME_UPPER")
        cuts = [half if total >= 0 else (0, int(total)) for half, total in zip(halves, totals, strict=True)]
    padding = [
        (span - 1 - low, span - 1 - high + extra) for span, (low, high), extra in zip(spans, cuts, extras, strict=True)
    ]
    w = w.reshape(group, -1, *w.shape[1:]).swapaxes(1, 2).reshape(-1, len(w) // group, *w.shape[2:])
    options = {"lhs_dilation": strides, "rhs_dilation": dilations, "feature_group_count": group}
    return _convolved(x, jnp.flip(w, range(2, w.ndim)), bias, [1] * rank, padding, **options)


class _Pool:
    def __init__(
        self, sizes: Ints, kernel: Ints, strides: Any, dilations: Any, pads: Any, auto_pad: str, ceil_mode: int
    ) -> None:
        self._kernel = kernel
        self._strides, self._dilations, spans = _geometry(kernel, strides, dilations)
        self.padding = _padding(sizes, spans, self._strides, pads, auto_pad)
        self.overhang = []  # of a last window that starts before the padding at the end, and ends beyond it
        for size, span, stride, (low, high) in zip(sizes, spans, self._strides, self.padding, strict=True):
            room = size + low + high - span
            over = -room % stride
            self.overhang.append(over if ceil_mode and room + over < size + low else 0)

    def __call__(self, x: Value, neutral: Any, combine: Any, padded: bool = False) -> Value:
        padding = [(0, 0)] * len(self.padding) if padded else self.padding
        padding = [(low, high + over) for (low, high), over in zip(padding, self.overhang, strict=True)]
        window, strides, dilations = ((1, 1, *each) for each in (self._kernel, self._strides, self._dilations))
        start = np.array(neutral, x.dtype)
        y = lax.reduce_window(x, start, combine, window, strides, [(0, 0), (0, 0), *padding], None, dilations)
        if 0 in y.shape[2:]:
            raise ValueError("the input is smaller than the window")
        return y


@operation("MaxPool")
def _max_pool(
    x: Value,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    storage_order: int = 0,
    strides: Ints | None = None,
) -> Value:
    pool = _Pool(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return pool(x, -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min, lax.max)


@operation("AveragePool")
def _average_pool(
    x: Value,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    pool = _Pool(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    if not ceil_mode and (count_include_pad or not (any(pads or ()) or auto_pad.startswith("SAME"))):
        return pool(x, 0, lax.add) / math.prod(kernel_shape)
    counted = [size + count_include_pad * sum(ends) for size, ends in zip(x.shape[2:], pool.padding, strict=True)]
    return pool(x, 0, lax.add) / pool(jnp.ones((1, 1, *counted), x.dtype), 0, lax.add, bool(count_include_pad))
