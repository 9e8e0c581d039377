"""Memory for a run of operations: each result starts in storage of its own, and needless copies are then removed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from .expressions import BYTES, Affine, Buffer

_ALIGNMENT = 64


@dataclass(eq=False)
class Storage:
    type: str
    size: int
    home: Place | Buffer | None = None  # within other storage, or a whole buffer; None for scratch not yet laid out


@dataclass(frozen=True)
class Place:
    """Where a tensor's elements lie, in order."""

    storage: Storage
    size: int
    offset: Affine = field(default_factory=Affine)

    @staticmethod
    def new(type: str, size: int, home: Buffer | None = None) -> Place:
        return Place(Storage(type, size, home), size)

    def part(self, offset: Affine, size: int) -> Place:
        return Place(self.storage, size, self.offset + offset)

    @property
    def root(self) -> Place:
        """The same elements, in the outermost storage."""
        home = self.storage.home
        return home.part(self.offset, self.size).root if isinstance(home, Place) else self

    def overlaps(self, other: Place) -> bool:
        a, b = self.root, other.root
        apart = a.offset - b.offset
        return a.storage is b.storage and bool(apart.terms or -a.size < apart.constant < b.size)


@dataclass(eq=False)
class Step:
    """One operation. `write` emits it, once all places are settled. A step without one is a copy."""

    reads: list[Place]
    writes: list[Place]
    write: Callable[[], None] | None = None
    blocks: list[Block] = field(default_factory=list)

    @property
    def idle(self) -> bool:
        return self.write is None and self.reads[0].root == self.writes[0].root

    def accesses(self) -> Iterator[tuple[Place, bool]]:
        """Each place that it or its blocks touch, and whether by writing."""
        if not self.idle:
            yield from ((place, False) for place in self.reads)
            yield from ((place, True) for place in self.writes)
        for block in self.blocks:
            for step in block.steps:
                yield from step.accesses()


@dataclass(eq=False)
class Block:
    steps: list[Step] = field(default_factory=list)
    owned: list[Storage] = field(default_factory=list)  # scratch that lives within one pass through the block

    def new(self, type: str, size: int) -> Place:
        place = Place.new(type, size)
        self.owned.append(place.storage)
        return place

    def copy(self, source: Place, target: Place) -> None:
        self.steps.append(Step([source], [target]))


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
    copies = [(time, step) for time, step in enumerate(block.steps) if step.write is None]
    # Whole tensors go first: until they have, a chain of updates seems to touch the parts that are still to come.
    for time, copy in sorted(copies, key=lambda c: (c[1].writes[0].size < c[1].writes[0].storage.size, -c[0])):
        source, target = copy.reads[0].root, copy.writes[0].root
        storage = source.storage
        if storage not in owned or storage is target.storage or source.size < storage.size or target.offset.terms:
            continue
        own, others = accesses[storage], [a for a in accesses[target.storage] if a.place.overlaps(target)]
        first, last = min(a.time for a in own), max(a.time for a in own)
        storage.home = target
        clashes = [a for a in others if first <= a.time < time or (time < a.time <= last and a.writes)]
        clashes += [a for a in own if a.writes and a.time > time]
        if not all(block.steps[a.time].idle for a in clashes):
            storage.home = None
        else:
            accesses[target.storage] += accesses.pop(storage)
    block.steps = [step for step in block.steps if not step.idle]


def lay_out(block: Block) -> tuple[dict[Storage, int], int]:
    """A byte offset for all scratch, shared between tensors that are never alive together, and the bytes in all."""
    spans: dict[Storage, tuple[int, int]] = {}
    _lifetimes(block, 0, spans)
    offsets: dict[Storage, int] = {}
    ends: dict[Storage, int] = {}
    for storage in sorted(spans, key=lambda storage: -storage.size * BYTES[storage.type]):
        (first, last), size, offset = spans[storage], storage.size * BYTES[storage.type], 0
        alive = [(offsets[s], ends[s]) for s in offsets if spans[s][0] <= last and first <= spans[s][1]]
        for start, end in sorted(alive):
            if offset + size <= start:
                break
            offset = max(offset, end)
        offsets[storage], ends[storage] = offset, offset + size + -size % _ALIGNMENT
    return offsets, max(ends.values(), default=0)


def _lifetimes(block: Block, time: int, spans: dict[Storage, tuple[int, int]]) -> int:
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
