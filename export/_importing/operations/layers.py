"""Products, normalisations, attention and Fourier transforms."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pinnion.export._importing.graph import Node

from .base import Unsupported, Value, operation

_TRAINING = "in training mode (export the model after model.eval(), or with training=False)"

operation("MatMul")(lambda a, b: jnp.matmul(a, b))
operation("Einsum")(lambda *operands, equation: jnp.einsum(equation.replace(" ", ""), *operands))


@operation("Gemm")
def _gemm(
    a: Value, b: Value, c: Value = None, alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0
) -> Value:
    y = jnp.matmul(a.mT if transA else a, b.mT if transB else b)
    y = y if alpha == 1 else alpha * y
    return y if c is None else y + (c if beta == 1 else beta * c)


@operation("Dropout", known="ratio training_mode")
def _dropout(x: Value, ratio: Any = 0.5, training_mode: Any = False, seed: int = 0) -> tuple[Value, Value]:
    if training_mode and ratio != 0:
        raise Unsupported(_TRAINING)
    return x, jnp.ones(x.shape, bool)


def per_channel(values: Value, x: Value) -> Value:
    return values.reshape(-1, *[1] * (x.ndim - 2))


def _standardised(x: Value, axes: Any, epsilon: float, centre: bool = True) -> tuple[Value, Value, Value]:
    """With the mean, and the reciprocal of the deviation. Half precision would overflow in the squares."""
    wide = jnp.asarray(x, jnp.promote_types(x.dtype, np.float32))
    mean = wide.mean(tuple(axes), keepdims=True) if centre else 0
    centred = wide - mean if centre else wide
    scale = lax.rsqrt(jnp.square(centred).mean(tuple(axes), keepdims=True) + epsilon)
    return (centred * scale).astype(x.dtype), mean, scale


@operation("BatchNormalization")
def _batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
    *,
    node: Node,
) -> Value:
    if training_mode or len(node.outputs) > 1:
        raise Unsupported(_TRAINING)
    factor = scale * lax.rsqrt(variance + epsilon)
    return ((x - per_channel(mean, x)) * per_channel(factor, x) + per_channel(bias, x)).astype(x.dtype)


@operation("InstanceNormalization")
def _instance_norm(x: Value, scale: Value, bias: Value, epsilon: float = 1e-5) -> Value:
    return _standardised(x, range(2, x.ndim), epsilon)[0] * per_channel(scale, x) + per_channel(bias, x)


@operation("GroupNormalization")
def group_norm(
    x: Value, scale: Value, bias: Value, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    groups = x.reshape(len(x), num_groups, -1, *x.shape[2:])
    y = _standardised(groups, range(2, groups.ndim), epsilon)[0].reshape(x.shape)
    scale, bias = (jnp.repeat(v, x.shape[1] // len(v)) for v in (scale, bias))  # opset 18 has one for each group
    return y * per_channel(scale, x) + per_channel(bias, x)


@operation("LayerNormalization")
def _layer_norm(
    x: Value, scale: Value, bias: Value = None, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Value, Value, Value]:
    y, mean, reciprocal = _standardised(x, range(x.ndim)[axis:], epsilon)
    return y * scale if bias is None else y * scale + bias, mean, reciprocal


@operation("RMSNormalization")
def rms_norm(x: Value, scale: Value, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Value:
    return _standardised(x, range(x.ndim)[axis:], epsilon, centre=False)[0] * scale


@operation("LpNormalization")
def _lp_norm(x: Value, axis: int = -1, p: int = 2) -> Value:
    norm = jnp.linalg.norm(x, p, axis, keepdims=True)
    return x / jnp.where(norm == 0, 1, norm)


@operation("Attention")
def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value = None,
    *cache: Value,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    qk_matmul_output_mode: int = 0,
    softmax_precision: int = 0,
) -> Value:
    if any(value is not None for value in cache):
        raise Unsupported("with a cache of keys and values")
    if q.dtype == np.float16:  # its scores would lose too much
        q, k, v = (x.astype(np.float32) for x in (q, k, v))
        options = {"q_num_heads": q_num_heads, "kv_num_heads": kv_num_heads}
        return attention(q, k, v, mask, is_causal=is_causal, scale=scale, softcap=softcap, **options).astype(np.float16)
    if q_num_heads and q.ndim == 3:
        heads = zip((q, k, v), (q_num_heads, kv_num_heads, kv_num_heads), strict=True)
        q, k, v = (x.reshape(*x.shape[:2], count, -1).swapaxes(1, 2) for x, count in heads)
        y = attention(q, k, v, mask, is_causal=is_causal, scale=scale, softcap=softcap)
        return y.swapaxes(1, 2).reshape(len(y), y.shape[2], -1)
    if q.ndim > 2 and 1 < k.shape[-3] < q.shape[-3]:  # several heads of queries share one of keys
        k, v = (jnp.repeat(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = jnp.matmul(q, k.swapaxes(-1, -2)) * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = softcap * jnp.tanh(scores / softcap) if softcap else scores
    if mask is None and not is_causal:
        return jnp.matmul(jax.nn.softmax(scores), v)
    if mask is not None:
        if mask.shape[-1] not in (1, scores.shape[-1]):
            raise Unsupported("with a mask shorter than its keys")
        scores = jnp.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask.astype(scores.dtype)
    if is_causal:
        scores = jnp.where(jnp.tri(q.shape[-2], k.shape[-2], dtype=bool), scores, -np.inf)
    blind = (scores == -np.inf).all(-1, keepdims=True)  # a query that may see no key gives zeros
    return jnp.matmul(jnp.where(blind, 0, jax.nn.softmax(jnp.where(blind, 0, scores))), v)


@operation("DFT", known="length axis")
def _dft(x: Value, length: Any = None, axis: Any = None, inverse: int = 0, onesided: int = 0, *, node: Node) -> Value:
    """Complex numbers are pairs along the last axis."""
    axis = (1 if node.opset < 20 else -2) if axis is None else np.ravel(axis).item()
    length = None if length is None else np.ravel(length).item()
    signal = x[..., 0] if x.shape[-1] == 1 else lax.complex(x[..., 0], x[..., 1])
    transform = [[jnp.fft.fft, jnp.fft.rfft], [jnp.fft.ifft, jnp.fft.irfft]][inverse][onesided]
    y = transform(signal, length, axis % x.ndim)
    return (jnp.stack([y.real, y.imag], -1) if jnp.iscomplexobj(y) else y[..., None]).astype(x.dtype)
