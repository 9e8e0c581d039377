"""One function as launches, prepared so that a call only writes its addresses into a table and queues them."""

from __future__ import annotations

import ctypes
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from ctypes import addressof, c_int32, c_uint, c_uint64, c_void_p
from typing import Any, NamedTuple

from pinnion.runtime.format.launches import Launch, Repeat, Schedule
from pinnion.runtime.format.manifest import WORK, Array, Function

from .gpu import Gpu, Span
from .interface import ALIGNMENT
from .pool import rounded

_address = operator.itemgetter(0)


class Outputs:
    """Memory for a function's outputs, as parts of one block."""

    def __init__(self, gpu: Gpu, function: Function, arrays: Mapping[str, Array]) -> None:
        self._gpu, self._slots = gpu, function.outputs
        self.nbytes = [arrays[slot].nbytes * (function.rows if arrays[slot].rows else 1) for slot in self._slots]
        padded = (-(-max(nbytes, 1) // ALIGNMENT) * ALIGNMENT for nbytes in self.nbytes)
        *self._starts, end = itertools.accumulate(padded, initial=0)
        self._size = rounded(end)

    def __call__(self, into: dict[str, Span] | None) -> dict[str, Span]:
        """In the function's order. Those that are in `into` are taken from there."""
        if into and len(into) >= len(self._slots) and all(slot in into for slot in self._slots):
            return {slot: into[slot] for slot in self._slots}
        block = self._gpu.block(self._size)
        base = block.address
        outputs = {slot: (base + start, block) for slot, start in zip(self._slots, self._starts, strict=False)}
        for slot in into or ():
            if slot in outputs:
                outputs[slot] = into[slot]  # type: ignore[index]
        return outputs


class _Loop(NamedTuple):
    test: list[Any]
    condition: int
    body: list[Any]
    turns: int | None


class Launches:
    """Steps over one table of addresses. The driver reads a launch's arguments as it is queued."""

    def __init__(
        self, gpu: Gpu, steps: Sequence[Launch | Repeat], places: int, kernel: Callable[[str], c_void_p]
    ) -> None:
        self._gpu, self._kernel = gpu, kernel
        self.table: Any = (c_uint64 * places)()
        self.work: Any = (c_int32 * 2)()
        self.steps = self._prepared(steps)

    def _prepared(self, steps: Sequence[Launch | Repeat]) -> list[Any]:
        return [
            self._arguments(step)
            if isinstance(step, Launch)
            else _Loop(self._prepared(step.test), step.condition, self._prepared(step.body), step.turns)
            for step in steps
        ]

    def _arguments(self, launch: Launch) -> tuple[Any, ...]:
        places = [addressof(self.table) + ctypes.sizeof(c_uint64) * place for place in launch.buffers]
        places += [addressof(self.work), addressof(self.work) + ctypes.sizeof(c_int32)]
        sizes = map(c_uint, (launch.blocks, 1, 1, launch.threads, 1, 1, launch.shared))
        return self._kernel(launch.kernel), *sizes, self._gpu.stream, (c_void_p * len(places))(*places), None

    def set_blocks(self, blocks: int) -> None:
        """Of the last launch."""
        self.steps[-1][1].value = blocks

    def queue(self, steps: list[Any], scratch: Span | None = None) -> None:
        launch = self._gpu.driver.launch
        for step in steps:
            if type(step) is tuple:
                if status := launch(*step):
                    raise self._gpu.driver.failure(status, "a launch")
            elif step.turns is not None:
                for _ in range(step.turns):
                    self.queue(step.body, scratch)
            else:
                assert scratch is not None
                self.queue(step.test, scratch)
                while self._gpu.peek((scratch[0] + step.condition, scratch[1]), (), "uint8"):
                    self.queue(step.body + step.test, scratch)


class Scheduled:
    """A function that runs on pinnion's kernels."""

    def __init__(
        self,
        gpu: Gpu,
        function: Function,
        arrays: Mapping[str, Array],
        schedule: Schedule,
        kernel: Callable[[str], c_void_p],
        scratch: Span,
        constants: Span,
        any_rows: bool,
    ) -> None:
        self._outputs = Outputs(gpu, function, arrays)
        self._work_at = function.inputs.index(WORK) if WORK in function.inputs else None
        self._inputs = tuple(slot for slot in function.inputs if slot != WORK)
        self._count = len(function.inputs) + len(function.outputs)
        self._launches = Launches(gpu, schedule.steps, self._count + 2, kernel)
        self._launches.table[self._count :] = [scratch[0], constants[0]]
        self._scratch = scratch
        self._tile = function.rows if any_rows else 0
        self._most_blocks = next((step.blocks for step in reversed(schedule.steps) if isinstance(step, Launch)), 0)

    def __call__(
        self, slots: Mapping[str, Span], work: tuple[int, int], into: dict[str, Span] | None
    ) -> dict[str, Span]:
        launches, outputs = self._launches, self._outputs(into)
        addresses = [slots[slot][0] for slot in self._inputs]
        if self._work_at is not None:
            addresses.insert(self._work_at, 0)
        addresses += map(_address, outputs.values())
        launches.table[: self._count] = addresses
        launches.work[:] = work
        if self._tile:
            launches.set_blocks(min(-(-work[0] // self._tile), self._most_blocks))
        launches.queue(launches.steps, self._scratch)
        return outputs
