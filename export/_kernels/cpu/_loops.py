"""Loops for a nest: vectors along one counter and, for a reduction, a tile of results held in registers.

Each result of a reduction has a lane to itself and takes its terms strictly in order. So its bits do not depend on
the shape of the tile, and a row's outputs are the same in a batch of any size.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from pinnion.export._kernels.expressions import (
    BYTES,
    Affine,
    Apply,
    Buffer,
    Kernel,
    Load,
    Nest,
    Node,
    Reduce,
    Store,
    ordered,
    row_major,
)
from pinnion.export._kernels.sums import can_split, in_parts
from pinnion.export._kernels.writer import Position, Writer

from ._crosswise import SHUFFLE_BYTES, transposed, turned

_BLOCK_BYTES = 192 * 1024  # of a product's left operand: well within a level 2 cache
_FILTER_BYTES = 224 * 1024  # of a convolution's weights: the same
_LONGEST_EPILOGUE = 16  # operations; more are not worth a copy for each register
_WORTH_MORE_CODE, _WORTH_TURNING = 16384, 2048  # elements
_LONGEST_SUM = 4096  # terms; only beyond this can the order of a sum depend on how many there are beside it
_PARTS = 32
_UNROLLED = 64  # multiplications of vectors
_SLOW = ("math.", "arith.divf")


@dataclass(frozen=True)
class Machine:
    vector_bytes: int
    registers: int
    panel_bytes: int  # of a product's right operand: about half of a level 1 cache


class Loops:
    def __init__(self, kernel: Kernel, machine: Machine) -> None:
        self.kernel, self.machine, self.out = kernel, machine, Writer()

    def write(self, nest: Nest) -> None:
        reduce = nest.reduce
        if reduce and nest.terms > _LONGEST_SUM and nest.results < _PARTS / 4 and can_split(reduce):
            parts = in_parts(nest, min(_PARTS, max(reduce.sizes.values())), self.kernel.allocate)
            for part in parts:
                self._write(part)
        else:
            self._write(nest)

    def _write(self, nest: Nest) -> None:
        with self.out.scope():
            self.out.prepare(_invariant(nest), Position({}))
            if nest.reduce is None:
                self.elementwise(nest, Position({}))
            else:
                _Reduction(self, nest, nest.reduce).write()

    def lanes(self, nodes: Sequence[Node]) -> int:
        return self.machine.vector_bytes // max([4, *(BYTES[node.type] for node in nodes if node.type != "index")])

    def elementwise(self, nest: Nest, outer: Position) -> None:
        sizes, lanes = nest.merged(nest.sizes), self.lanes(nest.nodes)
        nodes = ordered((store.value for store in nest.stores), outer.given)
        addresses = [access.address for access in (*nest.stores, *nodes) if isinstance(access, Load | Store)]
        work = _work(nodes)
        along = _vector_counter(sizes, addresses, work, lanes)
        length = sizes.pop(along, 1)
        load, across, group = None, "", 1
        if work > _LONGEST_EPILOGUE and length >= 2 * lanes:  # several vectors at a time hide a long chain's latency
            lanes *= 4 if length >= 4 * lanes and nest.results >= _WORTH_MORE_CODE else 2
        elif nest.results >= _WORTH_TURNING and not nest.in_place and (found := transposed(nodes, sizes, along, lanes)):
            (load, across), group = found, SHUFFLE_BYTES // BYTES[found[0].type]
        breadth = sizes.pop(across, 1)
        for counters in self.out.loops(sizes):
            for start, count in self.out.blocks(length, lanes):
                for first, taken in self.out.blocks(breadth, group):
                    places = ({**counters, along: start, across: first + n} for n in range(taken))
                    cells = [replace(outer.at(place), along=along, lanes=count) for place in places]
                    for cell in (
                        turned(self.out, load, across, cells) if load and count * taken == lanes * group else cells
                    ):
                        self.finish(nest.stores, cell)

    def finish(self, stores: Sequence[Store], at: Position) -> None:
        self.out.prepare((store.value for store in stores), at)
        for store, value in [(store, self.out.vector(store.value, at)) for store in stores]:
            self.out.store(store, value, at)


class _Reduction:
    """A tile is `height` values of the counter `rows` by `width` values of the counter `along`.

    A large matrix product is also cut into blocks that fit the caches, with its operands copied into the order in
    which they are read. Its running sums then wait in the output, as they do for a long epilogue.
    """

    def __init__(self, loops: Loops, nest: Nest, reduce: Reduce) -> None:
        self.loops, self.out, self.nest, self.reduce = loops, loops.out, nest, reduce
        self.outer, self.inner = nest.merged(nest.sizes), nest.merged(reduce.sizes)
        body = ordered([reduce.update])
        self.lanes = loops.lanes(body)
        loads = [node for node in body if isinstance(node, Load) and node.counters & set(reduce.sizes)]
        self.along, self.rows = self._counters(loads)
        self.columns, self.row_count = self.outer.pop(self.along, 1), self.outer.pop(self.rows, 1)
        gathered = any(load.address.stride(self.along) not in (0, 1) for load in loads)
        product = len(loads) == 2 and set(loads) == set(reduce.factors) and not any(f.address.nodes for f in loads)
        factors = sorted(loads, key=lambda load: self.along in load.counters)
        slides = product and len(self.inner) > 1 and not factors[1].counters & {self.rows, *self.outer}
        if slides:  # the terms come in the order in which the image has them, whatever the weights' layout
            strides = dict(factors[0].address.terms)
            self.inner = dict(sorted(self.inner.items(), key=lambda item: -abs(strides.get(item[0], 0))))
        self.depth_counter, self.depth = next(iter(self.inner.items()))
        self.crosswise: Load | None = None  # a right operand that is stored transposed, as PyTorch's weights are
        if product and len(self.inner) == 1 and (factors[1].address.stride(self.along) or 0) > 1:
            self.crosswise = factors[1] if factors[1].address.stride(self.depth_counter) == 1 else None
        self.height, self.width = self._tile_shape(gathered, slides)

        self.places: dict[str, int] = {}  # those of the outer loops that run within a panel's
        self.panel: tuple[Load, Buffer] | None = None  # the right operand, if it is copied, and where to
        self.block: tuple[Load, Buffer] | None = None  # the left
        self.depth_step, self.row_step = self.depth, self.row_count
        self.sums = next((s for s in nest.stores if s.buffer.type == reduce.type and not nest.in_place), None)
        self.symmetric = False
        if slides:
            self._slide(factors[1])
        elif product and len(self.inner) == 1 and self.row_count >= 2 * self.height:
            self._block(*factors)
        self.epilogue = ordered((store.value for store in nest.stores), [reduce])
        if self.depth_step == self.depth and not self.symmetric and _work(self.epilogue) <= _LONGEST_EPILOGUE:
            self.sums = None

    def _counters(self, loads: list[Load]) -> tuple[str, str]:
        """The counter that vectors lie along, and one whose values can share those vectors."""

        def rows(along: str) -> str:
            shared = [name for name in self.outer if not any({along, name} <= load.counters for load in loads)]
            return max((name for name in shared if name != along), key=self.outer.__getitem__, default="")

        def cost(along: str) -> float:
            size, reuse = self.outer[along], self.outer.get(rows(along), 1)
            reads = sum(_access(load.address, along, min(size, self.lanes)) - 1 for load in loads) / reuse
            writes = sum(_access(store.address, along, min(size, self.lanes)) for store in self.nest.stores)
            return (1 + reads + writes / math.prod(self.inner.values())) * math.ceil(size / self.lanes) / size

        along = min(reversed(self.outer), key=cost, default="")
        return along, rows(along)

    def _tile_shape(self, gathered: bool, slides: bool) -> tuple[int, int]:
        registers, vectors = self.loops.machine.registers, math.ceil(self.columns / self.lanes)
        if not self.reduce.factors:
            return 1, self.lanes * (1 if gathered else 4)
        if self.row_count == 1 and self.crosswise:
            return 1, self.lanes * 4
        if self.row_count == 1:
            return 1, self.lanes * (2 if gathered else math.ceil(vectors / math.ceil(vectors / (registers - 4))))

        def cost(shape: tuple[int, int]) -> float:
            tiles = [(m * n, r, v) for r, m in _cut(self.row_count, shape[0]) for v, n in _cut(vectors, shape[1])]
            # A step takes as long as its multiplications, its loads or the latency of one; each variant is more code.
            cycles = sum(
                count * (max(r * v, 1.2 * (r + v), 10 if slides else 8) + 0.1 * (r + v)) for count, r, v in tiles
            )
            return cycles * (1 + 0.01 * len(tiles))

        shapes = [
            (r, v) for r in range(1, 13) for v in range(1, 3 if slides else 9) if r * v + min(r, v) + 1 <= registers
        ]
        height, across = min((s for s in shapes if s[0] <= self.row_count and s[1] <= vectors), key=cost)
        return height, across * self.lanes

    def _slide(self, weights: Load) -> None:
        """A convolution. Each panel of its weights stays in the level 2 cache while it passes over the whole image."""
        layer = self.nest.terms // self.depth * self.width  # elements, for each step of the depth
        steps = _FILTER_BYTES // (layer * BYTES[weights.type])
        fits = steps >= self.depth or (steps and self.sums)
        if fits and self.along in weights.counters and self.nest.results >= 4 * self.height * self.columns:
            self.depth_step = math.ceil(self.depth / math.ceil(self.depth / steps))
            self.panel = weights, self.loops.kernel.allocate(self.depth_step * layer, weights.type)
            self.places, self.outer = self.outer, {}

    def _block(self, left: Load, right: Load) -> None:
        """Chooses the blocks and copies for `left[row, depth] * right[depth, column]`."""
        size, depth, panel = BYTES[left.type], self.depth_counter, self.loops.machine.panel_bytes
        if self.along not in right.counters - left.counters or self.rows in right.counters:
            return
        if self.sums and self.depth * self.width * size > 1.5 * panel:
            self.depth_step = math.ceil(self.depth / math.ceil(self.depth * self.width * size / panel))
        if self.depth_step * self.width * size > _BLOCK_BYTES / 2:
            return
        scattered = abs(right.address.stride(depth) or 0) * self.depth_step * size > panel
        if right.address.stride(self.along) != 1 or (scattered and self.row_count >= 8 * self.height):
            self.panel = right, self.loops.kernel.allocate(self.depth_step * self.width, right.type)
        if self.columns > self.width:
            self.row_step = max(_BLOCK_BYTES // (self.depth_step * size * self.height), 1) * self.height
        if abs(left.address.stride(depth) or 0) * size >= 1024 and self.columns >= 8 * self.width:
            rows = min(self.row_step, self.row_count)
            if rows * self.depth_step * size <= _BLOCK_BYTES:
                self.block = left, self.loops.kernel.allocate(rows * self.depth_step, left.type)
        row, column = Affine.of(self.rows), Affine.of(self.along)
        mirrored = left.address + (column - row) * (left.address.stride(self.rows) or 0)
        self.symmetric = (
            self.sums is not None
            and self.columns == self.row_count >= 8 * self.width
            and (left.buffer, mirrored - right.address) == (right.buffer, Affine())
            and not self.reduce.initial.counters
        )

    def write(self) -> None:
        reduce, sums = self.reduce, self.sums
        if sums is None:
            self._tiles(reduce.initial, self.nest.stores)
            return
        waiting, initial = Load(reduce.type, sums.buffer, sums.address), reduce.initial
        if self.depth_step < self.depth:
            self.loops.write(Nest(self.nest.sizes, (replace(sums, value=initial),)))
            initial = waiting
        self._tiles(initial, [replace(sums, value=reduce)])
        if self.symmetric:
            self._mirror(sums)
        if self.nest.stores != (replace(sums, value=reduce),):
            self.loops.elementwise(self.nest, Position({}, given={reduce: waiting}))

    def _tiles(self, initial: Node, stores: Sequence[Store]) -> None:
        out, height = self.out, self.height
        whole = self.row_count - self.row_count % height
        for counters in out.loops(self.outer):
            for front in out.loop(0, self.depth, self.depth_step):
                depths = front, self._end(front, self.depth_step, self.depth)
                at = Position(counters, self.along)
                for top in out.loop(0, whole, self.row_step):
                    bottom = self._end(top, self.row_step, whole)
                    block = self._copy_block(at, depths, top, bottom)
                    for left, width in out.blocks(self.columns, self.width):
                        first = top
                        if self.symmetric:  # only the tiles that reach the diagonal or lie below it
                            first = out.integer("maxsi", top, out.integer("divui", left, height) * height)
                        for _ in out.loop(left, bottom + height, 2 * self.row_count) if self.symmetric else [None]:
                            panel = at.giving(self._copy_panel(at, depths, left, width))
                            for tile in map(panel.at, out.loops(self.places)):
                                for row in out.loop(first, bottom, height):
                                    cells = self._cells(tile.giving(block(row)), row, height, left, width)
                                    self._tile(cells, depths, initial, stores)
                                if whole < self.row_count:  # the last few rows go with the last block
                                    for _ in out.loop(whole, bottom + 1):
                                        cells = self._cells(tile, Affine(whole), self.row_count - whole, left, width)
                                        self._tile(cells, depths, initial, stores)

    def _end(self, start: Affine, step: int, size: int) -> Affine:
        if step >= size:
            return Affine(size)
        return start + step if size % step == 0 else self.out.integer("minsi", start + step, size)

    def _cells(self, at: Position, top: Affine, height: int, left: Affine, width: int) -> list[Position]:
        """A position for each register of a tile, in the order that keeps the fewest operands alive."""
        cells = [(row, column) for row in range(height) for column in range(0, width, self.lanes)]
        if height < math.ceil(width / self.lanes):
            cells.sort(key=lambda cell: cell[1])
        return [
            replace(at.at({self.rows: top + row, self.along: left + column}), lanes=min(self.lanes, width - column))
            for row, column in cells
        ]

    def _tile(
        self, cells: list[Position], depths: tuple[Affine, Affine], initial: Node, stores: Sequence[Store]
    ) -> None:
        out, reduce = self.out, self.reduce
        types = [cell.vector(reduce.type) for cell in cells]
        for cell in cells:
            out.prepare([initial], cell)
        sums = [out.vector(initial, cell) for cell in cells]
        ranges = {name: (Affine(), Affine(size)) for name, size in self.inner.items()} | {self.depth_counter: depths}
        if self.crosswise and not self.panel and self.depth_step == self.depth and cells[0].lanes == self.lanes:
            count = SHUFFLE_BYTES // BYTES[self.crosswise.type]
            for group in out.fold(Affine(), Affine(self.depth // count), sums, types):
                for number, cell in enumerate(cells):
                    terms = [cell.at({self.depth_counter: group * count + n}) for n in range(count)]
                    if cell.lanes == self.lanes:
                        terms = turned(out, self.crosswise, self.depth_counter, terms)
                    for at in terms:
                        sums[number] = self._add_term(sums[number], at)
            ranges[self.depth_counter] = Affine(self.depth - self.depth % count), depths[1]
        for counters in self._terms(ranges, sums, types):
            sums[:] = [self._add_term(total, cell.at(counters)) for total, cell in zip(sums, cells, strict=True)]
        for cell, total in zip(cells, sums, strict=True):
            self.loops.finish(stores, cell.giving({reduce: total}))

    def _add_term(self, total: str, at: Position) -> str:
        out, reduce, at = self.out, self.reduce, at.giving({self.reduce.partial: total})
        out.prepare(reduce.factors or [reduce.update], at)
        if not reduce.factors:
            return out.vector(reduce.update, at)
        left, right = (out.vector(factor, at) for factor in reduce.factors)
        return out.emit(f"vector.fma {left}, {right}, {total} : {at.vector(reduce.type)}")

    def _terms(
        self, ranges: Mapping[str, tuple[Affine, Affine]], sums: list[str], types: list[str]
    ) -> Iterable[dict[str, Affine]]:
        """One row of a small layer has no loop: with half the instructions, its waits for sums overlap other work."""
        is_small = self.nest.terms * math.ceil(self.columns / self.lanes) <= _UNROLLED
        if self.reduce.factors and is_small and self.row_count == len(self.inner) == 1 and not self.crosswise:
            return ({self.depth_counter: Affine(term)} for term in range(self.depth))
        return self._folds(ranges, sums, types)

    def _folds(
        self, ranges: Mapping[str, tuple[Affine, Affine]], sums: list[str], types: list[str]
    ) -> Iterator[dict[str, Affine]]:
        (name, (start, stop)), *inner = ranges.items()
        for counter in self.out.fold(start, stop, sums, types):
            for counters in self._folds(dict(inner), sums, types) if inner else [{}]:
                yield {name: counter, **counters}

    def _copy_panel(self, at: Position, depths: tuple[Affine, Affine], left: Affine, width: int) -> dict[Node, Node]:
        if self.panel is None:
            return {}
        load, buffer = self.panel
        others = {name: size for name, size in self.inner.items() if name != self.depth_counter}
        index = Affine.of(self.depth_counter) - depths[0], *map(Affine.of, others), Affine.of(self.along) - left
        address = row_major([self.depth_step, *others.values(), self.width], index)
        start, stop = depths
        if self.crosswise and width % self.lanes == 0:
            count = SHUFFLE_BYTES // BYTES[load.type]
            start += self.out.integer("divui", stop - start, count) * count
            for group in self.out.loop(depths[0], start, count):
                for column in self.out.loop(0, width, self.lanes):
                    (cell,) = self._cells(at, Affine(), 1, left + column, self.lanes)
                    terms = [cell.at({self.depth_counter: group + n}) for n in range(count)]
                    for term in turned(self.out, load, self.depth_counter, terms):
                        self.loops.finish([Store(buffer, address, load)], term)
        for depth in self.out.loop(start, stop):
            for counters in self.out.loops(others):
                for cell in self._cells(at.at({self.depth_counter: depth, **counters}), Affine(), 1, left, width):
                    self.loops.finish([Store(buffer, address, load)], cell)
        return {load: Load(load.type, buffer, address)}

    def _copy_block(
        self, at: Position, depths: tuple[Affine, Affine], top: Affine, bottom: Affine
    ) -> Callable[[Affine], dict[Node, Node]]:
        """Copies the left operand tile by tile, and returns what stands in for it in the tile at a given row."""
        if self.block is None:
            return lambda row: {}
        load, buffer = self.block

        def address(row: Affine) -> Affine:
            depth = Affine.of(self.depth_counter) - depths[0]
            return (row - top) * self.depth_step + depth * self.height + Affine.of(self.rows) - row

        for depth in self.out.loop(*depths):
            for row in self.out.loop(top, bottom, self.height):
                cell = replace(at.at({self.depth_counter: depth, self.rows: row}), along=self.rows, lanes=self.height)
                self.loops.finish([Store(buffer, address(row), load)], cell)
        return lambda row: {load: Load(load.type, buffer, address(row))}

    def _mirror(self, sums: Store) -> None:
        """Copies the lower triangle to the upper."""
        for counters in self.out.loops({**self.outer, self.rows: self.row_count}):
            row = counters[self.rows]
            for column in self.out.loop(row + 1, self.columns):
                below = Position({**counters, self.rows: column, self.along: row})
                value = self.out.vector(Load(sums.buffer.type, sums.buffer, sums.address), below)
                self.out.store(sums, value, Position({**counters, self.along: column}))


def _invariant(nest: Nest) -> list[Node]:
    """What is the same throughout a nest. LLVM cannot hoist it, since for all it knows a store may change a load."""
    fixed: dict[Node, None] = {}
    for node in nest.nodes:
        if not node.counters and not isinstance(node, Reduce) and all(child in fixed for child in node.children):
            fixed[node] = None
    return list(fixed)


def _work(nodes: Sequence[Node]) -> int:
    """Roughly how many instructions `nodes` take."""
    return sum(12 if node.name.startswith(_SLOW) else 1 for node in nodes if isinstance(node, Apply) and node.counters)


def _access(address: Affine, along: str, lanes: int) -> int:
    """Roughly how many instructions it takes to move a vector."""
    return 1 if address.stride(along) in (0, 1) else 2 * lanes


def _vector_counter(sizes: Mapping[str, int], addresses: Sequence[Affine], work: int, lanes: int) -> str:
    def cost(along: str) -> float:
        moves = sum(_access(address, along, min(sizes[along], lanes)) for address in addresses)
        return (work + moves) * math.ceil(sizes[along] / lanes) / sizes[along]

    return min(reversed(list(sizes)), key=cost, default="")


def _cut(size: int, step: int) -> list[tuple[int, int]]:
    """The lengths of the blocks of a range, and how many there are of each."""
    return [(length, count) for length, count in ((step, size // step), (size % step, 1)) if length and count]
