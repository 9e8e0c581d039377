"""Turns a run of IREE's host operations (dispatches, copies, scalar arithmetic, loops) into one dispatch's body."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from iree.compiler import ir

from pinnion.export._kernels.expressions import BYTES, Affine, Argument, Buffer, Kernel, Load, Nest, Store, row_major
from pinnion.export._kernels.memory import Block, Place, Step, Storage
from pinnion.export._kernels.reader import attributes, operations
from pinnion.export._kernels.writer import Position

from ._loops import Loops, Machine

_VIEWS = ("flow.tensor.reshape", "flow.tensor.clone", "util.optimization_barrier")
_TENSOR_OPS = tuple(f"flow.tensor.{name}" for name in ("slice", "update", "load", "store", "splat", "empty"))
_CONTROL = ("scf.for", "scf.while", "scf.if")
_ENDS = ("scf.yield", "scf.condition")


class Callee(NamedTuple):
    """The function that does the work of one of IREE's dispatches."""

    name: str
    types: list[str]


def is_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.RankedTensorType)


def described(tensor: ir.Value) -> tuple[str, int]:
    """A tensor's element type and size."""
    return str(tensor.type.element_type), math.prod(tensor.type.shape)


def nested(op: ir.Operation) -> Iterator[ir.Operation]:
    """The operations directly within `op`."""
    return (inner for region in op.regions for block in region.blocks for inner in operations(block))


def callee(dispatch: ir.Operation) -> str:
    return dispatch.attributes["entry_points"][0].value[0]


def can_fuse(op: ir.Operation, kernels: Mapping[str, Callee]) -> bool:
    for value in (*op.operands, *op.results):
        if not is_tensor(value):
            if str(value.type) not in BYTES:
                return False
        elif (
            not value.type.has_static_shape
            or described(value)[0] not in BYTES.keys() - {"index"}
            or 0 in value.type.shape
        ):
            return False
    if op.name == "flow.dispatch":
        return callee(op) in kernels
    if op.name in _CONTROL:
        return all(can_fuse(inner, kernels) for inner in nested(op))
    if op.name.startswith("arith."):
        return len(op.results) == 1 and not is_tensor(op.results[0])
    return op.name in (*_VIEWS, *_TENSOR_OPS, *_ENDS)


def is_free(op: ir.Operation) -> bool:
    """Whether it is a constant that each run can make again for itself."""
    if op.name == "flow.tensor.splat":
        return not isinstance(op.operands[0].owner, ir.Block) and is_free(op.operands[0].owner.operation)
    return op.name == "flow.tensor.empty" or (op.name == "arith.constant" and not is_tensor(op.results[0]))


