"""Operations that only rearrange elements. Each gives the rule for an element of its result, and writes no code."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ._code import Expr, Index
from ._elementwise import convert
from ._graph import Op
from ._tensor import Position, Tensor, clamped, padded, ravel, shifted, unravel

_Rule = Callable[[Position], Expr]


def keeps_order(op: Op) -> bool:
    """Whether it only adds or drops axes of length 1."""
    if op.name not in ("reshape", "broadcast_in_dim"):
        return False
    before, after = ([size for size in value.shape if size != 1] for value in (op.operands[0], op.results[0]))
    axes = list(op.attributes.get("broadcast_dimensions", ()))
    return before == after and axes == sorted(axes)


def corner(starts: Sequence[Tensor], whole: Sequence[int], part: Sequence[int]) -> Position:
    """Where a dynamic slice begins: moved, if need be, so that it lies within the whole."""
    return tuple(clamped(s.at(()), s.dtype, w - p) for s, w, p in zip(starts, whole, part, strict=True))


def start_vector(indices: Tensor, batch: Sequence[Index], vector_axis: int, count: int) -> list[Expr]:
    """The start indices of one window of a gather or a scatter."""
    if vector_axis == len(indices.shape):
        return [indices.at(tuple(batch))]
    return [indices.at((*batch[:vector_axis], Index(k), *batch[vector_axis:])) for k in range(count)]


def _iota(op: Op) -> _Rule:
    axis, dtype = op.attributes["iota_dimension"], op.results[0].dtype
    return lambda position: convert(position[axis].expr().to("int32"), "int32", dtype)


def _broadcast_in_dim(op: Op, x: Tensor) -> _Rule:
    axes = list(zip(op.attributes["broadcast_dimensions"], x.shape, strict=True))
    return lambda position: x.at(tuple(Index() if size == 1 else position[axis] for axis, size in axes))


def _reshape(op: Op, x: Tensor) -> _Rule:
    shape = op.results[0].shape
    flat = x.flat or (lambda index: x.at(unravel(index, x.shape)))
    return lambda position: flat(ravel(position, shape))


def _transpose(op: Op, x: Tensor) -> _Rule:
    order = op.attributes["permutation"]
    return lambda position: x.at(tuple(position[order.index(axis)] for axis in range(len(order))))


def _reverse(op: Op, x: Tensor) -> _Rule:
    axes = op.attributes["dimensions"]
    return lambda position: x.at(tuple(i * -1 + (x.shape[a] - 1) if a in axes else i for a, i in enumerate(position)))


def _slice(op: Op, x: Tensor) -> _Rule:
    starts, steps = op.attributes["start_indices"], op.attributes["strides"]
    return lambda position: x.at(tuple(i * s + first for i, s, first in zip(position, steps, starts, strict=True)))


def _dynamic_slice(op: Op, x: Tensor, *starts: Tensor) -> _Rule:
    first = corner(starts, x.shape, op.results[0].shape)
    return lambda position: x.at(shifted(position, first))


def _pad(op: Op, x: Tensor, fill: Tensor) -> _Rule:
    steps = [gap + 1 for gap in op.attributes["interior_padding"]]
    return padded(x, fill.at(()), op.attributes["edge_padding_low"], steps)


def _gather(op: Op, x: Tensor, indices: Tensor) -> _Rule:
    numbers, sizes = op.attributes["dimension_numbers"], op.attributes["slice_sizes"]
    dropped = numbers.collapsed_slice_dims + numbers.operand_batching_dims
    window = [axis for axis in range(len(x.shape)) if axis not in dropped]

    def at(position: Position) -> Expr:
        batch = [index for axis, index in enumerate(position) if axis not in numbers.offset_dims]
        source = [Index()] * len(x.shape)
        starts = start_vector(indices, batch, numbers.index_vector_dim, len(numbers.start_index_map))
        for axis, start in zip(numbers.start_index_map, starts, strict=True):
            source[axis] = clamped(start, indices.dtype, x.shape[axis] - sizes[axis])
        for axis, other in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True):
            source[axis] = batch[other - (other > numbers.index_vector_dim)]
        for axis, other in zip(window, numbers.offset_dims, strict=True):
            source[axis] += position[other]
        return x.at(tuple(source))

    return at


RULES: dict[str, Callable[..., _Rule]] = {
    "iota": _iota,
    "broadcast_in_dim": _broadcast_in_dim,
    "reshape": _reshape,
    "transpose": _transpose,
    "reverse": _reverse,
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "pad": _pad,
    "gather": _gather,
}
