"""Memory for a run of operations: each result starts in storage of its own, and needless copies are then removed."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from .expressions import BYTES
from .steps import Block, Copy, Place, Storage

ALIGNMENT = 64

Spans = dict[Storage, tuple[int, int]]  # the times of the first and the last use


class _Access(NamedTuple):
    time: int
    place: Place
    writes: bool


def _accesses(block: Block) -> defaultdict[Storage, list[_Access]]:
    found = defaultdict(list)
    for time, step in enumerate(block.steps):
        for place, writes in step.accesses():
            found[place.root.storage].append(_Access(time, place, writes))
    return found


def remove_copies(block: Block) -> None:
    """Moves the source of a copy into its target, wherever no step can tell the difference."""
    for step in block.steps:
        for inner in step.blocks:
            remove_copies(inner)
    accesses, owned = _accesses(block), set(block.owned)
    copies = [(time, step) for time, step in enumerate(block.steps) if isinstance(step, Copy)]
    # Whole tensors go first: until they have, a chain of updates seems to touch the parts that are still to come.
    for time, copy in sorted(copies, key=lambda c: (c[1].target.size < c[1].target.storage.size, -c[0])):
        source, target = copy.source.root, copy.target.root
        storage = source.storage
        if storage not in owned or storage is target.storage or source.size < storage.size or target.offset.terms:
            continue
        own, others = accesses[storage], [a for a in accesses[target.storage] if a.place.overlaps(target)]
        first, last = min(a.time for a in own), max(a.time for a in own)
        storage.home = target
        clashes = [a for a in others if first <= a.time < time or (time < a.time <= last and a.writes)]
        clashes += [a for a in own if a.writes and a.time > time]
        if block.steps[first].in_place:  # as in `total += term`
            clashes = [a for a in clashes if a.time != first or a.writes]
        if not all(block.steps[a.time].idle for a in clashes):
            storage.home = None
        else:
            accesses[target.storage] += accesses.pop(storage)
    block.steps = [step for step in block.steps if not step.idle]


def lay_out(spans: Spans, limit: float = math.inf) -> tuple[dict[Storage, int], int]:
    """A byte offset for scratch, shared between tensors that are never alive together, and the bytes in all.

    If not all of it fits within `limit` bytes, what lives longest is left out.
    """
    offsets, size = _fit(spans, sorted(spans, key=lambda storage: -storage.size * BYTES[storage.type]), limit)
    if len(offsets) < len(spans):
        return _fit(spans, sorted(spans, key=lambda storage: spans[storage][1] - spans[storage][0]), limit)
    return offsets, size


def _fit(spans: Spans, order: list[Storage], limit: float) -> tuple[dict[Storage, int], int]:
    offsets: dict[Storage, int] = {}
    ends: dict[Storage, int] = {}
    for storage in order:
        (first, last), size = spans[storage], storage.size * BYTES[storage.type]
        alive = [(offsets[s], ends[s]) for s in offsets if spans[s][0] <= last and first <= spans[s][1]]
        offset = first_fit(size, alive)
        if offset + size <= limit:
            offsets[storage], ends[storage] = offset, offset + size + -size % ALIGNMENT
    return offsets, max(ends.values(), default=0)


def first_fit(size: int, taken: Iterable[tuple[int, int]]) -> int:
    """The lowest offset at which `size` bytes overlap none of the ranges (start, end) that are `taken`."""
    offset = 0
    for start, end in sorted(taken):
        if offset + size <= start:
            break
        offset = max(offset, end)
    return offset


def lifetimes(block: Block) -> Spans:
    """Those of all the scratch that `block`, or a block within it, owns."""
    spans: Spans = {}
    _lifetimes(block, 0, spans)
    return spans


def _lifetimes(block: Block, time: int, spans: Spans) -> int:
    """Numbers the steps from `time`. What a step's blocks use from outside lives through the whole step."""
    owned = set(block.owned)
    for step in block.steps:
        start = time
        for inner in step.blocks:
            time = _lifetimes(inner, time, spans)
        for place, _ in step.accesses():
            if (storage := place.root.storage) in owned:
                spans[storage] = spans.get(storage, (start, time))[0], time
        time += 1
    return time
