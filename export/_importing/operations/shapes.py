"""Constants, shapes and sequences, and operations that only move elements."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pinnion.export._importing.graph import Node

from .base import Ints, Unsupported, Value, converted, dtype_of, is_known, known, library, operation

operation("Shape")(lambda x, start=0, end=None: np.array(x.shape[start:end], np.int64))
operation("Size")(lambda x: np.array(x.size, np.int64))
operation("Transpose")(lambda x, perm=None: x.transpose(perm))
operation("Concat")(lambda *values, axis: library(*values).concatenate(values, axis))
operation("Flatten")(lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))
operation("Squeeze", known="axes")(lambda x, axes=None: x.squeeze(None if axes is None else _tuple(axes)))
operation("Unsqueeze", known="axes")(lambda x, axes: library(x).expand_dims(x, _tuple(axes)))
operation("Tile", known="repeats")(lambda x, repeats: _maker(x, len(repeats)).tile(x, repeats))
operation("Trilu", known="k")(lambda x, k=0, upper=1: (jnp.triu if upper else jnp.tril)(x, _tuple(k)[0]))

operation("SequenceEmpty")(lambda dtype=1: [])
operation("SequenceConstruct")(lambda *values: list(values))
operation("SequenceLength")(lambda sequence: np.array(len(sequence), np.int64))
operation("SequenceAt", known="position")(lambda sequence, position: sequence[_tuple(position)[0]])


def _tuple(numbers: Any) -> tuple[Any, ...]:
    return tuple(np.ravel(numbers).tolist())


def _maker(value: Value, rank: int) -> Any:
    """NumPy for what may be a shape. Anything else may be as large as a grid, so the program makes it."""
    return np if is_known(value) and (rank == 0 or (rank == 1 and value.dtype.kind != "f")) else jnp


@operation("Constant")
def _constant(
    value: Any = None, value_float: Any = None, value_floats: Any = None, value_int: Any = None, value_ints: Any = None
) -> Value:
    forms = zip((value, value_float, value_floats, value_int, value_ints), (None, "f4", "f4", "i8", "i8"), strict=True)
    return next(np.asarray(given, dtype) for given, dtype in forms if given is not None)


@operation("ConstantOfShape", known="shape")
def _constant_of_shape(shape: Ints, value: Value = None) -> Value:
    return _expand(np.float32(0) if value is None else value.reshape(()), shape)


@operation("Expand", known="shape")
def _expand(x: Value, shape: Ints) -> Value:
    shape = np.broadcast_shapes(x.shape, _tuple(shape))
    return (library(x) if shape == x.shape and x.size <= 8 else _maker(x, len(shape))).broadcast_to(x, shape)


@operation("Range")
def _range(start: Value, limit: Value, delta: Value, stash_type: int = 1) -> Value:
    first, end, step = (_tuple(known(value, "length"))[0] for value in (start, limit, delta))
    if start.dtype.kind != "f":
        return np.arange(first, end, step, dtype=start.dtype)
    dtype = jax.dtypes.canonicalize_dtype(start.dtype)
    return first + step * lax.iota(dtype, max(math.ceil((end - first) / step), 0))


@operation("EyeLike")
def _eye_like(x: Value, dtype: int | None = None, k: int = 0) -> Value:
    return converted(jnp.eye(len(x), x.shape[1], k, bool), x.dtype if dtype is None else dtype_of(dtype))


@operation("Reshape", known="shape")
def _reshape(x: Value, shape: Ints, allowzero: int = 0) -> Value:
    return x.reshape([x.shape[n] if size == 0 and not allowzero else size for n, size in enumerate(shape)])


@operation("Slice", known="starts ends axes steps")
def sliced(x: Value, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Value:
    for start, end, axis, step in zip(
        starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True
    ):
        size = x.shape[axis]
        taken = range(size)[max(start, -size) : end : step]
        if is_known(x):
            x = x.take(np.array(taken, int), axis)
            continue
        first, last = sorted((taken[0], taken[-1])) if taken else (0, -1)
        x = lax.slice_in_dim(x, first, last + 1, abs(step), axis)
        x = jnp.flip(x, axis) if step < 0 else x
    return x


@operation("Split", known="split")
def _split(
    x: Value, split: Ints | None = None, *, node: Node, axis: int = 0, num_outputs: int = 0
) -> tuple[Value, ...]:
    count = len(node.outputs)
    return tuple(_pieces(x, split or [-(-x.shape[axis] // count)] * count, axis))


@operation("SplitToSequence", known="split")
def _split_to_sequence(x: Value, split: Any = None, axis: int = 0, keepdims: int = 1) -> list[Value]:
    sizes = split if isinstance(split, list) else [split or 1] * -(-x.shape[axis] // (split or 1))
    squeezes = not keepdims and split in (None, 1)  # PyTorch writes `unbind` with a split of 1
    return [piece.squeeze(axis) if squeezes else piece for piece in _pieces(x, sizes, axis)]


def _pieces(x: Value, sizes: Ints, axis: int) -> list[Value]:
    ends = np.cumsum(sizes).tolist()
    return [sliced(x, [end - size], [end], [axis]) for size, end in zip(sizes, ends, strict=True)]


@operation("SequenceInsert", known="position")
def _sequence_insert(sequence: list[Value], x: Value, position: Any = None) -> list[Value]:
    place = len(sequence) if position is None else _tuple(position)[0]
    return [*sequence[:place], x, *sequence[place:]]


@operation("ConcatFromSequence")
def _concat_from_sequence(sequence: list[Value], axis: int, new_axis: int = 0) -> Value:
    return getattr(library(*sequence), "stack" if new_axis else "concatenate")(sequence, axis)


@operation("Pad", known="pads axes")
def _pad(x: Value, pads: Ints, value: Value = None, axes: Ints | None = None, mode: str = "constant") -> Value:
    widths = np.zeros((x.ndim, 2), int)
    widths[list(axes or range(x.ndim))] = np.reshape(pads, (2, -1)).T
    if mode == "constant":
        fill = library(value).asarray(0 if value is None else value, x.dtype).reshape(())
        if is_known(x) and is_known(fill) and widths.min(initial=0) >= 0:
            return np.pad(x, widths, constant_values=fill)
        return lax.pad(x, fill, [(low, high, 0) for low, high in widths.tolist()])
    if mode not in ("edge", "reflect", "wrap"):
        raise Unsupported(f"with the mode {mode}")
    if widths.min() < 0:
        x = lax.pad(x, np.zeros((), x.dtype), [(low, high, 0) for low, high in widths.clip(max=0).tolist()])
    return jnp.pad(x, widths.clip(min=0).tolist(), mode)


@operation("DepthToSpace")
def _depth_to_space(x: Value, blocksize: int, mode: str = "DCR") -> Value:
    (n, _, height, width), b = x.shape, blocksize
    if mode == "DCR":
        x = x.reshape(n, b, b, -1, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(n, -1, b, b, height, width).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(n, -1, height * b, width * b)


@operation("SpaceToDepth")
def _space_to_depth(x: Value, blocksize: int, mode: str = "DCR") -> Value:
    (n, channels, height, width), b = x.shape, blocksize
    x = x.reshape(n, channels, height // b, b, width // b, b)
    x = x.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return x.reshape(n, -1, height // b, width // b)
