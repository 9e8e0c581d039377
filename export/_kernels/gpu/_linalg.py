"""Cholesky's factor and triangular solves, whose threads work together on tiles in shared memory.

The legaliser's own are loops of small steps, each of which would be a launch. These kernels stand in for those.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from pinnion.export._kernels.expressions import BYTES, Affine, Apply, Buffer, Nest, Node, Store, apply, cast, constant
from pinnion.export._kernels.routines import ROUTINE
from pinnion.export._kernels.steps import Access, Assign, Block, Call, Loop, Place
from pinnion.export._kernels.writer import Position

from ._jobs import Job
from ._writer import SHARED, THREAD, THREADS, ThreadWriter

_TILE = 32
_AT_ONCE = 4  # unknowns between two barriers
_ROW, _COLUMN = Affine.of("row"), Affine.of("column")
_PITCH = _TILE + 1  # so that a column of a tile lies in every bank

Index = Affine | int


def expand(call: Call, block: Block) -> None:
    """Adds the steps that do what the function of `call` would."""
    name = ROUTINE.search(call.name)
    assert name is not None
    matrix, result = call.reads[0], call.writes[0]
    size = math.isqrt(matrix.size)
    if name[1] == "cholesky":
        _cholesky(matrix, result, size, block)
    else:
        if not name[3]:
            given, matrix = matrix, block.new(matrix.storage.type, matrix.size)
            element = matrix.store(_ROW * size + _COLUMN, given.load(_COLUMN * size + _ROW))
            block.steps.append(Assign(Nest({"row": size, "column": size}, (element,))))
        block.copy(call.reads[1], result)
        block.steps.append(_Solve(matrix, result, size, upper=name[2] == "upper"))


def _cholesky(matrix: Place, result: Place, size: int, block: Block) -> None:
    type, tiles = matrix.storage.type, -(-size // _TILE)
    side, row, column = tiles * _TILE, _ROW, _COLUMN
    work, factor, turns = block.new(type, side * side), block.new(type, side * side), block.new("i32", tiles * tiles)
    zero, lower = constant(type, 0), apply(">=", row, column)
    given = matrix.load(_least(row, size - 1) * size + _least(column, size - 1))
    padded = apply(
        "select", apply("<", row, size), given, apply("select", apply("<", column, row), zero, constant(type, 1))
    )
    block.steps.append(Assign(Nest({"row": side, "column": side}, (work.store(row * side + column, padded),))))
    block.fill(turns, constant("i32", 0))
    block.steps.append(Loop(Block(), tiles, Block([_Panel(work, factor, turns, tiles)])))
    # A failure spreads to the last pivot. JAX then gives NaN throughout the triangle.
    good = apply("<", zero, factor.load((size - 1) * (side + 1)))
    element = apply(
        "select", lower, apply("select", good, factor.load(row * side + column), constant(type, math.nan)), zero
    )
    block.steps.append(Assign(Nest({"row": size, "column": size}, (result.store(row * size + column, element),))))


class _Panel(Job):
    """One turn of a right-looking factorisation, with a block for each tile of `work`.

    Each tile takes off what the last turn's panel owes it. Those of this turn's panel then each factor the diagonal
    tile for themselves, so that none waits for another. Each block counts the turns in its own element of `turns`.
    """

    def __init__(self, work: Place, factor: Place, turns: Place, tiles: int) -> None:
        self._work, self._factor, self._turns, self._tiles = work, factor, turns, tiles
        self.count, self.shared = tiles * tiles, 4 * _TILE * _PITCH * BYTES[work.storage.type]

    def accesses(self) -> Iterable[Access]:
        return [(place, True) for place in (self._work, self._factor, self._turns)]

    def write(self, out: ThreadWriter, block: Affine) -> None:
        work, factor, type, side = self._work, self._factor, self._work.storage.type, self._tiles * _TILE
        own, corner, left, top = (_Shared(type, n) for n in range(4))
        turn = Affine.of(out.scalar(cast(self._turns.load(block), "index")))
        down, across = out.split(block, self._tiles)
        cells = _cells(out)

        def at(tile_row: Index, tile_column: Index, row: Affine, column: Affine) -> Affine:
            return (Affine() + tile_row) * (_TILE * side) + (Affine() + tile_column) * _TILE + row * side + column

        def updated(tile: _Shared, rows: _Shared) -> list[Node]:
            values = [tile[cell] for cell in cells]
            for k in range(_TILE):
                values = [_less(value, rows[r, k], top[c, k]) for value, (r, c) in zip(values, cells, strict=True)]
            return values

        with out.when(apply("andi", apply(">=", down, across), apply(">=", across, turn))):
            last, begun = Affine.of(apply("maxsi", turn + -1, 0)), apply(">=", turn, 1)
            loads = [own.put(cell, work.load(at(down, across, *cell))) for cell in cells]
            loads += [corner.put(cell, work.load(at(turn, turn, *cell))) for cell in cells]
            for tile, where in (left, down), (top, across):
                values = (apply("select", begun, factor.load(at(where, last, *c)), constant(type, 0)) for c in cells)
                loads += map(tile.put, cells, values)
            _phase(out, loads)
            with out.when(apply("<", turn, across)):
                _store(out, map(work.store, (at(down, across, *cell) for cell in cells), updated(own, left)))
            with out.when(apply(">=", turn, across)):
                _phase(out, [*map(own.put, cells, updated(own, left)), *map(corner.put, cells, updated(corner, top))])
                column = cells[0][1]
                for k in out.loop(0, _TILE - 1):
                    with out.when(apply("<", k, column)):
                        ratio = apply("divf", corner[column, k], _positive(corner[k, k]))
                        _store(out, [t.put(c, _less(t[c], t[c[0], k], ratio)) for t in (own, corner) for c in cells])
                    out.barrier()
                root = Apply(type, "math.sqrt", (_positive(corner[column, column]),))
                _store(out, [factor.store(at(down, turn, *cell), apply("divf", own[cell], root)) for cell in cells])
        out.barrier()
        with out.when(apply("<", THREAD, 1)):
            _store(out, [self._turns.store(block, cast(apply("addi", turn, 1), "i32"))])


class _Solve(Job):
    """Substitution in place, with a block for each column of `right`. An upper matrix is a lower one, read backwards.

    It is given the matrix's transpose, in which the threads of neighbouring rows read neighbouring elements.
    """

    def __init__(self, transpose: Place, right: Place, size: int, *, upper: bool) -> None:
        self._transpose, self._right, self._size, self._upper = transpose, right, size, upper
        self.count, self.shared = right.size // size, 2 * _TILE * _PITCH * BYTES[right.storage.type]

    def accesses(self) -> Iterable[Access]:
        return [(self._transpose, False), (self._right, True)]

    def write(self, out: ThreadWriter, block: Affine) -> None:
        size, right, type = self._size, self._right, self._right.storage.type
        corner, vectors, (pending, inverse, solved) = _Shared(type, 0), _Shared(type, 1), range(3)

        def real(index: Affine) -> Affine:
            return index * -1 + (size - 1) if self._upper else index

        def entry(row: Affine, column: Affine) -> Node:
            return self._transpose.load(real(column) * size + real(row))

        def unknown(row: Affine) -> Affine:
            return real(row) * self.count + block

        leader, cells = apply("<", THREAD, _TILE), _cells(out)
        for start in out.loop(0, size, _TILE):
            with out.when(leader):
                own = _least(start + THREAD, size - 1)
                scale = apply("divf", constant(type, 1), entry(own, own))
                _store(
                    out,
                    [vectors.put((pending, THREAD), right.load(unknown(own))), vectors.put((inverse, THREAD), scale)],
                )
            inside = (entry(_least(start + r, size - 1), _least(start + c, size - 1)) for c, r in cells)
            _phase(out, map(corner.put, (cell[::-1] for cell in cells), inside))
            for k in out.loop(0, _TILE, _AT_ONCE):
                with out.when(apply("andi", leader, apply(">=", THREAD, k))):
                    # Each thread finds these few unknowns for itself, which is sooner than being told.
                    rests, mine = [vectors[pending, k + n] for n in range(_AT_ONCE)], vectors[pending, THREAD]
                    found = []
                    for n in range(_AT_ONCE):
                        found.append(x := apply("mulf", rests[n], vectors[inverse, k + n]))
                        rests = [_less(rest, corner[k + m, k + n], x) for m, rest in enumerate(rests)]
                        mine = _less(mine, corner[THREAD, k + n], x)
                    with out.when(apply(">=", THREAD, k + _AT_ONCE)):
                        _store(out, [vectors.put((pending, THREAD), mine)])
                    with out.when(apply("<", THREAD, k + 1)):
                        _store(out, [vectors.put((solved, k + n), x) for n, x in enumerate(found)])
                out.barrier()
            with out.when(apply("andi", leader, apply("<", start + THREAD, size))):
                _store(out, [right.store(unknown(start + THREAD), vectors[solved, THREAD])])
            for row in out.loop(start + THREAD + _TILE, size, THREADS):
                rest: Node = right.load(unknown(row))
                for n in range(_TILE):
                    rest = _less(rest, entry(row, start + n), vectors[solved, n])
                _store(out, [right.store(unknown(row), rest)])
            out.barrier()


class _Shared:
    """A tile in shared memory."""

    def __init__(self, type: str, number: int) -> None:
        self._place = Place.new(type, _TILE * _PITCH, Buffer(SHARED, 0, type)).part(Affine(number * _TILE * _PITCH), 1)

    def __getitem__(self, cell: tuple[Index, Index]) -> Node:
        return self._place.load((Affine() + cell[0]) * _PITCH + cell[1])

    def put(self, cell: tuple[Index, Index], value: Node) -> Store:
        return self._place.store((Affine() + cell[0]) * _PITCH + cell[1], value)


def _cells(out: ThreadWriter) -> list[tuple[Affine, Affine]]:
    """This thread's rows and columns of a tile. They all have one column."""
    row, column = out.split(THREAD, _TILE)
    return [(row + n, column) for n in range(0, _TILE, THREADS // _TILE)]


def _store(out: ThreadWriter, stores: Iterable[Store]) -> None:
    with out.scope():
        out.assign([(store, Position({})) for store in stores])


def _phase(out: ThreadWriter, stores: Iterable[Store]) -> None:
    _store(out, stores)
    out.barrier()


def _least(index: Affine, most: int) -> Affine:
    return Affine.of(apply("minsi", index, most))


def _less(value: Node, left: Node, right: Node) -> Node:
    return Apply(value.type, "math.fma", (apply("negf", left), right, value))


def _positive(pivot: Node) -> Node:
    return apply("select", apply("<", constant(pivot.type, 0), pivot), pivot, constant(pivot.type, math.nan))
