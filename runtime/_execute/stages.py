"""Running an entry point's stages, with the sums over chunks, threads and ranks that lie between them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from pinnion.runtime._devices.interface import Context, Memory, Slots
from pinnion.runtime.format.manifest import Entry, Function, Stage
from pinnion.runtime.format.slots import input_slot, parse_slot
from pinnion.runtime.support.ranks import Ranks

from . import transfer
from .arguments import Given
from .workers import Workers


@dataclass(frozen=True)
class Batch:
    """This rank's inputs to one call."""

    inputs: Mapping[str, Given] = field(default_factory=dict)
    rows: int | None = None
    first_row: int = 0  # among the rows of all ranks


class Stages:
    """Runs one entry point. The state that it is given is never changed: new state comes back among the slots."""

    def __init__(self, workers: Workers, entry: Entry) -> None:
        self._workers, self._entry = workers, entry
        self._module, self._device = workers.module, workers.module.device

    def run(
        self,
        stages: Iterable[Stage],
        state: Mapping[str, Memory],
        batch: Batch,
        ranks: Ranks | None = None,
        into: Slots | None = None,
    ) -> Slots:
        """`into` has memory for outputs of the "once" stages, on a device that queues."""
        slots, module = dict(state), self._module
        for name, given in batch.inputs.items():
            if not (array := self._entry.inputs[name]).rows:
                slots[input_slot(name)] = transfer.whole(self._device, given, array)
        for stage in stages:
            if stage.kind == "once" or (stage.kind == "split" and ranks is None and self.threads(stage) == 1):
                slots |= self.call(module.functions(stage)[0], slots, (0, 1), into)
            else:
                slots |= self._summed(stage, slots, batch, ranks)
        return slots

    def threads(self, stage: Stage) -> int:
        """How many share a stage. That follows from its size and never from a clock, so that results repeat."""
        threads = 1 if stage.kind == "once" else self._workers.threads
        return threads if threads == 1 else min(threads, self._module.functions(stage)[0].workers or threads)

    def call(
        self, function: Function, slots: Mapping[str, Memory], work: tuple[int, int], into: Slots | None = None
    ) -> Slots:
        context = self._module.acquire()
        try:
            return context.call(function, slots, work, into)
        finally:
            self._module.release(context)

    def _summed(self, stage: Stage, slots: Slots, batch: Batch, ranks: Ranks | None) -> Slots:
        module, functions = self._module, self._module.functions(stage)
        threads = self._workers.threads if ranks else self.threads(stage)

        # Each thread's calls, as (function, work, first of this rank's rows).
        if stage.kind == "split":
            before, everyone = ranks.workers if ranks else (0, threads)
            shares = [[(functions[0], (before + part, everyone), 0)] for part in range(threads)]
        elif batch.rows is None:
            shares = [[(functions[0], (1, batch.first_row), 0)]]
        else:
            shares = _chunks(functions, batch.rows, batch.first_row, threads)

        def call(context: Context, function: Function, work: tuple[int, int], start: int) -> Slots:
            rows = {
                input_slot(name): transfer.chunk(self._device, batch.inputs[name], array, function, start, work[0])
                for name, array in self._entry.inputs.items()
                if array.rows
            }
            return context.call(function, slots | rows if rows else slots, work)

        if ranks is None and len(shares) == len(shares[0]) == 1:  # nothing to add
            return self._workers.share(1, lambda context, _: call(context, *shares[0][0]))[0]

        names = [slot for slot in functions[0].outputs if parse_slot(slot).space == "value"]
        arrays = {slot: self._entry.values[parse_slot(slot).name].stored for slot in names}
        like = {slot: (array.shape, array.dtype) for slot, array in arrays.items()}
        on_device = len(shares) == 1 and all(map(module.adds, arrays.values()))
        first: Slots = {}

        def add_on_device(context: Context, part: int) -> Slots:
            first.update(call(context, *shares[part][0]))
            for arguments in shares[part][1:]:
                results = call(context, *arguments)
                for slot, array in arrays.items():
                    module.add(first[slot], results[slot], array)
            return first

        if on_device and shares[0] and ranks is None:
            return self._workers.share(1, add_on_device)[0]

        def read(results: Slots) -> list[np.ndarray]:
            return [self._device.peek(results[slot], *like[slot]) for slot in names]

        def add_share(context: Context, part: int) -> list[np.ndarray]:
            if on_device and shares[part]:
                return read(add_on_device(context, part))
            sums: list[np.ndarray] = []
            for arguments in shares[part]:
                results = call(context, *arguments)
                if part == 0 and not sums:
                    first.update(results)
                sums = _add(sums, read(results))
            return sums

        def add_threads() -> list[np.ndarray]:
            sums: list[np.ndarray] = []
            for share in self._workers.share(len(shares), add_share):
                sums = _add(sums, share)
            return sums or [np.zeros(*shaped) for shaped in like.values()]

        sums = ranks.sum(add_threads, list(like.values())) if ranks else add_threads()
        return first | {slot: self._device.upload(total) for slot, total in zip(names, sums, strict=True)}


def _add(sums: list[np.ndarray], terms: list[np.ndarray]) -> list[np.ndarray]:
    if not (sums and terms):
        return sums or terms
    with np.errstate(all="ignore"):  # NaN and overflow are reported by the step, with the term's name
        return [np.asarray(total + term) for total, term in zip(sums, terms, strict=True)]


def _chunks(
    functions: Sequence[Function], rows: int, first_row: int, threads: int
) -> list[list[tuple[Function, tuple[int, int], int]]]:
    """Cut rows into a run of whole tiles for each thread, and each run into calls."""
    largest = functions[-1]
    share = max(1, -(-rows // (threads * largest.tile))) * largest.tile
    shares = []
    for begin in range(0, rows or 1, share):
        calls = []
        for start in range(begin, end := min(rows, begin + share), largest.rows):
            count = min(largest.rows, end - start)
            calls.append((next(f for f in functions if f.rows >= count), (count, first_row + start), start))
        shares.append(calls)
    return shares
