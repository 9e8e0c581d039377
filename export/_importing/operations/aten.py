"""PyTorch's operations that its exporter lacks, or would tie to one size, or would spell with arrays of indices.

Each is named "pinnion::" and then as in ATen, and takes ATen's arguments in order. `exporting` passes them through.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .base import Ints, Unsupported, Value, is_known, library, operation
from .elementwise import alike, level_root
from .layers import attention, group_norm, rms_norm
from .resizing import resize
from .shapes import sliced

PREFIX = "pinnion::"
LEVEL_ROOT = "level::Sqrt"
DOUBLE = 7  # TorchScript's number for float64


def _aten(*names: str, known: str = "") -> Callable[[Any], Any]:
    return operation(*(PREFIX + name for name in names), known=known)


def _transform(name: str) -> Callable[..., Value]:
    function = getattr(jnp.fft, name)
    return lambda x, sizes=None, axes=None, text=None: function(x, sizes, axes, text)


for _name in [kind + suffix for kind in ("fft", "ifft", "rfft", "irfft") for suffix in ("", "2", "n")]:
    _aten(f"fft_{_name}", known="sizes axes")(_transform(_name))
_aten("fft_fftshift", known="axes")(lambda x, axes=None: jnp.fft.fftshift(x, axes))
_aten("fft_ifftshift", known="axes")(lambda x, axes=None: jnp.fft.ifftshift(x, axes))

_aten("view_as_real")(lambda x: jnp.stack([x.real, x.imag], -1))
_aten("complex")(lambda a, b: lax.complex(*jnp.broadcast_arrays(a, b)))
_aten("polar")(lambda radius, angle: lax.complex(radius * jnp.cos(angle), radius * jnp.sin(angle)))
_aten("conj", "_conj", "conj_physical")(lambda x: jnp.conj(x))
_aten("real")(lambda x: jnp.real(x))
_aten("imag")(lambda x: jnp.imag(x))
_aten("angle")(lambda x: jnp.angle(x))
_aten("expm1")(lambda x: jnp.expm1(x))
_aten("log1p")(lambda x: jnp.log1p(x))
_aten("sinh")(lambda x: jnp.sinh(x))
_aten("cosh")(lambda x: jnp.cosh(x))
_aten("asinh")(lambda x: jnp.arcsinh(x))
_aten("acosh")(lambda x: jnp.arccosh(x))
_aten("atanh")(lambda x: jnp.arctanh(x))
_aten("erfc")(lambda x: lax.erfc(x))
_aten("sinc")(lambda x: jnp.sinc(x))
_aten("vdot")(lambda a, b: jnp.vdot(a, b))
_aten("diff", known="n axis")(lambda x, n, axis, before=None, after=None: jnp.diff(x, n, axis, before, after))
_aten("detach")(lambda x: x if is_known(x) else lax.stop_gradient(x))
operation(LEVEL_ROOT)(level_root)

# The exporter's spellings of these are wrong at some values, in the answer or in its derivative.
_aten("atan2")(lambda a, b: jnp.arctan2(*alike(a, b)))
_aten("hypot")(lambda a, b: jnp.hypot(*alike(a, b)))
_aten("logaddexp")(lambda a, b: jnp.logaddexp(*alike(a, b)))
_aten("floor_divide")(lambda a, b: library(a, b).floor_divide(*alike(a, b)))
_aten("log_sigmoid")(lambda x: jax.nn.log_sigmoid(x))
_aten("roll", known="shifts axes")(lambda x, shifts, axes=None: jnp.roll(x, shifts, axes or None))


@_aten("softplus", known="beta threshold")
def _softplus(x: Value, beta: float, threshold: float) -> Value:
    return jnp.where(beta * x > threshold, x, jax.nn.softplus(beta * x) / beta)


@_aten("hardtanh", "relu6", known="low high")
def _hardtanh(x: Value, low: float = 0, high: float = 6) -> Value:
    return jnp.where(x <= low, low, jnp.where(x >= high, high, x))


# The exporter needs a rank for these, or loses it.
_aten("transpose", known="a b")(lambda x, a, b: x.swapaxes(a, b))
_aten("permute", known="axes")(lambda x, axes: x.transpose(axes))


@_aten("view_as_complex")
def _view_as_complex(x: Value) -> Value:
    return x[..., 0] + 1j * x[..., 1] if is_known(x) else lax.complex(x[..., 0], x[..., 1])


def _frequencies(name: str) -> Callable[..., Value]:
    def run(n: int, spacing: float, code: int | None = None, *_: Any, text: str = "") -> Value:
        return getattr(np.fft, name)(n, spacing).astype(np.float64 if code == DOUBLE else np.float32)

    return run


_aten("fft_fftfreq", known="n spacing code")(_frequencies("fftfreq"))
_aten("fft_rfftfreq", known="n spacing code")(_frequencies("rfftfreq"))


@_aten("gru_cell")
def _gru_cell(x: Value, h: Value, w: Value, r: Value, outer: Value = 0, inner: Value = 0) -> Value:
    given, held = jnp.split(x @ w.T + outer, 3, -1), jnp.split(h @ r.T + inner, 3, -1)
    reset, keep = jax.nn.sigmoid(given[0] + held[0]), jax.nn.sigmoid(given[1] + held[1])
    return (1 - keep) * jnp.tanh(given[2] + reset * held[2]) + keep * h


def _rnn_cell(activation: Callable[[Value], Value]) -> Callable[..., Value]:
    return lambda x, h, w, r, outer=0, inner=0: activation(x @ w.T + outer + h @ r.T + inner)


_aten("rnn_tanh_cell")(_rnn_cell(jnp.tanh))
_aten("rnn_relu_cell")(_rnn_cell(jax.nn.relu))


@_aten("unflatten", known="axis sizes")
def _unflatten(x: Value, axis: int, sizes: Ints) -> Value:
    return x.reshape(*x.shape[: axis % x.ndim], *sizes, *x.shape[axis % x.ndim + 1 :])


@_aten("flatten", known="first last")
def _flatten(x: Value, first: int, last: int) -> Value:
    return x.reshape(*x.shape[:first], -1, *x.shape[last:][1:])


@_aten("slice_scatter", known="axis start end step")
def _slice_scatter(x: Value, values: Value, axis: int, start: int | None, end: int | None, step: int) -> Value:
    """`x[start:end:step] = values` along one axis."""
    axis, size = axis % x.ndim, x.shape[axis]
    taken = range(size)[start:end:step]
    dtype = values.dtype if values.dtype.kind == "c" else x.dtype  # complex zeros were made real for the exporter
    x, shape = jnp.asarray(x).astype(dtype), (*x.shape[:axis], len(taken), *x.shape[axis + 1 :])
    values = jnp.broadcast_to(values.reshape(values.shape[-x.ndim :]), shape).astype(dtype)
    if step != 1:
        return x.at[(*[slice(None)] * axis, slice(start, end, step))].set(values)
    after = taken.start + len(taken)
    return lax.concatenate([sliced(x, [0], [taken.start], [axis]), values, sliced(x, [after], [size], [axis])], axis)


@_aten("copy")
def _copy(x: Value, values: Value, *_: Any) -> Value:
    return _slice_scatter(x[None], values, 0, None, None, 1)[0]


@_aten("select_scatter", known="axis index")
def _select_scatter(x: Value, values: Value, axis: int, index: int) -> Value:
    index, shape = range(x.shape[axis])[index], np.delete(x.shape, axis).tolist()
    values = jnp.broadcast_to(values.reshape(values.shape[max(values.ndim - len(shape), 0) :]), shape)
    return _slice_scatter(x, jnp.expand_dims(values, axis), axis, index, index + 1, 1)


@_aten("scaled_dot_product_attention", known="dropout is_causal scale")
def _attention(
    q: Value, k: Value, v: Value, mask: Value, dropout: float, is_causal: bool, scale: Any = None, *_: Any
) -> Value:
    if dropout:
        raise Unsupported("with dropout (call model.eval() first)")
    return attention(q, k, v, mask, is_causal=is_causal, scale=scale)


@_aten("group_norm", known="groups epsilon")
def _group_norm(x: Value, groups: int, scale: Value, bias: Value, epsilon: float, *_: Any) -> Value:
    scale, bias = (np.full(1, usual, x.dtype) if v is None else v for v, usual in ((scale, 1), (bias, 0)))
    return group_norm(x, scale, bias, groups, epsilon)


@_aten("rms_norm", known="shape epsilon")
def _rms_norm(x: Value, shape: Ints, scale: Value = None, epsilon: float | None = None) -> Value:
    epsilon = float(np.finfo(x.dtype).eps) if epsilon is None else epsilon
    return rms_norm(x, 1 if scale is None else scale, -len(shape), epsilon)


@_aten("_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d", known="sizes scales")
def _nearest_exact(x: Value, sizes: Ints | None, scales: Any = None) -> Value:
    placing: Any = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"}
    return resize(x, None, scales, sizes, axes=range(2, x.ndim), **placing)


@_aten("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", known="sizes")
def _adaptive_average(x: Value, sizes: Ints) -> Value:
    for axis, m in enumerate(map(int, sizes), x.ndim - len(sizes)):
        n = x.shape[axis]
        windows = [lax.slice_in_dim(x, i * n // m, -(-(i + 1) * n // m), axis=axis) for i in range(m)]
        x = jnp.stack([window.mean(axis) for window in windows], axis)
    return x
