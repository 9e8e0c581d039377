"""Cholesky's factor, and triangular solves for one column: the serial part of a Gauss-Newton step.

They stand in for the legaliser's loops, which take longer both to compile and to run.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from pinnion.export._kernels.expressions import BYTES, Affine, Apply, Buffer, Load, Node, Store, apply, constant
from pinnion.export._kernels.routines import ROUTINE
from pinnion.export._kernels.writer import Position, Writer

from ._loops import Machine

_ROWS = 4  # of a tile in registers
_COLUMN = Affine.of("column")


def has_kernel(name: str, result: str) -> bool:
    return "pinnion_cholesky" in name or result.split("x")[1] == "1"


class Routine:
    """The code of the function `name`, for a matrix with this side. Its last argument may be `scratch`."""

    def __init__(self, name: str, type: str, size: int, machine: Machine) -> None:
        self.out, self._type, self._size, self._lanes = Writer(), type, size, machine.vector_bytes // BYTES[type]
        self._width = self._lanes * machine.registers // 8
        kind = ROUTINE.search(name)
        assert kind is not None
        matrix, result = Buffer("%matrix", size * size, type), Buffer("%result", 0, type)
        if kind[1] == "cholesky":
            side = size + -size % self._width
            work = Buffer("%work", side * side, type)
            self.scratch, self.arguments = work.size, [matrix, result, work]
            self._cholesky(matrix, result, work, side)
        else:
            right = Buffer("%right", size, type)
            self.scratch, self.arguments = 0, [matrix, right, result]
            self._solve(matrix, right, result, kind[2] == "lower", bool(kind[3]))

    def _cholesky(self, matrix: Buffer, result: Buffer, work: Buffer, side: int) -> None:
        """As UᵀU. `work` holds U in panels of a few columns, each of which stays in cache until it is finished."""
        out, type, size, width = self.out, self._type, self._size, self._width

        def place(row: Affine, column: Affine) -> Affine:
            panel = out.integer("divui", column, width)
            return panel * (side * width - width) + row * width + column

        for left in out.loop(0, side, width):
            first, height = left * side, left + width
            for at in self._span(Affine(), height * width, width):
                self._put(work, first + _COLUMN, constant(type, 0), at)
            for column in out.loop(left, out.integer("minsi", height, size)):
                for row in out.loop(0, column + 1):
                    given = Load(type, matrix, column * size + row)
                    self._put(work, first + row * width + column - left, given, Position({}))
            for top in out.loop(0, out.integer("minsi", height, size), _ROWS):
                self._rows(work, first, place(Affine(), top), top, left)
        # A failure spreads to the last pivot. JAX then gives NaN throughout the triangle.
        good = apply("<", constant(type, 0), Load(type, work, place(Affine(size - 1), Affine(size - 1))))
        for row in out.loop(0, size):
            for at in self._span(row, Affine(size), self._lanes):
                self._put(result, row * size + _COLUMN, constant(type, 0), at)
            for column in out.loop(0, row + 1):
                found = apply("select", good, Load(type, work, place(column, row)), constant(type, math.nan))
                self._put(result, row * size + column, found, Position({}))

    def _rows(self, work: Buffer, panel: Affine, corner: Affine, top: Affine, left: Affine) -> None:
        """Finishes a few rows of the `panel` that starts at the column `left`. Their own columns start at `corner`."""
        out, type, width = self.out, self._type, self._width
        vectors = [Position({"column": Affine(n)}, "column", self._lanes) for n in range(0, width, self._lanes)]

        def line(row: Affine) -> Load:
            return Load(type, work, panel + row * width + _COLUMN)

        def above(row: Affine, column: Affine) -> Load:
            return Load(type, work, corner + row * width + column - top)

        cells = [(top + n, at) for n in range(_ROWS) for at in vectors]
        with out.scope():
            sums = [out.vector(line(row), at) for row, at in cells]
            for k in out.fold(Affine(), top, sums, [vectors[0].vector(type)] * len(cells)):
                sums[:] = [self._less(s, above(k, row), line(k), at) for s, (row, at) in zip(sums, cells, strict=True)]
            for total, (row, at) in zip(sums, cells, strict=True):
                out.store(Store(work, line(row).address, line(row)), total, at)
        for row in out.loop(top, top + _ROWS):
            own, pivot = line(row), above(row, row)
            for k in out.loop(top, row):
                self._put(work, own.address, apply("subf", own, apply("mulf", above(k, row), line(k))), *vectors)
            root = Apply(type, "math.sqrt", (pivot,))  # only this panel's own pivots are still squared
            self._put(
                work, own.address, apply("divf", own, apply("select", apply("<", row, left), pivot, root)), *vectors
            )

    def _solve(self, matrix: Buffer, right: Buffer, x: Buffer, lower: bool, transposed: bool) -> None:
        """The matrix is read by rows: each gives its own unknown or, if `transposed`, is taken from all the rest."""
        out, type, size, width = self.out, self._type, self._size, 2 * self._lanes
        for at in self._span(Affine(), Affine(size), width):
            self._put(x, _COLUMN, Load(type, right, _COLUMN), at)
        for turn in out.loop(0, size):
            row = turn if lower else Affine(size - 1) - turn
            start, stop = (Affine(), row) if lower != transposed else (row + 1, Affine(size))
            line, others, own = Load(type, matrix, row * size + _COLUMN), Load(type, x, _COLUMN), Load(type, x, row)
            pivot = Load(type, matrix, row * (size + 1))
            if transposed:
                self._put(x, row, apply("divf", own, pivot), Position({}))
                for at in self._span(start, stop, width):
                    self._put(x, _COLUMN, apply("subf", others, apply("mulf", own, line)), at)
                continue
            with out.scope():
                wide, whole = Position({}, "column", width), out.integer("divui", stop - start, width)
                sums = [out.vector(constant(type, 0), wide)]
                for block in out.fold(Affine(), whole, sums, [wide.vector(type)]):
                    sums[0] = self._less(sums[0], line, others, wide.at({"column": start + block * width}))
                total = f"{sums[0]}, {out.scalar(own)} fastmath<reassoc> : {wide.vector(type)} into {type}"
                one, total = Position({}, "column"), out.emit(f"vector.reduction <add>, {total}")
                sums = [out.emit(f"vector.broadcast {total} : {type} to {one.vector(type)}")]
                for column in out.fold(start + whole * width, stop, sums, [one.vector(type)]):
                    sums[0] = self._less(sums[0], line, others, one.at({"column": column}))
                self._put(x, _COLUMN, apply("divf", others, pivot), one.at({"column": row}).giving({others: sums[0]}))

    def _span(self, start: Affine, stop: Affine, lanes: int) -> Iterator[Position]:
        """Whole vectors of columns, and then single ones."""
        rest = start + self.out.integer("divui", stop - start, lanes) * lanes
        for first, last, step in (start, rest, lanes), (rest, stop, 1):
            yield from (Position({"column": column}, "column", step) for column in self.out.loop(first, last, step))

    def _less(self, total: str, left: Node, right: Node, at: Position) -> str:
        operands = self.out.vector(apply("negf", left), at), self.out.vector(right, at), total
        return self.out.emit(f"vector.fma {', '.join(operands)} : {at.vector(self._type)}")

    def _put(self, buffer: Buffer, address: Affine, value: Node, *places: Position) -> None:
        """It reads at all the places before it writes at any."""
        with self.out.scope():
            for at, vector in [(at, self.out.vector(value, at)) for at in places]:
                self.out.store(Store(buffer, address, value), vector, at)