class Fusion:
    """Reads operations as `Step`s, and then writes those."""

    def __init__(self, kernels: Mapping[str, Callee], machine: Machine) -> None:
        self.kernels, self.loops = kernels, Loops(Kernel(), machine)
        self.out = self.loops.out
        self.places: dict[ir.Value, Place] = {}
        self.scalars: dict[ir.Value, str] = {}
        self.constants: list[str] = []
        self.called: set[str] = set()
        self.scratch: dict[Storage, tuple[Buffer, int]] = {}  # to be filled in before `write`
        self._names = (f"%s{number}" for number in itertools.count())

    # Reading

    def read(self, ops: Sequence[ir.Operation], block: Block) -> None:
        for op in ops:
            if is_free(op) or op.name in _ENDS:
                continue
            if op.name in _VIEWS:
                for operand, result in zip(op.operands, op.results, strict=True):
                    if is_tensor(operand):
                        self.places[result] = self.place(operand, block)
                    else:
                        self.scalars[result] = self.scalar(operand)
            elif op.name in _CONTROL:
                self._control(op, block)
            elif op.name.startswith("arith."):
                block.steps.append(Step([], [], self._line(self._arithmetic(op))))
            else:
                getattr(self, "_" + op.name.rpartition(".")[2])(op, block)

    def scalar(self, value: ir.Value) -> str:
        if value not in self.scalars:
            self.constants.append(self._arithmetic(value.owner.operation))
        return self.scalars[value]

    def place(self, tensor: ir.Value, block: Block) -> Place:
        if tensor in self.places:
            return self.places[tensor]
        return self._filled(tensor.owner.operation, block)

    def _define(self, value: ir.Value) -> str:
        self.scalars[value] = name = next(self._names)
        return name

    def _arithmetic(self, op: ir.Operation) -> str:
        operands, types = ", ".join(map(self.scalar, op.operands)), ", ".join(str(o.type) for o in op.operands)
        result = op.results[0]
        return f'{self._define(result)} = "{op.name}"({operands}) {{{attributes(op)}}} : ({types}) -> {result.type}'

    def _line(self, text: str) -> Callable[[], None]:
        return lambda: self.out.lines.append(text)

    def _offset(self, tensor: ir.Value, index: Sequence[ir.Value]) -> Affine:
        def position(value: ir.Value) -> Affine:
            owner = value.owner
            fixed = not isinstance(owner, ir.Block) and owner.operation.name == "arith.constant"
            return Affine(owner.attributes["value"].value) if fixed else Affine.of(self.scalar(value))

        return row_major(tensor.type.shape, map(position, index))

    def _filled(self, op: ir.Operation, block: Block) -> Place:
        """A new `flow.tensor.splat` or `flow.tensor.empty`."""
        place = block.new(*described(op.results[0]))
        if len(op.operands):
            self._set(place, op.operands[0], block)
        return place

    def _splat(self, op: ir.Operation, block: Block) -> None:
        self.places[op.results[0]] = self._filled(op, block)

    def _slice(self, op: ir.Operation, block: Block) -> None:
        source, *rest = op.operands
        offset = self._offset(source, rest[: source.type.rank])
        self.places[op.results[0]] = self.place(source, block).part(offset, described(op.results[0])[1])

    def _update(self, op: ir.Operation, block: Block) -> None:
        target, *index, update = op.operands
        self.places[op.results[0]] = result = self._private(target, block)
        part = self.place(update, block)
        block.copy(part, result.part(self._offset(target, index), part.size))

    def _store(self, op: ir.Operation, block: Block) -> None:
        scalar, target, *index = op.operands
        self.places[op.results[0]] = result = self._private(target, block)
        self._set(result.part(self._offset(target, index), 1), scalar, block)

    def _set(self, place: Place, scalar: ir.Value, block: Block) -> None:
        value = Argument(place.storage.type, self.scalar(scalar))
        block.steps.append(Step([], [place], lambda: self._assign(place, value)))

    def _private(self, tensor: ir.Value, block: Block) -> Place:
        """A copy of a tensor that may be changed."""
        if tensor not in self.places:
            return self.place(tensor, block)
        copy = block.new(*described(tensor))
        block.copy(self.places[tensor], copy)
        return copy

    def _load(self, op: ir.Operation, block: Block) -> None:
        source, *index = op.operands
        place, name = self.place(source, block).part(self._offset(source, index), 1), self._define(op.results[0])

        def write() -> None:
            with self.out.scope():
                value = self.out.value(Load(place.storage.type, *self._locate(place)), Position({}))
            self.out.lines.append(f'{name} = "builtin.unrealized_conversion_cast"({value}) : ({op_type}) -> {op_type}')

        op_type = str(op.results[0].type)
        block.steps.append(Step([place], [], write))

    def _dispatch(self, op: ir.Operation, block: Block) -> None:
        name, operands = callee(op), list(op.operands)[op.attributes["operandSegmentSizes"][0] :]
        ties = [tie.value for tie in op.attributes["tied_operands"]] if "tied_operands" in op.attributes else []
        arguments: list[Place | str] = [
            (self._private if number in ties else self.place)(value, block) if is_tensor(value) else self.scalar(value)
            for number, value in enumerate(operands)
        ]
        reads = [argument for argument in arguments if isinstance(argument, Place)]
        for result, tie in itertools.zip_longest(op.results, ties, fillvalue=-1):
            if tie < 0:
                arguments.append(block.new(*described(result)))
            self.places[result] = arguments[tie]  # type: ignore[assignment]
        self.called.add(self.kernels[name].name)
        block.steps.append(Step(reads, [self.places[r] for r in op.results], lambda: self._call(name, arguments)))

    def _control(self, op: ir.Operation, block: Block) -> None:
        """Scalars pass through the same operation. Each tensor that it carries or gives has one place throughout."""
        regions = [region.blocks[0] for region in op.regions if len(region.blocks)]
        inputs = list(op.operands)
        if op.name == "scf.if":
            carried = [block.new(*described(result)) for result in op.results if is_tensor(result)]
        else:
            carried = [self._private(value, block) for value in inputs if is_tensor(value)]
            self.places |= zip(filter(is_tensor, regions[0].arguments), carried, strict=True)
        given, blocks, texts = carried, list[Block](), []
        for region in regions:
            if op.name == "scf.while" and blocks:
                self.places |= zip(filter(is_tensor, region.arguments), given, strict=True)
            arguments = ", ".join(f"{self._define(a)}: {a.type}" for a in region.arguments if not is_tensor(a))
            *body, end = operations(region)
            blocks.append(inner := Block())
            self.read(body, inner)
            tensors = [value for value in end.operands if is_tensor(value)]
            if end.name == "scf.condition":
                given = [self.place(value, inner) for value in tensors]
                for number, value in enumerate(tensors):
                    if given[number] not in carried:  # it must outlast this block
                        source, given[number] = given[number], block.new(*described(value))
                        inner.copy(source, given[number])
            else:  # by way of copies, since one may read what another replaces
                changed = [(v, place) for v, place in zip(tensors, carried, strict=True) if self.places.get(v) != place]
                for copy, place in [(self._private(value, inner), place) for value, place in changed]:
                    inner.copy(copy, place)
            names, types = self._scalars(end.operands)
            texts.append((f"^entry({arguments}):", f'"{end.name}"({names}) : ({types}) -> ()'))
        self.places |= zip(filter(is_tensor, op.results), given, strict=True)
        names, types = self._scalars(inputs)
        results = ", ".join(self._define(result) for result in op.results if not is_tensor(result))
        opening = f'{results} {"=" * bool(results)} "{op.name}"({names}) ({{'
        closing = f"{'}, {' * (len(op.regions) - len(regions))}}}) : ({types}) -> ({self._scalars(op.results)[1]})"

        def write() -> None:
            for number, (inner, (first, last)) in enumerate(zip(blocks, texts, strict=True)):
                self.out.lines += ["}, {" if number else opening, first]
                self.write(inner)
                self.out.lines.append(last)
            self.out.lines.append(closing)

        block.steps.append(Step([], [], write, blocks))

    def _scalars(self, values: Sequence[ir.Value]) -> tuple[str, str]:
        scalars = [value for value in values if not is_tensor(value)]
        return ", ".join(map(self.scalar, scalars)), ", ".join(str(value.type) for value in scalars)

    # Writing

    def write(self, block: Block) -> None:
        for step in block.steps:
            with self.out.scope():
                if step.write:
                    step.write()
                elif not step.idle:
                    buffer, address = self._locate(step.reads[0])
                    self._assign(step.writes[0], Load(buffer.type, buffer, address + Affine.of("element")))

    def _locate(self, place: Place) -> tuple[Buffer, Affine]:
        root = place.root
        home = root.storage.home
        buffer, start = (home, 0) if isinstance(home, Buffer) else self.scratch[root.storage]
        return buffer, root.offset + start

    def _assign(self, place: Place, value: Load | Argument) -> None:
        buffer, address = self._locate(place)
        self.loops.write(Nest({"element": place.size}, (Store(buffer, address + Affine.of("element"), value),)))

    def _call(self, name: str, arguments: Sequence[Place | str]) -> None:
        values = [self.out.pointer(*self._locate(a)) if isinstance(a, Place) else a for a in arguments]
        function = self.kernels[name]
        self.out.lines.append(f"func.call @{function.name}({', '.join(values)}) : ({', '.join(function.types)}) -> ()")
