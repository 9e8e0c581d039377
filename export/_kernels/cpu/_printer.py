"""Writes planned steps as the body of one dispatch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from pinnion.export._kernels.expressions import Kernel, Node
from pinnion.export._kernels.steps import Assign, Block, Call, Copy, Loop, Place

from ._loops import Loops, Machine


class Callee(NamedTuple):
    """The function that does the work of one of IREE's dispatches."""

    name: str
    types: list[str]
    scratch: int = 0  # elements of its result's type, which it takes as one more argument


class Printer:
    def __init__(self, kernels: Mapping[str, Callee], machine: Machine) -> None:
        self.kernels, self.loops = kernels, Loops(Kernel(), machine)
        self.out = self.loops.out
        self.called: set[str] = set()

    def write(self, block: Block) -> None:
        for step in block.steps:
            with self.out.scope():
                if isinstance(step, Loop):
                    self._loop(step)
                elif isinstance(step, Call):
                    self._call(step)
                elif isinstance(step, Assign | Copy) and not step.idle:
                    self.loops.write(step.nest)

    def _loop(self, loop: Loop) -> None:
        def test() -> Node:
            assert isinstance(loop.turns, Place)
            self.write(loop.test)
            return loop.turns.load()

        for _ in self.out.loop(0, loop.turns) if isinstance(loop.turns, int) else self.out.repeat(test):
            self.write(loop.body)

    def _call(self, call: Call) -> None:
        out, function = self.out, self.kernels[call.name]
        values = [out.pointer(a.storage, a.offset) if isinstance(a, Place) else out.scalar(a) for a in call.arguments]
        out.lines.append(f"func.call @{function.name}({', '.join(values)}) : ({', '.join(function.types)}) -> ()")
        self.called.add(function.name)
