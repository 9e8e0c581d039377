"""Reads a run of IREE's host operations (dispatches, copies, scalar arithmetic, loops) as `steps`.

A scalar becomes an expression, which each step that needs it computes again. Only a loop's scalars are kept in memory.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Iterable, Mapping, Sequence

from iree.compiler import ir

from .expressions import BYTES, Affine, Apply, Counter, Kernel, Node, apply, cast, constant, row_major
from .reader import attributes, nested, operations
from .steps import Block, Call, Loop, Place

_VIEWS = ("flow.tensor.reshape", "flow.tensor.clone", "util.optimization_barrier")
_TENSOR_OPS = tuple(f"flow.tensor.{name}" for name in ("slice", "update", "load", "store", "splat", "empty"))
_CALLS = ("flow.dispatch", "flow.call")
_CONTROL = ("scf.for", "scf.while", "scf.if")
_ENDS = ("scf.yield", "scf.condition")


def is_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.RankedTensorType)


def described(tensor: ir.Value) -> tuple[str, int]:
    """A tensor's element type and size."""
    return str(tensor.type.element_type), math.prod(tensor.type.shape)


def callee(call: ir.Operation) -> str:
    return call.attributes["callee"].value if call.name == "flow.call" else call.attributes["entry_points"][0].value[0]


def can_plan(op: ir.Operation, kernels: Container[str]) -> bool:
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
    if op.name in _CALLS:
        return callee(op) in kernels
    if op.name in _CONTROL:
        return all(can_plan(inner, kernels) for inner in nested(op))
    if op.name.startswith("arith."):
        return len(op.results) == 1 and (is_free(op) or not is_tensor(op.results[0]))
    return op.name in (*_VIEWS, *_TENSOR_OPS, *_ENDS)


def is_free(op: ir.Operation) -> bool:
    """Whether it is a constant that each run can make again for itself."""
    if op.name == "flow.tensor.splat":
        return not isinstance(op.operands[0].owner, ir.Block) and is_free(op.operands[0].owner.operation)
    if op.name == "arith.constant" and is_tensor(op.results[0]):
        return bool(getattr(op.attributes["value"], "is_splat", False))
    return op.name in ("flow.tensor.empty", "arith.constant")


def hoist_constants(block: ir.Block, top: ir.Block) -> None:
    """Moves constant tensors to the start of `top`, where they do not cut a run short."""
    for op in list(operations(block)):
        fixed = op.name in ("arith.constant", "flow.tensor.constant") or "is_immutable" in op.attributes
        if fixed and op != (first := next(operations(top))):
            op.move_before(first)
        for region in op.regions:
            for inner in region.blocks:
                hoist_constants(inner, top)


