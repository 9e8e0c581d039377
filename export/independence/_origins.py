"""What is known of each element of an array, without its value: the rows that it came from, and how it was made."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ._axes import Kept

_NO_ROW = np.iinfo(np.int8)


class Operation(NamedTuple):
    name: str
    lines: tuple[tuple[str, int], ...]  # that led to it, innermost first


@dataclass(frozen=True)
class Origins:
    """Three arrays of one shape. They are broadcast along any axis on which they do not vary, so most are small."""

    first: np.ndarray  # the lowest row that an element depends on; above `last` if there is none
    last: np.ndarray
    recipe: np.ndarray  # a hash of the operations and constants that made it, in which all rows count as the same
    culprit: Operation | None = None  # the first to take an element from one row to another
    counted: bool = False  # whether it comes from counting the rows, as a mask or an index that keeps them apart does

    @staticmethod
    def common(recipe: np.ndarray, shape: Sequence[int]) -> Origins:
        return Origins(np.array(_NO_ROW.max, np.int8), np.array(_NO_ROW.min, np.int8), recipe).to(shape)

    @staticmethod
    def of_rows(name: str, shape: Sequence[int]) -> Origins:
        rows = _places(shape, 0).astype(np.int8)
        return Origins(rows, rows, hashed(name)).to(shape)

    @staticmethod
    def of_values(values: np.ndarray) -> Origins:
        octets = np.ascontiguousarray(values).reshape(-1).view(np.uint8).reshape(*values.shape, values.itemsize)
        recipe = functools.reduce(lambda total, octet: _stirred(total + octet), np.moveaxis(octets, -1, 0), hashed(""))
        return Origins.common(_least(recipe), values.shape)

    @property
    def parts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.first, self.last, self.recipe

    @property
    def shape(self) -> tuple[int, ...]:
        return self.recipe.shape

    @property
    def has_rows(self) -> bool:
        return bool(_stored(self.last).max(initial=-1) >= 0)

    @property
    def is_mixed(self) -> bool:
        return bool((_stored(self.first) < _stored(self.last)).any())

    @property
    def row_axes(self) -> list[int]:
        """The axes along which the row changes."""
        first, last = _least(self.first), _least(self.last)
        varying = [axis for axis, size in enumerate(last.shape) if size > 1]
        return [axis for axis in varying if (first.min(axis) < last.max(axis)).any()]

    @property
    def digest(self) -> str:
        """Of all its recipes, however many elements have each."""
        return str(zlib.crc32(np.unique(_stored(self.recipe)).tobytes()))

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> Origins:
        first, last, recipe = map(function, self.parts)
        return replace(self, first=first, last=last, recipe=recipe)

    def to(self, shape: Sequence[int]) -> Origins:
        return self.map(lambda part: np.broadcast_to(part, shape))

    def keeping(self, kept: Kept, rank: int) -> Origins:
        """Combined over all other axes, with the `kept` ones in their places among `rank`."""
        gone = tuple(axis for axis in range(len(self.shape)) if axis not in kept)
        order, new = np.argsort([kept[a] for a in sorted(kept)]), [a for a in range(rank) if a not in kept.values()]
        first, last, recipe = map(_stored, self.parts)
        if gone:
            first, last = first.min(gone, initial=_NO_ROW.max), last.max(gone, initial=_NO_ROW.min)
            copies = math.prod(self.shape[axis] // max(recipe.shape[axis], 1) for axis in gone) % 2**32
            recipe = np.multiply(_stirred(recipe).sum(gone, np.uint32), np.uint32(copies))
        left = replace(self, first=first, last=last, recipe=recipe)
        return left.map(lambda part: np.expand_dims(part.transpose(order), new))

    def differing_along(self, axes: Iterable[int]) -> Origins:
        recipe = _stored(self.recipe)
        for axis in axes:
            recipe = _stirred(recipe + _places(self.shape, axis))
        return replace(self, recipe=np.broadcast_to(recipe, self.shape))

    def adds_nothing_to(self, earlier: Origins) -> bool:
        same_rows = all(np.all(_stored(a) == _stored(b)) for a, b in zip(self.parts[:2], earlier.parts, strict=False))
        return same_rows and _least(self.recipe).shape == _least(earlier.recipe).shape

    def spread_within_rows(self) -> Origins:
        return self.keeping({axis: axis for axis in self.row_axes}, len(self.shape)).to(self.shape)

    def is_from(self, rows: Origins) -> bool:
        """Whether each element depends on no row but that of the same element of `rows`, where that has one."""
        first, last = _stored(rows.first), _stored(rows.last)
        return bool(np.all((first > last) | ((_stored(self.first) >= first) & (_stored(self.last) <= last))))

    def one_recipe(self) -> np.ndarray | None:
        """That of a row, if all along the first axis have the same."""
        recipe = _least(self.recipe)
        return recipe if recipe.shape[0] == 1 else None


def combined(how: str, operands: Sequence[Origins], shape: Sequence[int]) -> Origins:
    """Of an array whose every element is made from the same element of each operand."""
    first, last, recipe = Origins.common(hashed(how), ()).parts
    for operand in operands:
        first, last = np.minimum(first, _stored(operand.first)), np.maximum(last, _stored(operand.last))
        recipe = _stirred(np.add(recipe, _stored(operand.recipe)))
    return Origins(first, last, recipe, *_inherited(operands)).map(_least).to(shape)


def moved(move: Callable[..., Sequence[np.ndarray]], operands: Sequence[Origins]) -> list[Origins]:
    """Of the arrays that `move` makes by rearranging the operands' elements."""
    parts = (move(*each) for each in zip(*(operand.parts for operand in operands), strict=True))
    return [Origins(first, last, recipe, *_inherited(operands)) for first, last, recipe in zip(*parts, strict=True)]


def culprit_of(operands: Iterable[Origins]) -> Operation | None:
    suspects = sorted((operand for operand in operands if operand.culprit), key=lambda operand: not operand.is_mixed)
    return suspects[0].culprit if suspects else None


def _inherited(operands: Sequence[Origins]) -> tuple[Operation | None, bool]:
    return culprit_of(operands), any(operand.counted for operand in operands)


def hashed(text: str) -> np.ndarray:
    return np.asarray(zlib.crc32(text.encode()), np.uint32)


def _stirred(recipe: np.ndarray) -> np.ndarray:
    recipe = np.multiply(recipe ^ (recipe >> np.uint32(16)), np.uint32(0x7FEB352D))
    return np.asarray(np.add(recipe ^ (recipe >> np.uint32(15)), np.uint32(1)))


def _places(shape: Sequence[int], axis: int) -> np.ndarray:
    return np.arange(shape[axis], dtype=np.uint32).reshape([-1 if a == axis else 1 for a in range(len(shape))])


def _stored(part: np.ndarray) -> np.ndarray:
    """Without the copies that broadcasting made."""
    return np.asarray(part)[(..., *(slice(None) if stride else slice(1) for stride in np.asarray(part).strides))]


def _least(part: np.ndarray) -> np.ndarray:
    """With one element along every axis on which it does not vary."""
    part = _stored(part)
    for axis in (axis for axis, size in enumerate(part.shape) if size > 1):
        if np.all(part == (one := part.take([0], axis))):
            part = one
    return part
