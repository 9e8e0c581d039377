"""A dispatch as loop nests over scalar expressions: what `reader` makes and each device's printer writes out."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

BYTES = {"f32": 4, "f64": 8, "i1": 1, "i8": 1, "i16": 2, "i32": 4, "i64": 8, "index": 8}
_PREDICATES = {"<": (2, 4), ">=": (5, 3)}  # MLIR's, for signed integers and for reals that are not NaN


class Unsupported(Exception):
    """The dispatch, or the function, is left to IREE's own code generation. The message says what it has."""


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


@dataclass(eq=False)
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

    @property
    def results(self) -> int:
        return math.prod(self.sizes.values())

    @property
    def terms(self) -> int:
        """In each result."""
        return math.prod(self.reduce.sizes.values()) if self.reduce else 1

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
    scratch: dict[Buffer, bytes | None] = field(
        default_factory=dict
    )  # with its contents, if it is a table of constants
    nests: list[Nest] = field(default_factory=list)

    @cached_property
    def slice(self) -> tuple[int, int] | None:
        """If its one result is just a run of an argument's elements: which argument, and where the run starts."""
        if len(self.nests) == 1 and len(self.nests[0].stores) == 1:
            sizes, (store,) = self.nests[0].sizes, self.nests[0].stores
            load, whole = store.value, row_major(sizes.values(), map(Affine.of, sizes))
            fills = store.address - whole == Affine() and math.prod(sizes.values()) == store.buffer.size
            if fills and isinstance(load, Load) and load.buffer in self.arguments and not (load.address - whole).terms:
                return self.arguments.index(load.buffer), load.address.constant
        return None

    def allocate(self, size: int, type: str, contents: bytes | None = None) -> Buffer:
        if type == "index":
            raise Unsupported("an array of indices")
        buffer = Buffer(f"%scratch{len(self.scratch)}", size, type)
        self.scratch[buffer] = contents
        return buffer


class Rewriter:
    """Makes expressions again with other counters, nodes and buffers. A buffer becomes another from some offset on."""

    def __init__(
        self,
        counters: Mapping[str, Affine] | None = None,
        nodes: Mapping[Node, Node] | None = None,
        buffers: Mapping[Buffer, tuple[Buffer, Affine]] | None = None,
    ) -> None:
        self._counters, self._nodes, self._buffers = counters or {}, dict(nodes or {}), buffers or {}

    def nest(self, nest: Nest) -> Nest:
        return Nest(nest.sizes, tuple(Store(*self._located(store), self.node(store.value)) for store in nest.stores))

    def node(self, root: Node) -> Node:
        if root not in self._nodes:
            for node in ordered([root], self._nodes):
                self._nodes[node] = self._again(node)
        return self._nodes[root]

    def _again(self, node: Node) -> Node:
        if isinstance(node, Load):
            return Load(node.type, *self._located(node))
        if isinstance(node, Counter):
            return Counter(node.type, self._affine(node.value))
        if isinstance(node, Apply):
            return replace(node, operands=tuple(map(self.node, node.operands)))
        if isinstance(node, Partial):
            moved = (Counter("index", self._affine(Affine.of(counter))).counters for counter in node.over)
            return Partial(node.type, frozenset().union(*moved))
        if isinstance(node, Reduce):
            initial, partial, update = map(self.node, (node.initial, node.partial, node.update))
            assert isinstance(partial, Partial)
            return Reduce(node.type, node.sizes, initial, partial, update)
        return node

    def _located(self, access: Load | Store) -> tuple[Buffer, Affine]:
        buffer, offset = self._buffers.get(access.buffer, (access.buffer, Affine()))
        return buffer, offset + self._affine(access.address)

    def _affine(self, affine: Affine) -> Affine:
        moved = (
            (self._counters.get(v, Affine.of(v)) if isinstance(v, str) else Affine.of(self.node(v))) * factor
            for v, factor in affine.terms
        )
        return sum(moved, Affine(affine.constant))


def constant(type: str, value: float) -> Node:
    """A whole number, or NaN."""
    if type == "index":
        return Counter(type, Affine(int(value)))
    text = f"0x7FF8{'00' * (BYTES[type] - 2)}" if math.isnan(value) else float(value) if type[0] == "f" else int(value)
    return Apply(type, "arith.constant", (), f"value = {text} : {type}")


def apply(name: str, *operands: Node | Affine | int) -> Node:
    """An `arith` operation whose result has the type of its last operand; or a comparison, "<" or ">="."""
    nodes = tuple(x if isinstance(x, Node) else Counter("index", Affine() + x) for x in operands)
    if name in _PREDICATES:
        real = nodes[0].type[0] == "f"
        return Apply(
            "i1", "arith.cmpf" if real else "arith.cmpi", nodes, f"predicate = {_PREDICATES[name][real]} : i64"
        )
    return Apply(nodes[-1].type, f"arith.{name}", nodes)


def cast(node: Node, type: str) -> Node:
    """To or from `index`."""
    return node if node.type == type else Apply(type, "arith.index_cast", (node,))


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