class Planner:
    """Fill in `places` and `scalars` for the run's inputs, and then `read` it."""

    def __init__(self, kernels: Mapping[str, Kernel]) -> None:
        self.kernels = kernels
        self.places: dict[ir.Value, Place] = {}
        self.scalars: dict[ir.Value, Node] = {}

    def read(self, ops: Iterable[ir.Operation], block: Block) -> None:
        for op in ops:
            if is_free(op) or op.name in _ENDS:
                continue
            if op.name in _VIEWS:
                for operand, result in zip(op.operands, op.results, strict=True):
                    if is_tensor(operand):
                        self.places[result] = self.place(operand, block)
                    else:
                        self.scalars[result] = self.scalar(operand)
            elif op.name.startswith("arith."):
                self.scalar(op.results[0])
            else:
                getattr(self, "_" + op.name.rpartition(".")[2])(op, block)

    def scalar(self, value: ir.Value) -> Node:
        if value not in self.scalars:
            op, type = value.owner.operation, str(value.type)
            if op.name == "arith.constant" and type == "index":
                self.scalars[value] = Counter(type, Affine(op.attributes["value"].value))
            else:
                self.scalars[value] = Apply(type, op.name, tuple(map(self.scalar, op.operands)), attributes(op))
        return self.scalars[value]

    def place(self, tensor: ir.Value, block: Block) -> Place:
        if tensor in self.places:
            return self.places[tensor]
        op, place = tensor.owner.operation, block.new(*described(tensor))  # a splat, a constant one, or an empty tensor
        if op.name == "arith.constant":
            value = f"value = {op.attributes['value'].get_splat_value()}"
            block.fill(place, Apply(place.storage.type, op.name, (), value))
        elif len(op.operands):
            block.fill(place, self.scalar(op.operands[0]))
        return place

    def _offset(self, tensor: ir.Value, index: Sequence[ir.Value]) -> Affine:
        return row_major(tensor.type.shape, (Affine.of(self.scalar(value)) for value in index))

    def _private(self, value: ir.Value, block: Block) -> Place:
        """A copy of a tensor or a scalar that may be changed."""
        if is_tensor(value) and value not in self.places:
            return self.place(value, block)
        copy = _new(value, block)
        self._put(value, copy, block)
        return copy

    def _put(self, value: ir.Value, place: Place, block: Block) -> None:
        if is_tensor(value):
            block.copy(self.place(value, block), place)
        else:
            block.fill(place, cast(self.scalar(value), place.storage.type))

    def _bind(self, values: Iterable[ir.Value], places: Iterable[Place]) -> None:
        for value, place in zip(values, places, strict=True):
            self.places[value] = place
            if not is_tensor(value):
                self.scalars[value] = cast(place.load(), str(value.type))

    def _splat(self, op: ir.Operation, block: Block) -> None:
        self.places[op.results[0]] = self.place(op.results[0], block)

    def _slice(self, op: ir.Operation, block: Block) -> None:
        source, *rest = op.operands
        offset = self._offset(source, rest[: source.type.rank])
        self.places[op.results[0]] = self.place(source, block).part(offset, described(op.results[0])[1])

    def _update(self, op: ir.Operation, block: Block) -> None:
        target, *index, update = op.operands
        self.places[op.results[0]] = result = self._private(target, block)
        self._put(update, result.part(self._offset(target, index), described(update)[1]), block)

    def _store(self, op: ir.Operation, block: Block) -> None:
        scalar, target, *index = op.operands
        self.places[op.results[0]] = result = self._private(target, block)
        self._put(scalar, result.part(self._offset(target, index), 1), block)

    def _load(self, op: ir.Operation, block: Block) -> None:
        source, *index = op.operands
        self.scalars[op.results[0]] = self.place(source, block).load(self._offset(source, index))

    def _dispatch(self, op: ir.Operation, block: Block) -> None:
        name = callee(op)
        operands = list(op.operands)[op.attributes["operandSegmentSizes"][0] if op.name == "flow.dispatch" else 0 :]
        ties = [tie.value for tie in op.attributes["tied_operands"]] if "tied_operands" in op.attributes else []
        if name in self.kernels and max(ties, default=-1) < 0 and (part := self.kernels[name].slice):
            (result,) = op.results
            self.places[result] = self.place(operands[part[0]], block).part(Affine(part[1]), described(result)[1])
            return
        arguments: list[Place | Node] = [
            (self._private if number in ties else self.place)(value, block) if is_tensor(value) else self.scalar(value)
            for number, value in enumerate(operands)
        ]
        reads = [argument for argument in arguments if isinstance(argument, Place)]
        for result, tie in itertools.zip_longest(op.results, ties, fillvalue=-1):
            if tie < 0:
                arguments.append(block.new(*described(result)))
            self.places[result] = arguments[tie]  # type: ignore[assignment]
        block.steps.append(Call(name, arguments, reads, [self.places[result] for result in op.results]))

    _call = _dispatch

    # Each value that a loop carries, or that a branch gives, has one place throughout.

    def _for(self, op: ir.Operation, block: Block) -> None:
        (start, stop, step, *initial), region = op.operands, op.regions[0].blocks[0]
        counter, *carried = (self._private(value, block) for value in (start, *initial))
        self._bind(region.arguments, [counter, *carried])
        test, body, now = Block(), self._region(region, carried), self.scalar(region.arguments[0])
        body.fill(counter, cast(apply("addi", now, self.scalar(step)), counter.storage.type))
        bounds = [value.owner for value in (start, stop, step)]
        turns: int | Place
        if all(not isinstance(owner, ir.Block) and owner.operation.name == "arith.constant" for owner in bounds):
            turns = len(range(*(owner.attributes["value"].value for owner in bounds)))
        else:
            test.fill(turns := block.new("i1", 1), apply("<", now, self.scalar(stop)))
        block.steps.append(Loop(test, turns, body))
        self._bind(op.results, carried)

    def _while(self, op: ir.Operation, block: Block) -> None:
        before, after = (region.blocks[0] for region in op.regions)
        carried, test = [self._private(value, block) for value in op.operands], Block()
        self._bind(before.arguments, carried)
        *ops, end = operations(before)
        self.read(ops, test)
        condition, *given = (self.places[v] if self.places.get(v) in carried else _new(v, block) for v in end.operands)
        for value, place in zip(end.operands, [condition, *given], strict=True):
            if place not in carried:  # it must outlast the test
                self._put(value, place, test)
        self._bind(after.arguments, given)
        block.steps.append(Loop(test, condition, self._region(after, carried)))
        self._bind(op.results, given)

    def _if(self, op: ir.Operation, block: Block) -> None:
        """Each branch is a loop of one turn at the most."""
        results, condition = [_new(result, block) for result in op.results], self.scalar(op.operands[0])
        for region, taken in zip(op.regions, (condition, apply("xori", condition, constant("i1", 1))), strict=True):
            for branch in region.blocks:
                block.fill(due := block.new("i1", 1), taken)
                body = self._region(branch, results)
                body.fill(due, constant("i1", 0))
                block.steps.append(Loop(Block(), due, body))
        self._bind(op.results, results)

    def _region(self, region: ir.Block, places: Sequence[Place]) -> Block:
        """A body that leaves what it yields in `places`: by way of copies, since one may read what another replaces."""
        body, (*ops, end) = Block(), operations(region)
        self.read(ops, body)
        changed = [(v, place) for v, place in zip(end.operands, places, strict=True) if self.places.get(v) != place]
        for copy, place in [(self._private(value, body), place) for value, place in changed]:
            body.copy(copy, place)
        return body


def _new(value: ir.Value, block: Block) -> Place:
    return block.new(*described(value)) if is_tensor(value) else block.new(str(value.type).replace("index", "i64"), 1)
