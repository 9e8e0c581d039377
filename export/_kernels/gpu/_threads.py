"""Shares a nest between threads. Each takes a tile of results, in registers, and adds each one's terms in order."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

from pinnion.export._kernels.expressions import (
    BYTES,
    Affine,
    Load,
    Nest,
    Reduce,
    Rewriter,
    Store,
    apply,
    ordered,
    row_major,
)
from pinnion.export._kernels.steps import Place
from pinnion.export._kernels.sums import can_split, in_parts
from pinnion.export._kernels.writer import Position

from ._writer import THREADS, ThreadWriter

DEVICE = 256 * THREADS  # threads that keep a large GPU busy
_SIDE = 16  # a block's threads form a square of results, so that they read few operands between them
_TILE_BYTES = 128
_MOST_CODE = 2048  # operations after a tile's sums
_TERMS = (
    64  # how many a thread should add alone; for a matrix product four times as many, and within one block 64 times
)


def prepared(nest: Nest, threads: int, new: Callable[[str, int], Place]) -> list[Nest]:
    """Nests that do the same, and that so many `threads` can share well."""
    nest = _merged(nest)
    reduce = nest.reduce
    if reduce is None:
        return [nest]
    is_product = bool(reduce.factors) and len(nest.sizes) > 1 and nest.results >= 4 * THREADS
    room = threads // math.ceil(nest.results / (16 if is_product else 1))
    if room > 1 and nest.terms > _TERMS * (64 if threads == THREADS else 4 if is_product else 1) and can_split(reduce):
        longest = max(reduce.sizes.values())
        parts = min(room, longest, round(nest.terms ** (1 - 1 / math.ceil(math.log(nest.terms, _TERMS)))))
        parts = next((n for n in range(parts, parts // 2, -1) if longest % n == 0), parts)
        nests = in_parts(nest, parts, lambda size, type: new(type, size).storage)
        return [each for part in nests for each in prepared(part, threads, new)]

    along, sizes = _along(nest), {**nest.sizes, **reduce.sizes}
    for load in reduce.factors:  # an operand that lies across the threads, and is read often, is transposed first
        if isinstance(load, Load) and not load.address.nodes and abs(load.address.stride(along) or 0) > 1:
            own = {name: sizes[name] for name in sorted(sizes, key=lambda name: name == along) if name in load.counters}
            size = math.prod(own.values())
            if sizes[along] >= 8 and size <= min(load.buffer.size, nest.results * nest.terms // 8):
                copy, at = new(load.type, size), row_major(own.values(), map(Affine.of, own))
                return [Nest(own, (copy.store(at, load),)), Rewriter(nodes={load: copy.load(at)}).nest(nest)]
    return [nest]


def _merged(nest: Nest) -> Nest:
    outer, inner = nest.merged(nest.sizes), nest.merged(nest.reduce.sizes if nest.reduce else {})
    gone = {*nest.sizes, *(nest.reduce.sizes if nest.reduce else ())} - {*outer, *inner}
    nest = Nest(outer, Rewriter(dict.fromkeys(gone, Affine())).nest(nest).stores)
    if nest.reduce:
        nest.reduce.sizes = inner
    return nest


def _along(nest: Nest) -> str:
    """The counter in which neighbouring threads differ: that along which most accesses are neighbours too."""
    inner = set(nest.reduce.sizes if nest.reduce else ())
    accesses = [(store.address, 1) for store in nest.stores]
    accesses += [(n.address, nest.terms if n.counters & inner else 1) for n in nest.nodes if isinstance(n, Load)]

    def cost(name: str) -> float:
        lanes = min(nest.sizes[name], _SIDE)
        return sum(count * (1 / lanes if address.stride(name) in (0, 1, -1) else 1) for address, count in accesses)

    return min(reversed(list(nest.sizes)), key=cost, default="")


@dataclass(frozen=True)
class _Axis:
    """A counter, of which each of `count` threads takes the values `step * thread + offset`."""

    name: str
    count: int
    step: int = 1
    offsets: tuple[int, ...] = (0,)


class Tiling:
    """A nest as `items` of work, for about so many `threads`. If it reads what it writes, no result is made twice."""

    def __init__(self, nest: Nest, threads: int, rereads: bool) -> None:
        self.nest, self._rereads = nest, rereads
        along, reduce = _along(nest), nest.reduce
        self._axes = [_Axis(name, nest.sizes[name]) for name in sorted(nest.sizes, key=lambda name: name == along)]
        self._square = False
        if reduce and reduce.factors and along:
            self._choose_tile(reduce, threads)
        self.items = math.prod(count for _, count, _ in self._digits())

    @property
    def item(self) -> Affine | None:
        """Which item makes a result, if they make one each, in order."""
        if self._square or math.prod(axis.count for axis in self._axes) < self.nest.results:
            return None
        return row_major((axis.count for axis in self._axes), (Affine.of(axis.name) for axis in self._axes))

    def _choose_tile(self, reduce: Reduce, threads: int) -> None:
        nest, (*others, along) = self.nest, self._axes
        body = ordered([reduce.update])
        loads = [node for node in body if isinstance(node, Load)]
        apart = [axis for axis in others if not any({axis.name, along.name} <= load.counters for load in loads)]
        if not apart:
            return
        rows = max(apart, key=lambda axis: axis.count)
        others.remove(rows)
        after = len(ordered((store.value for store in nest.stores), [reduce]))

        def cost(tile: tuple[_Axis, _Axis]) -> float:
            def copies(counters: frozenset[str]) -> int:
                return math.prod(len(axis.offsets) for axis in tile if axis.name in counters)

            items = math.prod(axis.count for axis in (*others, *tile))
            term = sum(copies(node.counters) * (3 if node in loads else 0.4) for node in body)
            return math.ceil(items / threads) * (nest.terms * term + after * copies(reduce.counters) + 20)

        most = min(_TILE_BYTES // BYTES[reduce.type], max(_MOST_CODE // (after + 1), 1))
        tiles = itertools.product(self._cuts(rows, loads, 8), self._cuts(along, loads, 16 // BYTES[reduce.type] * 2))
        best = min((tile for tile in tiles if len(tile[0].offsets) * len(tile[1].offsets) <= most), key=cost)
        self._axes, self._square = [*others, *best], threads > THREADS

    def _cuts(self, axis: _Axis, loads: list[Load], most: int) -> list[_Axis]:
        """A thread takes neighbours where it can load them as one vector. Else its last may be another's too."""
        found, size = [], axis.count
        for length in range(1, min(most, size) + 1):
            count, vector = -(-size // length), length * BYTES[loads[0].type] in (8, 16) if loads else False
            if vector and size % length == 0 and any(load.address.stride(axis.name) == 1 for load in loads):
                found.append(_Axis(axis.name, count, length, tuple(range(length))))
            elif size % length == 0 or not self._rereads:
                found.append(_Axis(axis.name, count, 1, tuple(min(n * count, size - count) for n in range(length))))
        return sorted(found, key=lambda cut: -cut.step)

    def _digits(self) -> list[tuple[_Axis, int, int]]:
        """An item's number in a mixed radix, outermost first: each digit's axis, range and weight."""
        digits = [(axis, axis.count, 1) for axis in self._axes]
        if self._square and all(axis.count > 2 * _SIDE for axis in self._axes[-2:]):
            outer = [(axis, -(-axis.count // _SIDE), _SIDE) for axis in self._axes[-2:]]
            return [*digits[:-2], *outer, *((axis, _SIDE, 1) for axis in self._axes[-2:])]
        return digits

    def write(self, out: ThreadWriter, item: Affine) -> None:
        places, digits = {axis: Affine() for axis in self._axes}, self._digits()
        for number, (axis, count, weight) in reversed(list(enumerate(digits))):
            item, digit = out.split(item, count) if number else (item, item)
            places[axis] += digit * weight
        with contextlib.ExitStack() as guards:
            for axis, count, weight in digits:
                if count * weight > axis.count:
                    guards.enter_context(out.when(apply("<", places[axis], axis.count)))
            values = [[(axis.name, at * axis.step + n) for n in axis.offsets] for axis, at in places.items()]
            cells = [Position(dict(counters)) for counters in itertools.product(*values)]
            if reduce := self.nest.reduce:
                sums = _fold(out, reduce, cells, [out.scalar(reduce.initial, at) for at in cells], dict(reduce.sizes))
                cells = [at.giving({reduce: total}) for at, total in zip(cells, sums, strict=True)]
            stores: list[tuple[Store, Position]] = [(store, at) for store in self.nest.stores for at in cells]
            out.assign(stores)


def _fold(
    out: ThreadWriter, reduce: Reduce, cells: list[Position], sums: list[str], sizes: dict[str, int]
) -> list[str]:
    """`sums` after the terms of the counters in `sizes`. The innermost is unrolled, so that its loads overlap."""
    if not sizes:
        cells = [at.giving({reduce.partial: total}) for at, total in zip(cells, sums, strict=True)]
        if not reduce.factors:
            return [out.scalar(reduce.update, at) for at in cells]
        operands = [[*(out.scalar(factor, at) for factor in reduce.factors), at.given[reduce.partial]] for at in cells]
        return [out.emit(f"math.fma {a}, {b}, {c} : {reduce.type}") for a, b, c in operands]
    (name, size), *inner = sizes.items()
    unrolled = 1 if inner or len(ordered([reduce.update])) > 32 else 4 if len(cells) > 2 else 8

    def take(sums: list[str], start: Affine, count: int) -> list[str]:
        for n in range(count):
            sums = _fold(out, reduce, [at.at({name: start + n}) for at in cells], sums, dict(inner))
        return sums

    turns = size // unrolled if size >= 2 * unrolled else 0
    if turns:
        for turn in out.fold(Affine(), Affine(turns), sums, [reduce.type] * len(sums)):
            sums[:] = take(sums, turn * unrolled, unrolled)
    return take(sums, Affine(turns * unrolled), size - turns * unrolled)
