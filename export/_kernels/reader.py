"""Reads one of IREE's dispatch functions (linalg on tensors) as a `Kernel`."""

from __future__ import annotations

import collections
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from iree.compiler import ir
from iree.compiler._mlir_libs import _mlir
from iree.compiler._mlir_libs import _mlirDialectsLinalg as linalg

from .expressions import (
    BYTES,
    Affine,
    Apply,
    Argument,
    Buffer,
    Counter,
    Kernel,
    Load,
    Nest,
    Node,
    Partial,
    Reduce,
    Store,
    Unsupported,
    row_major,
)

_mlir.globals.dialect_search_modules = []  # or it loads a class for each operation of each dialect met, which is slow

Index = tuple[Affine, ...]
Locate = Callable[[Index], tuple[Buffer, Affine]]

_LOAD = "iree_tensor_ext.dispatch.tensor.load"
_STORE = "iree_tensor_ext.dispatch.tensor.store"
_UNCHANGED = ("iree_tensor_ext.dispatch.workload.ordinal", "util.assume.int")
_BINDING = re.compile(r"!iree_tensor_ext\.dispatch\.tensor<\w+:tensor<((?:\d+x)*)(\w+)>>")
_DIVISIONS = {"arith.divsi": 0, "arith.divui": 0, "arith.remsi": 1, "arith.remui": 1}
_DYNAMIC = -(2**63)


def read(executable: ir.Operation) -> Kernel:
    """Raises `Unsupported` for anything but elementwise operations, gathers and reductions of static shape."""
    functions = [function for op in nested(executable) if op.name == "builtin.module" for function in nested(op)]
    if len(functions) != 1:
        raise Unsupported("several functions in one dispatch")
    splits: dict[str, int] = {}
    while True:
        try:
            return _Reader(functions[0].regions[0].blocks[0], splits).kernel
        except _Split as split:
            splits.update([split.args])


class _Split(Exception):
    """Asks for another reading, in which the counter of this name is two, the inner of this size."""


