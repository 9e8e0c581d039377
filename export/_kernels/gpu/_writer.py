"""Writes expressions for one thread of a GPU. Nothing here knows the size of a warp."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pinnion.export._kernels.expressions import BYTES, Affine, Apply, Buffer, Node, Store, apply, constant
from pinnion.export._kernels.writer import Position, Writer

THREADS = 256  # in every block
THREAD, SHARED = Affine.of("%thread"), "%shared"
# IREE would make an approximate root for NVIDIA, and for AMD a maximum and a minimum that drop NaN.
_EXACT = {"math.sqrt": "llvm.sqrt", "arith.maximumf": "llvm.maximum", "arith.minimumf": "llvm.minimum"}


@dataclass(frozen=True)
class Gpu:
    barrier: str  # the maker's own operation, since IREE removes a `gpu.barrier` that it thinks needless
    shared_bytes: int  # for one block


class ThreadWriter(Writer):
    """Every value is a scalar, and an `index` has 32 bits. LLVM joins the accesses that are aligned into vectors."""

    _COUNTER_TYPE = " : i32"

    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        self.gpu = gpu
        self.invariant: set[Buffer] = set()  # those that no thread of the kernel writes
        self.unaligned: set[Buffer] = set()  # those that have only their elements' alignment, and not that of 16 bytes

    @property
    def text(self) -> str:
        return re.sub(r"\bindex\b", "i32", "\n".join(self.lines))

    def barrier(self) -> None:
        self.lines.append(self.gpu.barrier)

    @contextmanager
    def when(self, condition: Node) -> Iterator[None]:
        self.lines.append(f"scf.if {self.scalar(condition)} {{")
        with self.scope():
            yield
        self.lines.append("}")

    def split(self, number: Affine, size: int) -> tuple[Affine, Affine]:
        """The quotient and the remainder."""
        return (
            (number, Affine())
            if size == 1
            else (self.integer("divui", number, size), self.integer("remui", number, size))
        )

    def assign(self, stores: list[tuple[Store, Position]]) -> None:
        """All the values first, and then all the stores."""
        ready = []
        for store, at in stores:
            self.prepare(store.address.nodes, at)
            value, buffer = self.scalar(store.value, at), store.buffer
            if buffer.stored != buffer.type:
                value = self.emit(f"arith.extui {value} : {buffer.type} to {buffer.stored}")
            ready.append((value, buffer, self.resolve(store.address, at)))
        for value, buffer, address in ready:
            self._put(value, buffer.stored, buffer, address)

    def value(self, node: Node, at: Position) -> str:
        given = at.given.get(node)
        return given if isinstance(given, str) else super().value(node, at)

    def _value(self, node: Node, at: Position) -> str:
        if not isinstance(node, Apply):
            return super()._value(node, at)
        if node.name.startswith("arith.index_cast"):
            return self._cast(node, at)
        if node.name in _EXACT:
            values, types = (
                ", ".join(self.value(o, at) for o in node.operands),
                ", ".join(o.type for o in node.operands),
            )
            return self.emit(f'llvm.call_intrinsic "{_EXACT[node.name]}"({values}) : ({types}) -> {node.type}')
        if node.name == "math.rsqrt":
            return self.scalar(apply("divf", constant(node.type, 1), Apply(node.type, "math.sqrt", node.operands)), at)
        return super()._value(node, at)

    def _cast(self, node: Apply, at: Position) -> str:
        """A wide integer saturates, so that an index far out of range is still clamped to the right end."""
        (given,), sign = node.operands, "ui" if node.name.endswith("ui") else "si"
        old, new = _bits(given.type), _bits(node.type)
        if old > new and node.type == "index":
            given = apply(f"min{sign}", given, constant(given.type, 2**31 - 1))
            given = apply("maxsi", given, constant(given.type, -(2**31)))
        value = self.scalar(given, at)
        return (
            value
            if old == new
            else self.emit(f"arith.{f'ext{sign}' if old < new else 'trunci'} {value} : i{old} to i{new}")
        )

    def _access(self, buffer: Buffer, address: Affine) -> tuple[Buffer, str, str, str]:
        """Where an element really is: its buffer, a pointer, that pointer's type, and its alignment."""
        buffer, address = self._locate(buffer, address)
        pointer, type = buffer.name, f"!llvm.ptr<{3 if buffer.name == SHARED else 1}>"
        offsets = [(self.index(Affine(0, address.terms)), "i32")] if address.terms else []
        offsets += [(self.emit(f"arith.constant {address.constant} : i64"), "i64")] if address.constant else []
        for offset, width in offsets:
            pointer = self.emit(
                f"llvm.getelementptr {pointer}[{offset}] : ({type}, {width}) -> {type}, {buffer.stored}"
            )
        multiple = math.gcd(address.constant, *(factor for _, factor in address.terms))
        start = BYTES[buffer.type] if buffer in self.unaligned else 16
        return buffer, pointer, type, f"alignment = {math.gcd(start, multiple * BYTES[buffer.type])}"

    def _get(self, type: str, buffer: Buffer, address: Affine) -> str:
        buffer, pointer, space, alignment = self._access(buffer, address)
        properties = alignment + ", invariant" * (buffer in self.invariant)
        return self.emit(f'"llvm.load"({pointer}) <{{{properties}}}> : ({space}) -> {type}')

    def _put(self, value: str, type: str, buffer: Buffer, address: Affine) -> None:
        _, pointer, space, alignment = self._access(buffer, address)
        self.lines.append(f'"llvm.store"({value}, {pointer}) <{{{alignment}}}> : ({type}, {space}) -> ()')


def _bits(type: str) -> int:
    return 32 if type == "index" else int(type[1:])
