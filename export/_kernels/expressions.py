"""A dispatch as loop nests over scalar expressions: what `_reader` makes and `_loops` writes out."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

BYTES = {"f32": 4, "f64": 8, "i1": 1, "i8": 1, "i16": 2, "i32": 4, "i64": 8, "index": 8}


class Unsupported(Exception):
    """The dispatch is left to IREE's own code generation."""


@dataclass(frozen=True)
class Affine:
    """An integer: a constant plus multiples of variables, which are loop counters (by name) or expressions."""

    constant: int = 0
    terms: tuple[tuple[str | Node, int], ...] = ()

    @staticmethod
    def of(variable: str | Node) -> Affine:
        return variable.value if isinstance(variable, Counter) else Affine(0, ((variable, 1),))

    def __add__(self, other: Affine | int) -> Affine:
        other = Affine(other) if isinstance(other, int) else other
        terms = dict(self.terms)
        for variable, factor in other.terms:
            terms[variable] = terms.get(variable, 0) + factor
        return Affine(self.constant + other.constant, tuple(term for term in terms.items() if term[1]))

    def __mul__(self, factor: int) -> Affine:
        return Affine(self.constant * factor, tuple((v, c * factor) for v, c in self.terms if factor))

    def __sub__(self, other: Affine) -> Affine:
        return self + other * -1

    def stride(self, counter: str) -> int | None:
        """The change for each step of `counter`, or None when it has no fixed one."""
        if any(counter in node.counters for node in self.nodes):
            return None
        return dict(self.terms).get(counter, 0)

    @property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(variable for variable, _ in self.terms if isinstance(variable, Node))


@dataclass(frozen=True)
class Buffer:
    """A flat array: one of the dispatch's bindings, or scratch on the stack."""

    name: str
    size: int
    type: str

    @property
    def stored(self) -> str:
        return "i8" if self.type == "i1" else self.type


@dataclass(eq=False)
class Node:
    """One scalar for each value of the loop counters that it depends on."""

    type: str

    def __post_init__(self) -> None:
        own = {v for affine in self.affines for v, _ in affine.terms if isinstance(v, str)}
        self.counters: frozenset[str] = frozenset(own).union(*(child.counters for child in self.children))

    @property
    def affines(self) -> tuple[Affine, ...]:
        return ()

    @property
    def children(self) -> tuple[Node, ...]:
        return tuple(node for affine in self.affines for node in affine.nodes)


@dataclass(eq=False)
class Argument(Node):
    name: str


@dataclass(eq=False)
class Counter(Node):
    value: Affine

    @property
    def affines(self) -> tuple[Affine, ...]:
        return (self.value,)


@dataclass(eq=False)
class Load(Node):
    buffer: Buffer
    address: Affine

    @property
    def affines(self) -> tuple[Affine, ...]:
        return (self.address,)


@dataclass(eq=False)
class Apply(Node):
    """An elementwise MLIR operation."""

    name: str
    operands: tuple[Node, ...] = ()
    attributes: str = ""

    @property
    def children(self) -> tuple[Node, ...]:
        return self.operands


@dataclass(eq=False)
class Partial(Node):
    """Within a `Reduce`, its result so far."""

    over: frozenset[str]

    def __post_init__(self) -> None:
        self.counters = self.over


@dataclass(eq=False)
class Reduce(Node):
    """`partial` starts as `initial` and becomes `update` for each value of the counters in `sizes`, in order."""

    sizes: Mapping[str, int]
    initial: Node
    partial: Partial
    update: Node

    def __post_init__(self) -> None:
        self.counters = self.partial.counters - set(self.sizes)

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.initial, self.update)

    @cached_property
    def factors(self) -> tuple[Node, ...]:
        """The two factors, if this is a sum of products of floats."""
        update = self.update
        if isinstance(update, Apply) and update.name == "arith.addf" and self.partial in update.operands:
            product = update.operands[update.operands[0] is self.partial]
            if isinstance(product, Apply) and product.name == "arith.mulf":
                return product.operands
        return ()


@dataclass(frozen=True)
class Store:
    buffer: Buffer
    address: Affine
    value: Node


@dataclass(frozen=True)
class Nest:
    """Stores for every value of some independent counters, outermost first. They share at most one `Reduce`."""

    sizes: Mapping[str, int]
    stores: tuple[Store, ...]

    @cached_property
    def nodes(self) -> list[Node]:
        addresses = (node for store in self.stores for node in store.address.nodes)
        return ordered([*addresses, *(store.value for store in self.stores)])

    @cached_property
    def reduce(self) -> Reduce | None:
        return next((node for node in self.nodes if isinstance(node, Reduce)), None)

    @cached_property
    def affines(self) -> list[Affine]:
        return [store.address for store in self.stores] + [affine for node in self.nodes for affine in node.affines]

    @cached_property
    def in_place(self) -> bool:
        """Whether it reads a buffer that it writes."""
        return any(isinstance(node, Load) and node.buffer == s.buffer for node in self.nodes for s in self.stores)

    def merged(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """`sizes` with neighbouring loops made one where every address allows it. A counter left out stays at zero."""
        loops: dict[str, int] = {}
        for counter, size in sizes.items():
            outer = next(reversed(loops), None)
            if outer and all(dict(a.terms).get(outer, 0) == dict(a.terms).get(counter, 0) * size for a in self.affines):
                size *= loops.pop(outer)
            loops[counter] = size
        return loops


@dataclass
class Kernel:
    """A dispatch: nests to run in order."""

    arguments: list[Buffer | Argument] = field(default_factory=list)
    scratch: dict[Buffer, str | None] = field(default_factory=dict)  # with its contents, if it is a table of constants
    nests: list[Nest] = field(default_factory=list)

    def allocate(self, size: int, type: str, contents: str | None = None) -> Buffer:
        if type == "index":
            raise Unsupported
        buffer = Buffer(f"%scratch{len(self.scratch)}", size, type)
        self.scratch[buffer] = contents
        return buffer


def ordered(roots: Iterable[Node], known: Iterable[Node] = ()) -> list[Node]:
    """All that `roots` depend on, operands first, without `known` and what lies only behind them."""
    seen, order = set(known), []
    pending = [(node, False) for node in reversed(list(roots))]
    while pending:
        node, ready = pending.pop()
        if ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            pending += [(node, True), *((child, False) for child in reversed(node.children))]
    return order


def row_major(shape: Iterable[int], index: Iterable[Affine]) -> Affine:
    sizes = list(shape)
    return sum((at * math.prod(sizes[axis + 1 :]) for axis, at in enumerate(index)), Affine())
