"""One entry point for one row, ready to print."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from pinnion.runtime.format import manifest
from pinnion.runtime.format.flat_weights import Layout
from pinnion.runtime.format.slots import input_slot, state_slot, value_slot

from . import _stack
from ._code import Array, Statement, Writer, assignments, nodes, operations
from ._graph import parse
from ._lower import lower
from ._tensor import Stored, Tensor

_SMALL = 400  # operations


@dataclass(frozen=True)
class Argument:
    array: Array  # its name is the user's own
    type: manifest.Array  # of one row, in stored form
    written: bool


@dataclass(frozen=True)
class Routine:
    weights: Array
    arguments: list[Argument]  # the entry point's inputs, and then its outputs
    statements: list[Statement]
    space: dict[Array, Array]  # see `_stack.share`

    @functools.cached_property
    def small(self) -> bool:
        """Whether to insist that it is inlined, so that the host's loop over points can be vectorised."""
        return operations(self.statements) <= _SMALL

    @property
    def locals(self) -> list[Array]:
        return list(dict.fromkeys(self.space.values()))

    @property
    def stack(self) -> int:
        """In bytes."""
        return sum(array.nbytes for array in self.locals)

    def reads(self) -> list[Array]:
        needed = nodes(need for assign in assignments(self.statements) for need in assign.needs())
        return list(dict.fromkeys(node.data[0] for node in needed if node.op == "load"))

    def unused(self) -> list[Array]:
        """What compilers would warn of: arguments that are never touched, and arrays that are never read."""
        read = {self.space.get(array, array) for array in self.reads()}
        given = [argument.array for argument in self.arguments if not (argument.written and argument.array.size)]
        return [array for array in (self.weights, *given, *self.locals) if array not in read]


def translate(text: str, entry: manifest.Entry, function: manifest.Function, layout: Layout) -> Routine:
    block = parse(text)
    weights = Array(layout.dtype, layout.size, "weights")

    def argument(name: str, array: manifest.Array, written: bool) -> Argument:
        return Argument(Array(array.stored.dtype, math.prod(array.stored.shape), name), array.stored, written)

    inputs = {input_slot(name): argument(name, array, False) for name, array in entry.inputs.items()}
    outputs = {value_slot(name): argument(name, array, True) for name, array in entry.outputs.items()}
    places = {state_slot(name): (weights, offset) for name, offset in layout.offsets.items()}
    places |= {slot: (given.array, 0) for slot, given in inputs.items()}
    given: list[Tensor] = [
        Stored(value.shape, value.dtype, *places[slot])
        for slot, value in zip(function.inputs, block.arguments, strict=True)
    ]
    results = [
        Stored(value.shape, value.dtype, outputs[slot].array)
        for slot, value in zip(function.outputs, block.results, strict=True)
    ]

    writer = Writer()
    lower(writer, block, given, results)
    return Routine(weights, [*inputs.values(), *outputs.values()], writer.statements, _stack.share(writer.statements))
