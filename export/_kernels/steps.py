"""A function as data: steps over flat storage, in blocks. `planner` makes them, and each device has a printer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from .expressions import Affine, Buffer, Load, Nest, Node, Store, ordered

Access = tuple["Place", bool]  # and whether it is written


@dataclass(eq=False)
class Storage(Buffer):
    """A buffer whose address is still to be chosen."""

    home: Place | Buffer | None = None  # within other storage, or a whole buffer


@dataclass(frozen=True)
class Place:
    """Where a tensor's elements lie, in order."""

    storage: Storage
    size: int
    offset: Affine = field(default_factory=Affine)

    @staticmethod
    def new(type: str, size: int, home: Buffer | None = None) -> Place:
        return Place(Storage("", size, type, home), size)

    @staticmethod
    def reached(access: Load | Store, sizes: Mapping[str, int]) -> Place:
        """All that an access can touch while its counters run over `sizes`."""
        storage, address = access.buffer, access.address
        assert isinstance(storage, Storage)
        if address.nodes:
            return Place(storage, storage.size)
        spans = [factor * (sizes[str(counter)] - 1) for counter, factor in address.terms]
        return Place(storage, sum(map(abs, spans)) + 1, Affine(address.constant + sum(min(s, 0) for s in spans)))

    def part(self, offset: Affine, size: int) -> Place:
        return Place(self.storage, size, self.offset + offset)

    def load(self, index: Affine | int = 0) -> Load:
        return Load(self.storage.type, self.storage, self.offset + index)

    def store(self, index: Affine | int, value: Node) -> Store:
        return Store(self.storage, self.offset + index, value)

    @property
    def root(self) -> Place:
        """The same elements, in the outermost storage."""
        home = self.storage.home
        return home.part(self.offset, self.size).root if isinstance(home, Place) else self

    def overlaps(self, other: Place) -> bool:
        a, b = self.root, other.root
        if a.storage is not b.storage:
            return False
        apart = a.offset - b.offset
        return bool(apart.terms or -a.size < apart.constant < b.size)


@dataclass(eq=False)
class Block:
    steps: list[Step] = field(default_factory=list)
    owned: list[Storage] = field(default_factory=list)  # scratch that lives within one pass through the block

    def new(self, type: str, size: int) -> Place:
        place = Place.new(type, size)
        self.owned.append(place.storage)
        return place

    def copy(self, source: Place, target: Place) -> None:
        self.steps.append(Copy(source, target))

    def fill(self, target: Place, value: Node) -> None:
        """`value` may depend on the counter `ELEMENT`."""
        self.steps.append(Assign(Nest({"element": target.size}, (target.store(ELEMENT, value),))))

    def nested(self) -> Iterator[Block]:
        """This block, and every one within it."""
        yield self
        for step in self.steps:
            for inner in step.blocks:
                yield from inner.nested()


ELEMENT = Affine.of("element")


class Step:
    def accesses(self) -> Iterable[Access]:
        """Each place that it or its blocks touch."""
        return (access for block in self.blocks for step in block.steps for access in step.accesses())

    @property
    def blocks(self) -> list[Block]:
        return []

    @property
    def idle(self) -> bool:
        return False

    @property
    def in_place(self) -> bool:
        """Whether it is sure to read an element that it writes only to compute that same element."""
        return False


@dataclass(eq=False)
class Copy(Step):
    source: Place
    target: Place

    def accesses(self) -> Iterable[Access]:
        return [] if self.idle else _touched([self.source], [self.target])

    @property
    def idle(self) -> bool:
        return self.source.root == self.target.root

    @property
    def nest(self) -> Nest:
        return Nest({"element": self.source.size}, (self.target.store(ELEMENT, self.source.load(ELEMENT)),))


@dataclass(eq=False)
class Assign(Step):
    nest: Nest

    def accesses(self) -> Iterable[Access]:
        return ((place, isinstance(access, Store)) for access, place in self._reached)

    @cached_property
    def _reached(self) -> list[tuple[Load | Store, Place]]:
        nest = self.nest
        sizes = {**nest.sizes, **(nest.reduce.sizes if nest.reduce else {})}
        accesses: list[Load | Store] = [*(node for node in nest.nodes if isinstance(node, Load)), *nest.stores]
        return [(access, Place.reached(access, sizes)) for access in accesses]

    @property
    def in_place(self) -> bool:
        return all(apart == Affine() for apart in self.rereads)

    @property
    def rereads(self) -> list[Affine]:
        """How far each load is from each store that may touch the same memory."""
        return [load - store for load, store in self.meetings(self, Load, Store)]

    def meetings(self, other: Assign, mine: type, theirs: type) -> list[tuple[Affine, Affine]]:
        """The addresses of each of its accesses of one kind, and each of `other`'s, that may touch the same memory."""

        def address(access: Load | Store, place: Place) -> Affine:
            return Place(place.storage, 1, access.address).root.offset

        own = [pair for pair in self._reached if isinstance(pair[0], mine)]
        others = [pair for pair in other._reached if isinstance(pair[0], theirs)]
        return [(address(*a), address(*b)) for a in own for b in others if a[1].overlaps(b[1])]


@dataclass(eq=False)
class Call(Step):
    """One of IREE's dispatches, or a function that was left undefined. Its results are among its arguments."""

    name: str
    arguments: list[Place | Node]
    reads: list[Place]
    writes: list[Place]

    def accesses(self) -> Iterable[Access]:
        return _touched(
            self.reads, self.writes, [argument for argument in self.arguments if isinstance(argument, Node)]
        )


@dataclass(eq=False)
class Loop(Step):
    """`body`, so many `turns`; or else `test` and then `body`, for as long as `test` leaves that condition true."""

    test: Block
    turns: int | Place
    body: Block

    def accesses(self) -> Iterable[Access]:
        return [*([(self.turns, False)] if isinstance(self.turns, Place) else []), *super().accesses()]

    @property
    def blocks(self) -> list[Block]:
        return [self.test, self.body]


def _touched(reads: list[Place], writes: list[Place], scalars: Iterable[Node] = ()) -> list[Access]:
    """With what the scalars, and the places' offsets, are computed from."""
    nodes = ordered([*scalars, *(node for place in (*reads, *writes) for node in place.offset.nodes)])
    reads = [*reads, *(Place.reached(node, {}) for node in nodes if isinstance(node, Load))]
    return [*((place, False) for place in reads), *((place, True) for place in writes)]