class _Reader:
    """Finds each stored tensor's element at a symbolic index, by following it back to the loads."""

    def __init__(self, block: ir.Block, splits: dict[str, int]) -> None:
        self.kernel, self.splits = Kernel(), splits
        self.sizes: dict[Any, int] = {}  # of every counter
        self.bindings: dict[ir.Value, tuple[Buffer, list[int]]] = {}
        self.scalars: dict[ir.Value, Node] = {}
        self.kept: dict[ir.Value, Locate] = {}  # tensors already in memory
        self.names = (f"d{number}" for number in itertools.count())
        self.found: dict[Any, Any] = {}  # for the nest being read
        self.open: Index | None = None  # its index, while it may still take a reduction
        for number, argument in enumerate(block.arguments):
            self._bind(argument, f"%argument{number}")

        stores = [op for op in operations(block) if op.name == _STORE]
        if any(not op.results and op.name not in (_STORE, "func.return") for op in operations(block)):
            raise Unsupported("an operation with a side effect")
        if len({op.operands[1] for op in stores}) < len(stores):  # their order could matter
            raise Unsupported("two writes to one array")
        groups: dict[tuple[int, tuple[int, ...]], list[ir.Operation]] = {}
        for op in stores:
            groups.setdefault((_reductions_before(op.operands[0]), _shape(op.operands[0])), []).append(op)
        for (_, shape), group in sorted(groups.items(), key=lambda item: item[0][0]):
            self._nest(shape, [(op.operands[0], self._window(op, op.operands[1], shape)) for op in group])
        self._refuse_hazards(stores, block)

    def _bind(self, argument: ir.Value, name: str) -> None:
        if match := _BINDING.fullmatch(str(argument.type)):
            shape = [int(size) for size in match[1].split("x")[:-1]]
            buffer = Buffer(name, math.prod(shape), _scalar_type(match[2]))
            self.bindings[argument] = buffer, shape
            self.kernel.arguments.append(buffer)
        else:
            self.scalars[argument] = node = Argument(_scalar_type(argument.type), name)
            self.kernel.arguments.append(node)

    def _refuse_hazards(self, stores: list[ir.Operation], block: ir.Block) -> None:
        """A binding that is both read and written is safe only if each element is read just where it is written."""
        read = {op.operands[0] for op in operations(block) if op.name == _LOAD and _is_read(op.results[0])}
        for buffer in (self.bindings[op.operands[1]][0] for op in stores if op.operands[1] in read):
            nest, *others = self.kernel.nests
            places = [node.address for node in nest.nodes if isinstance(node, Load) and node.buffer == buffer]
            places += [store.address for store in nest.stores if store.buffer == buffer]
            if others or any(place - places[0] != Affine() for place in places):
                raise Unsupported("an array that is reordered in place")

    def _nest(self, shape: Sequence[int], targets: list[tuple[ir.Value, Locate]]) -> None:
        """Adds the nest that stores some tensors of one shape, after any that it needs."""
        if 0 in shape:
            raise Unsupported("an empty array")
        outer = self.found, self.open
        index, sizes = self._counters(shape)
        self.found, self.open = {}, index
        stores = tuple(Store(*place(index), self.element(tensor, index)) for tensor, place in targets)
        self.kernel.nests.append(Nest(sizes, stores))
        self.kept |= dict(targets)
        self.found, self.open = outer

    def _counters(self, shape: Sequence[int]) -> tuple[Index, dict[str, int]]:
        """An index that runs over `shape`, and the sizes of its counters."""
        sizes: dict[str, int] = {}

        def axis(name: str, size: int) -> Affine:
            if name in self.splits:
                inner = self.splits[name]
                return axis(f"{name}o", size // inner) * inner + axis(f"{name}i", inner)
            if size == 1:
                return Affine()
            sizes[name] = self.sizes[name] = size
            return Affine.of(name)

        return tuple(axis(next(self.names), size) for size in shape), sizes

    def _divide(self, value: Affine, divisor: int) -> tuple[Affine, Affine] | None:
        """The quotient and remainder, where they are affine.

        IREE merges loops even if their counters are used, as in a triangular mask, and recovers those by division.
        """
        if value.constant or any(name not in self.sizes or factor < 0 for name, factor in value.terms):
            return None
        rest = [(str(name), factor) for name, factor in value.terms if factor % divisor]
        if sum((self.sizes[name] - 1) * factor for name, factor in rest) < divisor:
            whole = tuple((name, factor // divisor) for name, factor in value.terms if not factor % divisor)
            return Affine(0, whole), Affine(0, tuple(rest))
        name, factor = max(rest, key=lambda term: term[1])
        if divisor % factor == 0 and self.sizes[name] * factor % divisor == 0 and self.sizes[name] * factor > divisor:
            raise _Split(name, divisor // factor)
        return None

    def _window(self, op: ir.Operation, binding: ir.Value, shape: Sequence[int]) -> Locate:
        """Where each element of a load's or a store's tensor lies."""
        (buffer, whole), moved = self.bindings[binding], self._slice(op, shape)
        return lambda index: (buffer, row_major(whole, moved(index)))

    def _slice(self, op: ir.Operation, shape: Sequence[int]) -> Callable[[Index], Index]:
        """From an index into a slice, which may lack axes of length one, to an index into the whole."""
        dynamic = iter(list(op.operands)[1 + (op.name == _STORE) :])
        offsets, sizes, strides = (list(op.attributes[f"static_{name}"]) for name in ("offsets", "sizes", "strides"))
        if _DYNAMIC in sizes + strides:
            raise Unsupported("a slice of unknown size")
        starts = [Affine.of(self.scalar(next(dynamic), {})) if at == _DYNAMIC else Affine(at) for at in offsets]

        def moved(index: Index) -> Index:
            moving = (at for at, size in zip(index, shape, strict=True) if size > 1)
            steps = [next(moving) * stride if size > 1 else 0 for size, stride in zip(sizes, strides, strict=True)]
            return tuple(start + step for start, step in zip(starts, steps, strict=True))

        return moved

    def element(self, tensor: ir.Value, index: Index) -> Node:
        if not isinstance(tensor.type, ir.RankedTensorType):
            return self.scalar(tensor, {})
        if (tensor, index) not in self.found:
            self.found[tensor, index] = self._element(tensor, index)
        return self.found[tensor, index]

    def _element(self, tensor: ir.Value, index: Index) -> Node:
        op, shape, type = tensor.owner.operation, _shape(tensor), _scalar_type(tensor.type.element_type)
        if tensor in self.kept:
            return Load(type, *self.kept[tensor](index))
        if op.name == _LOAD:
            return Load(type, *self._window(op, op.operands[0], shape)(index))
        if op.name == "arith.constant":
            return self._constant(tensor, index)
        if op.name == "linalg.fill":
            return self.scalar(op.operands[0], {})
        if op.name == "tensor.expand_shape":
            groups = [[axis.value for axis in group] for group in op.attributes["reassociation"]]
            merged = (row_major((shape[a] for a in group), (index[a] for a in group)) for group in groups)
            return self.element(op.operands[0], tuple(merged))
        if op.name == "tensor.extract_slice":
            return self.element(op.operands[0], self._slice(op, shape)(index))
        if _maps(op) is None:
            raise Unsupported(op.name)
        if not _reduces(op):
            return self._parallel(op, ir.OpResult(tensor).result_number, index)
        if self.open is not None and _moving(index) == _moving(self.open):
            self.open = None
            return self._reduction(op, index)
        buffer = self.kernel.allocate(math.prod(shape), type)  # it is needed more than once, or beside another
        self._nest(shape, [(tensor, lambda index: (buffer, row_major(shape, index)))])
        return self._element(tensor, index)

    def _constant(self, tensor: ir.Value, index: Index) -> Node:
        dense, type = tensor.owner.attributes["value"], str(tensor.type.element_type)
        if isinstance(dense, ir.DenseElementsAttr) and dense.is_splat:
            return Apply(type, "arith.constant", (), f"value = {dense.get_splat_value()}")
        if not isinstance(dense, ir.DenseElementsAttr) or type == "index":
            raise Unsupported("a constant that is not a plain array")
        values = np.array(dense)
        buffer = self.kernel.allocate(values.size, type, values.tobytes())
        self.kept[tensor] = lambda index: (buffer, row_major(values.shape, index))
        return self._element(tensor, index)

    def _parallel(self, op: ir.Operation, result: int, index: Index) -> Node:
        output = len(op.operands) - len(op.results) + result
        at = dict(zip(_axes(_maps(op)[output]), index, strict=True))
        loops = tuple(at[axis] for axis in range(len(at)))
        if (op, loops) not in self.found:
            self.found[op, loops] = self._body(op, loops, {})
        return self.found[op, loops][result]

    def _reduction(self, op: ir.Operation, index: Index) -> Node:
        if len(op.results) > 1:
            raise Unsupported("a reduction with several results, such as argmax")
        maps, lengths = _maps(op), dict[int, int]()
        for operand, map in zip(op.operands, maps, strict=True):
            shape = _shape(operand) if map.results else ()
            lengths |= {
                e.position: n for e, n in zip(map.results, shape, strict=True) if isinstance(e, ir.AffineDimExpr)
            }
        reduced = [axis for axis in range(maps[-1].n_dims) if axis not in _axes(maps[-1])]
        if not all(lengths.get(axis) for axis in reduced):
            raise Unsupported("a reduction over an empty or a sliding axis")
        initial = self.element(op.operands[-1], index)
        counters, sizes = self._counters([lengths[axis] for axis in reduced])
        at = dict(zip((*_axes(_maps(op)[-1]), *reduced), (*index, *counters), strict=True))
        partial = _partial(initial.type, sizes, at.values())
        known = {op.regions[0].blocks[0].arguments[-1]: partial if sizes else initial}
        (update,) = self._body(op, tuple(at[axis] for axis in range(len(at))), known)
        return Reduce(initial.type, sizes, initial, partial, update) if sizes else update

    def _body(self, op: ir.Operation, loops: Index, known: dict[ir.Value, Node]) -> list[Node]:
        """What a linalg operation yields when its loops are at `loops`."""
        block = op.regions[0].blocks[0]
        for argument, operand, map in zip(block.arguments, op.operands, _maps(op), strict=True):
            if argument not in known and any(argument.uses):
                known[argument] = self.element(operand, tuple(_evaluate(e, loops) for e in map.results))
        *body, end = operations(block)
        for inner in body:
            if inner.name == "linalg.index":
                known[inner.results[0]] = Counter("index", loops[inner.attributes["dim"].value])
            else:
                known[inner.results[0]] = self._apply(inner, known)
        return [self.scalar(value, known) for value in end.operands]

    def scalar(self, value: ir.Value, known: dict[ir.Value, Node]) -> Node:
        if value not in known and value not in self.scalars:
            op = value.owner.operation
            if op.name in _UNCHANGED:
                return self.scalar(op.operands[ir.OpResult(value).result_number], known)
            outer, self.open = self.open, None  # every nest shares it, so it cannot be one nest's reduction
            self.scalars[value], self.open = self._apply(op, {}), outer
        return known[value] if value in known else self.scalars[value]

    def _apply(self, op: ir.Operation, known: dict[ir.Value, Node]) -> Node:
        if op.name == "tensor.extract":
            tensor, *index = op.operands
            return self.element(tensor, tuple(Affine.of(self.scalar(at, known)) for at in index))
        if op.name == "affine.linearize_index" and _DYNAMIC not in (basis := list(op.attributes["static_basis"])):
            at = tuple(Affine.of(self.scalar(operand, known)) for operand in op.operands)
            return Counter("index", row_major([1, *basis][-len(at) :], at))
        if op.name == "affine.apply":
            at = tuple(Affine.of(self.scalar(operand, known)) for operand in op.operands)
            return Counter("index", _evaluate(op.attributes["map"].value.results[0], at))
        if not op.name.startswith(("arith.", "math.")) or len(op.results) != 1:
            raise Unsupported(op.name)
        operands, type = tuple(self.scalar(o, known) for o in op.operands), _scalar_type(op.results[0].type)
        if type == "index" and op.name == "arith.constant":
            return Counter(type, Affine(op.attributes["value"].value))
        if type == "index" and op.name in ("arith.addi", "arith.subi"):  # kept affine, so that a reversal has a stride
            left, right = map(Affine.of, operands)
            return Counter(type, left + right if op.name == "arith.addi" else left - right)
        if type == "index" and op.name in _DIVISIONS:
            value, divisor = map(Affine.of, operands)
            if not divisor.terms and divisor.constant > 0 and (found := self._divide(value, divisor.constant)):
                return Counter(type, found[_DIVISIONS[op.name]])
        if op.name == "arith.maximumf" and _is_zero(operands[1]):  # ReLU: as exact, in half of x86's instructions
            above = Apply("i1", "arith.cmpf", operands, "predicate = 9 : i64")  # greater, or NaN
            return Apply(type, "arith.select", (above, *operands))
        return Apply(type, op.name, operands, attributes(op))


def _moving(index: Index) -> collections.Counter[Affine]:
    return collections.Counter(at for at in index if at != Affine())


def _partial(type: str, counters: Iterable[str], index: Iterable[Affine]) -> Partial:
    return Partial(type, frozenset(counters).union(*(Counter("index", at).counters for at in index)))


def _is_zero(node: Node) -> bool:
    return isinstance(node, Apply) and node.attributes.startswith("value = 0.000000e+00 ")


def attributes(op: ir.Operation) -> str:
    return ", ".join(f"{name} = {op.attributes[name]}" for name in op.attributes)


def operations(block: ir.Block) -> Iterator[ir.Operation]:
    return (op.operation for op in block.operations)


def nested(op: ir.Operation) -> Iterator[ir.Operation]:
    """The operations directly within `op`."""
    return (inner for region in op.regions for block in region.blocks for inner in operations(block))


def within(ops: Iterable[ir.Operation]) -> Iterator[ir.Operation]:
    """`ops`, and all within them."""
    for op in ops:
        yield op
        yield from within(nested(op))


def _scalar_type(type: Any) -> str:
    if str(type) not in BYTES:
        raise Unsupported(f"the type {type}")
    return str(type)


def _shape(tensor: ir.Value) -> tuple[int, ...]:
    if not tensor.type.has_static_shape:
        raise Unsupported("an array of unknown size")
    return tuple(tensor.type.shape)


def _maps(op: ir.Operation) -> Any:
    """A linalg operation's map from its loops to each operand's index; None for other operations."""
    maps = linalg.get_indexing_maps(op) if op.name.startswith("linalg.") and len(op.regions) else None
    return maps and [map.value for map in maps]


def _reduces(op: ir.Operation) -> bool:
    maps = _maps(op)
    return bool(maps) and len(maps[-1].results) < maps[-1].n_dims


def _reductions_before(value: ir.Value) -> int:
    """How many reductions a value depends on."""
    seen, pending = set(), [value]
    while pending:
        owner = pending.pop().owner
        if not isinstance(owner, ir.Block) and owner.operation not in seen:
            seen.add(owner.operation)
            pending += owner.operands
    return sum(map(_reduces, seen))


def _is_read(tensor: ir.Value) -> bool:
    """False for a tensor that only gives a linalg operation the shape of its result."""
    return any(
        _maps(use.owner.operation) is None or any(use.owner.regions[0].blocks[0].arguments[use.operand_number].uses)
        for use in tensor.uses
    )


def _axes(map: ir.AffineMap) -> list[int]:
    if not all(isinstance(result, ir.AffineDimExpr) for result in map.results):
        raise Unsupported("an output that is not indexed plainly")
    return [result.position for result in map.results]


def _evaluate(expression: ir.AffineExpr, loops: Index) -> Affine:
    if isinstance(expression, ir.AffineDimExpr):
        return loops[expression.position]
    if isinstance(expression, ir.AffineConstantExpr):
        return Affine(expression.value)
    if isinstance(expression, ir.AffineAddExpr):
        return _evaluate(expression.lhs, loops) + _evaluate(expression.rhs, loops)
    if isinstance(expression, ir.AffineMulExpr) and isinstance(expression.rhs, ir.AffineConstantExpr):
        return _evaluate(expression.lhs, loops) * expression.rhs.value
    raise Unsupported("an index that is not linear")
