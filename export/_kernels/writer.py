"""Writes expressions as MLIR vector operations, each once where it is in scope."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from .expressions import BYTES, Affine, Apply, Argument, Buffer, Counter, Load, Node, Store, ordered
from .steps import Place, Storage


@dataclass(frozen=True)
class Position:
    """Where expressions are evaluated: at these counters, in `lanes` neighbouring values of the counter `along`."""

    counters: Mapping[str, Affine]
    along: str = ""
    lanes: int = 1
    given: Mapping[Node, str | Node] = field(default_factory=dict)  # the vector that holds a node, or its stand-in
    picked: tuple[int, int] | None = None  # for one lane of a wider position: which, and of how many

    def at(self, counters: Mapping[str, Affine]) -> Position:
        return replace(self, counters={**self.counters, **counters})

    def giving(self, given: Mapping[Any, str | Node]) -> Position:
        return replace(self, given={**self.given, **given})

    def lane(self, lane: int) -> Position:
        return replace(
            self.at({self.along: self.counters[self.along] + lane}),
            along="",
            lanes=1,
            picked=self.picked or (lane, self.lanes),
        )

    def vector(self, type: str) -> str:
        return f"vector<{self.lanes}x{type}>"


class Writer:
    _COUNTER_TYPE = ""  # `index`

    def __init__(self, prefix: str = "%v") -> None:
        self.lines: list[str] = []
        self.homes: dict[Storage, tuple[Buffer, Affine]] = {}  # where scratch has been laid out
        self._names = (f"{prefix}{number}" for number in itertools.count())
        self._known: ChainMap[Any, Any] = ChainMap()

    def emit(self, text: str) -> str:
        """The name of an operation's result. Within one `scope`, memory that is read must not have changed."""
        if text not in self._known:
            self._known[text] = name = next(self._names)
            self.lines.append(f"{name} = {text}")
        return self._known[text]

    @contextmanager
    def scope(self) -> Iterator[None]:
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents

    def loop(self, start: Affine | int, stop: Affine | int, step: int = 1) -> Iterator[Affine]:
        """Yields the counter once, for the loop's body to be written."""
        start, stop = Affine() + start, Affine() + stop
        span = stop - start
        if span.terms or span.constant > step:
            counter = next(self._names)
            self.lines.append(f"scf.for {counter} = {self._range(start, stop, step)}{self._COUNTER_TYPE} {{")
            with self.scope():
                yield Affine.of(counter)
            self.lines.append("}")
        elif span.constant > 0:
            with self.scope():
                yield start

    def loops(self, sizes: Mapping[str, int]) -> Iterator[dict[str, Affine]]:
        if not sizes:
            yield {}
            return
        (name, size), *inner = sizes.items()
        for counter in self.loop(0, size):
            for counters in self.loops(dict(inner)):
                yield {name: counter, **counters}

    def blocks(self, size: int, step: int) -> Iterator[tuple[Affine, int]]:
        """The start and length of the whole blocks of a range, and then of what is left."""
        whole = size - size % step
        yield from ((start, step) for start in self.loop(0, whole, step))
        yield from ((start, size - whole) for start in self.loop(whole, size, step))

    def fold(self, start: Affine, stop: Affine, values: list[str], types: Sequence[str]) -> Iterator[Affine]:
        """A loop that carries `values`: its body replaces them, and afterwards they are its results."""
        counter, results = next(self._names), [next(self._names) for _ in values]
        carried = [next(self._names) for _ in values]
        pairs = ", ".join(f"{inside} = {before}" for inside, before in zip(carried, values, strict=True))
        header = f"scf.for {counter} = {self._range(start, stop, 1)} iter_args({pairs}) -> ({', '.join(types)})"
        self.lines.append(f"{', '.join(results)} = {header}{self._COUNTER_TYPE} {{")
        values[:] = carried
        with self.scope():
            yield Affine.of(counter)
        self.lines += [f"scf.yield {', '.join(values)} : {', '.join(types)}", "}"]
        values[:] = results

    def repeat(self, test: Callable[[], Node]) -> Iterator[None]:
        """Yields once, for the body of a while loop. `test` writes what comes before each turn, and gives a Boolean."""
        self.lines.append("scf.while : () -> () {")
        with self.scope():
            self.lines += [f"scf.condition({self.scalar(test())})", "} do {"]
        with self.scope():
            yield
        self.lines.append("scf.yield }")

    def _range(self, start: Affine, stop: Affine, step: int) -> str:
        return f"{self.index(start)} to {self.index(stop)} step {self.index(Affine(step))}"

    def integer(self, operation: str, left: Affine, right: Affine | int) -> Affine:
        """An `arith` operation that is not affine, such as a minimum."""
        return Affine.of(self.emit(f"arith.{operation} {self.index(left)}, {self.index(Affine() + right)} : index"))

    def index(self, affine: Affine) -> str:
        """A value for `affine`, whose variables are the names of values."""
        parts = [
            name if factor == 1 else self.emit(f"arith.muli {name}, {self.index(Affine(factor))} : index")
            for name, factor in affine.terms
        ]
        if affine.constant or not parts:
            parts.append(self.emit(f"arith.constant {affine.constant} : index"))
        total = str(parts[0])
        for part in parts[1:]:
            total = self.emit(f"arith.addi {total}, {part} : index")
        return total

    def resolve(self, affine: Affine, at: Position) -> Affine:
        """`affine` in terms of the names of values, in the first lane."""
        total = Affine(affine.constant)
        for variable, factor in affine.terms:
            if isinstance(variable, Node):
                total += Affine.of(self.value(variable, at)) * factor
            else:  # a counter that the position lacks was merged into another
                total += (Affine.of(variable) if variable[0] == "%" else at.counters.get(variable, Affine())) * factor
        return total

    def prepare(self, nodes: Iterable[Node], at: Position) -> None:
        """Writes what `nodes` depend on, operands first, so that a long chain needs no deep recursion."""
        for node in ordered(nodes, at.given):
            self.value(node, at)

    def scalar(self, node: Node, at: Position | None = None) -> str:
        at = at or Position({})
        self.prepare([node], at)
        return self.value(node, at)

    def vector(self, node: Node, at: Position) -> str:
        """`node` in every lane."""
        value = self.value(node, at)
        if self._varies(node, at):
            return value
        return self.emit(f"vector.broadcast {value} : {node.type} to {at.vector(node.type)}")

    def value(self, node: Node, at: Position) -> str:
        """`node` as a vector if it differs between lanes, else as a scalar."""
        given = at.given.get(node)
        if isinstance(given, Node):
            return self.value(given, at)
        if given and not self._varies(node, at):
            lane, lanes = at.picked or (0, at.lanes)
            return self.emit(f"vector.extract {given}[{lane}] : {node.type} from vector<{lanes}x{node.type}>")
        if given:
            return given
        place = frozenset((name, at.counters.get(name)) for name in node.counters)
        key = node, place, (at.along, at.lanes) if self._varies(node, at) else None
        if key not in self._known:
            self._known[key] = self._value(node, at)
        return self._known[key]

    def _varies(self, node: Node, at: Position) -> bool:
        return at.along in node.counters

    def _value(self, node: Node, at: Position) -> str:
        varies = self._varies(node, at)
        type = at.vector(node.type) if varies else node.type
        if isinstance(node, Argument):
            return node.name
        if isinstance(node, Apply):
            operands = ", ".join((self.vector if varies else self.value)(operand, at) for operand in node.operands)
            types = ", ".join(at.vector(operand.type) if varies else operand.type for operand in node.operands)
            return self.emit(f'"{node.name}"({operands}) {{{node.attributes}}} : ({types}) -> {type}')
        assert isinstance(node, Counter | Load)
        stride = node.affines[0].stride(at.along)
        if varies and (stride is None or (isinstance(node, Load) and stride != 1)):
            at = at.giving({part: self.value(part, at) for part in node.children if self._varies(part, at)})
            lanes = ", ".join(self.value(node, at.lane(lane)) for lane in range(at.lanes))
            return self.emit(f"vector.from_elements {lanes} : {type}")
        first = self.resolve(node.affines[0], at)
        if isinstance(node, Load):
            stored = at.vector(node.buffer.stored) if varies else node.buffer.stored
            loaded = self._get(stored, node.buffer, first)
            return loaded if stored == type else self.emit(f"arith.trunci {loaded} : {stored} to {type}")
        if not varies:
            return self.index(first)
        steps = self.emit(f"arith.constant dense<{[lane * (stride or 0) for lane in range(at.lanes)]}> : {type}")
        firsts = self.emit(f"vector.broadcast {self.index(first)} : index to {type}")
        return self.emit(f"arith.addi {firsts}, {steps} : {type}")

    def pointer(self, buffer: Buffer, address: Affine) -> str:
        """Bare pointers, since memrefs take the compiler several times as long to lower."""
        buffer, address = self._locate(buffer, address)
        pointer = buffer.name
        if address.terms:
            offset = self.emit(f"arith.index_cast {self.index(Affine(0, address.terms))} : index to i64")
            pointer = self.emit(
                f"llvm.getelementptr {pointer}[{offset}] : (!llvm.ptr, i64) -> !llvm.ptr, {buffer.stored}"
            )
        if address.constant:
            pointer = self.emit(
                f"llvm.getelementptr {pointer}[{address.constant}] : (!llvm.ptr) -> !llvm.ptr, {buffer.stored}"
            )
        return pointer

    def _locate(self, buffer: Buffer, address: Affine) -> tuple[Buffer, Affine]:
        if not isinstance(buffer, Storage):
            return buffer, address
        root = Place(buffer, 1, address).root
        home = root.storage.home
        buffer, start = (home, Affine()) if isinstance(home, Buffer) else self.homes[root.storage]
        return buffer, self.resolve(root.offset + start, Position({}))

    def allocate(self, buffer: Buffer, contents: bytes | None = None) -> None:
        """Puts a buffer on the stack."""
        size = self.emit(f"arith.constant {buffer.size} : i64")
        layout = f"alignment = 64, elem_type = {buffer.stored}"
        self.lines.append(f'{buffer.name} = "llvm.alloca"({size}) <{{{layout}}}> : (i64) -> !llvm.ptr')
        if contents:
            type = f"vector<{buffer.size}x{buffer.stored}>"
            self._put(self.emit(f'arith.constant dense<"0x{contents.hex()}"> : {type}'), type, buffer, Affine())

    def store(self, store: Store, value: str, at: Position) -> None:
        """Stores the vector `value`."""
        buffer, address = store.buffer, self.resolve(store.address, at)
        type, stride = at.vector(buffer.stored), store.address.stride(at.along) or 0
        if buffer.stored != buffer.type:
            value = self.emit(f"arith.extui {value} : {at.vector(buffer.type)} to {type}")
        if stride == 1:
            self._put(value, type, buffer, address)
            return
        for lane in range(at.lanes):
            element = self.emit(f"vector.extract {value}[{lane}] : {buffer.stored} from {type}")
            self._put(element, buffer.stored, buffer, address + lane * stride)

    def _get(self, type: str, buffer: Buffer, address: Affine) -> str:
        place = f"({self.pointer(buffer, address)}) <{{alignment = {BYTES[buffer.type]}}}>"
        return self.emit(f'"llvm.load"{place} : (!llvm.ptr) -> {type}')

    def _put(self, value: str, type: str, buffer: Buffer, address: Affine) -> None:
        operands = f"({value}, {self.pointer(buffer, address)}) <{{alignment = {BYTES[buffer.type]}}}>"
        self.lines.append(f'"llvm.store"{operands} : ({type}, !llvm.ptr) -> ()')
