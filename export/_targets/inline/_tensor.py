"""Tensors as rules for one element, so that a chain of operations needs no array between its links."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ._code import Array, Expr, Index, Writer, constant, nodes, scalar_type, select
from ._elementwise import convert, wrap

Position = tuple[Index, ...]


class Tensor:
    """`at(position)` is the expression for an element. `flat(index)`, if there is one, takes a row-major index."""

    def __init__(
        self,
        shape: Sequence[int],
        dtype: str,
        at: Callable[[Position], Expr],
        flat: Callable[[Index], Expr] | None = None,
    ) -> None:
        self.shape, self.dtype, self.at, self.flat = tuple(shape), dtype, functools.cache(at), flat

    @staticmethod
    def scalar(value: Expr, dtype: str) -> Tensor:
        return Tensor((), dtype, lambda _: value)


class Stored(Tensor):
    """A tensor that lies in an array, in row-major order from `offset`, perhaps as another dtype."""

    def __init__(self, shape: Sequence[int], dtype: str, array: Array, offset: int = 0) -> None:
        def flat(index: Index) -> Expr:
            return convert(wrap(array[index + offset], array.dtype), array.dtype, dtype)

        super().__init__(shape, dtype, lambda position: flat(ravel(position, shape)), flat)
        self.array = array

    @staticmethod
    def new(shape: Sequence[int], dtype: str) -> Stored:
        return Stored(shape, dtype, Array(_storage(dtype), math.prod(shape)))

    def place(self, position: Position) -> Expr:
        return self.array[ravel(position, self.shape)]


def _storage(dtype: str) -> str:
    """Booleans take 32 bits, to vectorise with the floats that they choose between."""
    return "int32" if dtype == "bool" else scalar_type(dtype)


def literal(values: np.ndarray) -> Tensor:
    dtype = values.dtype.name
    if not values.size or not any(values.strides):
        value = constant(values.flat[0] if values.size else 0, scalar_type(dtype))
        return Tensor(values.shape, dtype, lambda _: value, lambda _: value)
    return Stored(
        values.shape, dtype, Array(_storage(dtype), values.size, values=values.ravel().astype(_storage(dtype)))
    )


def write(writer: Writer, targets: Sequence[Stored], position: Position, values: Sequence[Expr]) -> None:
    """Set one element of each target, all at once."""
    places = [target.place(position) for target in targets]
    signed = [target.array.dtype.removeprefix("u") for target in targets]
    writer.assign(places, [wrap(v.to(p.type), s) for v, p, s in zip(values, places, signed, strict=True)])


def copy(writer: Writer, source: Tensor, target: Stored | None = None, corner: Position | None = None) -> Stored:
    """Write `source` into `target` from `corner` on, or into a new array."""
    target = target or Stored.new(source.shape, source.dtype)
    for position in writer.nest(source.shape):
        write(writer, [target], shifted(position, corner) if corner else position, [source.at(position)])
    return target


def shifted(position: Position, corner: Position) -> Position:
    return tuple(a + b for a, b in zip(position, corner, strict=True))


def ravel(position: Position, shape: Sequence[int]) -> Index:
    return sum((index * math.prod(shape[axis + 1 :]) for axis, index in enumerate(position)), Index())


def unravel(index: Index, shape: Sequence[int]) -> Position:
    position = []
    for size in reversed(shape):
        index, rest = divmod(index, size)
        position.append(rest)
    return tuple(reversed(position))


def clamped(start: Expr, dtype: str, largest: int) -> Index:
    """A number from the data as an index from 0 to `largest`."""
    if len(nodes([start])) < 16 and (index := Index.recognise(start)) and index.within(largest + 1):
        return index
    if dtype in ("uint32", "uint64"):
        return Index.of(select(start < 0, largest, start.min(largest)), largest)
    return Index.of(select(start < 0, 0, start.min(largest)), largest)


def padded(source: Tensor, fill: Expr, low: Sequence[int], steps: Sequence[int]) -> Callable[[Position], Expr]:
    """`source` with its elements `steps` apart from `low` on, and `fill` everywhere else."""

    def at(position: Position) -> Expr:
        if 0 in source.shape:
            return fill
        tests, inner = [], []
        for index, size, first, step in zip(position, source.shape, low, steps, strict=True):
            index, last = index + -first, (size - 1) * step
            if not index.within(last + 1):
                value = index.expr().to("int32")
                tests.append((value >= 0) & (value <= last))
                index = clamped(value, "int32", last)
            index, gap = divmod(index, step)
            if gap != Index():
                tests.append(gap.expr().eq(0))
            inner.append(index)
        value = source.at(tuple(inner))
        return select(functools.reduce(lambda a, b: a & b, tests), value, fill) if tests else value

    return at
