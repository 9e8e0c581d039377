"""Cutting a grid of any size into windows that fit a tile. `support/grids.c` of the native target does the same."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pinnion.runtime.support.errors import PinnionError

from .manifest import Array, Axis, Entry, Tile

WINDOW = "grid/window"  # the name of a tile's last input

_END = 1 << 62  # in periods: as far as an array's window goes

Index = tuple[slice, ...]


class Piece(NamedTuple):
    """A run of the grid within a window, in periods. The answers from `first` to `last` are the whole grid's."""

    shift: int  # from its place in the window to its place in the grid
    start: int
    stop: int
    first: int
    last: int


class Window(NamedTuple):
    """One call of a tile."""

    sizes: Sequence[int]
    pieces: Sequence[Sequence[Piece]]  # along each axis

    def parts(self, array: Array, is_output: bool) -> Iterator[tuple[Index, Index]]:
        """Which parts of a tile's array and of the whole grid's are the same."""
        for pieces in itertools.product(*(self.pieces[extent.axis] for extent in array.extents)):
            here, there = [slice(None)] * len(array.shape), [slice(None)] * len(array.shape)
            for extent, piece in zip(array.extents, pieces, strict=True):
                size, shift = extent.size(self.sizes[extent.axis]), piece.shift * extent.step
                start, stop = (min(n * extent.step, size) for n in (piece[3:] if is_output else piece[1:3]))
                here[extent.dim], there[extent.dim] = slice(start, stop), slice(start + shift, stop + shift)
            yield tuple(here), tuple(there)

    def inputs(self, entry: Entry, tile: Tile, given: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Those of the tile, from those of the entry point."""
        arrays = {name: np.zeros(array.shape, array.dtype) for name, array in tile.entry.inputs.items()}
        for name, array in entry.inputs.items():
            for here, there in self.parts(array, False):
                arrays[name][here] = given[name][there]
        for row, axis, size, periods in zip(arrays[WINDOW], entry.axes, self.sizes, tile.periods, strict=True):
            row[:] = periods - size // axis.period, size % axis.period
        return arrays

    def deliver(self, entry: Entry, results: Mapping[str, np.ndarray], outputs: Mapping[str, np.ndarray]) -> None:
        for name, array in entry.outputs.items():
            for here, there in self.parts(array, True):
                outputs[name][there] = results[name][here]


def plan(entry: Entry, sizes: Sequence[int]) -> tuple[Tile, list[Window]]:
    """The tile that covers a grid at the least cost, and its windows."""
    choices = []
    for tile in entry.tiles:
        along = [_cut(*each) for each in zip(entry.axes, sizes, tile.periods, strict=True)]
        choices.append((tile.cost * math.prod(map(len, along)) or math.inf, tile, along))
    _, tile, along = min(choices, key=lambda choice: choice[0])
    held = [
        min(size, periods * axis.period + size % axis.period)
        for axis, size, periods in zip(entry.axes, sizes, tile.periods, strict=True)
    ]
    return tile, [Window(held, pieces) for pieces in itertools.product(*along)]


def _cut(axis: Axis, size: int, held: int) -> list[list[Piece]]:
    """The windows of `held` periods along an axis, or none if they are too short to cover it."""
    spare, lead, trail = size // axis.period - held, axis.lead, axis.trail
    if spare <= 0 or held < axis.fewest:
        return [[Piece(0, 0, _END, 0, _END)]] * (spare <= 0)
    head = held // 2 if axis.wraps else held
    tail = spare + (head if axis.wraps else 0) + lead  # where the answers of the grid's last periods begin
    done = head - trail
    ends = [Piece(0, 0, head if axis.wraps else _END, 0, done)]
    ends += [Piece(spare, head if axis.wraps else 0, _END, max(tail, done) - spare, _END)]
    windows = [ends] if axis.wraps else [[piece] for piece in ends]
    for first in range(done, tail, stride := held - lead - trail):
        shift = min(first - lead, spare)
        windows.append([Piece(shift, 0, _END, first - shift, min(first + stride, tail) - shift)])
    return windows


def sizes_of(entry: Entry, given: Mapping[str, np.ndarray]) -> list[int]:
    """The grid's sizes, from the first input along each axis, if the model takes them."""
    sizes: dict[int, int] = {}
    for name, array in entry.inputs.items():
        shape = given[name].shape
        if len(shape) == len(array.shape):
            sizes = {extent.axis: shape[extent.dim] for extent in array.extents} | sizes
        elif array.extents:
            hint = f" Give {name}[None]." * (len(shape) + 1 == len(array.shape) and array.shape[0] == 1)
            raise PinnionError(f"'{name}' has shape {shape}, where {array} is expected.{hint}")
        for extent in array.extents:
            axis, size = entry.axes[extent.axis], sizes[extent.axis]
            if not takes(axis, size):
                near = itertools.islice((n for n in itertools.count(size) if takes(axis, n)), 2)
                raise PinnionError(
                    f"'{name}' has shape {shape}, and the model cannot take {size} for n{extent.axis + 1} of {array}. "
                    f"The next sizes that it takes are {' and '.join(map(str, near))}. Pad the grid to one."
                )
    return [sizes[axis] for axis in range(len(entry.axes))]


def sized(entry: Entry, sizes: Sequence[int]) -> Entry:
    """The entry point with the arrays of one grid."""
    inputs, outputs = ({name: a.on(sizes) for name, a in each.items()} for each in (entry.inputs, entry.outputs))
    return replace(entry, inputs=inputs, outputs=outputs)


def takes(axis: Axis, size: int) -> bool:
    return 0 < axis.least[size % axis.period] <= size
