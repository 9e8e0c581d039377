"""Translates IREE's host schedule to C.

IREE records commands and submits them to a queue, ordered by fences. Run one after another as they are recorded, they
give the same result, so all that is left is calls of kernels, copies, integer arithmetic and branches. Every number is
held as its bits in a uint64_t, and every buffer as a pointer. The helpers that this uses are in
`support/kernels.c` for the CPU, and in `support/gpu_queue.c` for a GPU.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from pinnion.runtime.format.checks import Case

from . import _memory
from ._blob import Blob
from ._hal import BasicBlock, Edge, Module, Op, Value, unsupported

_NO_EFFECT = frozenset(
    """
    arith.constant hal.buffer.assert hal.buffer_usage hal.buffer_view.assert hal.command_buffer.create
    hal.command_buffer.execution_barrier hal.command_buffer.finalize hal.device.allocator hal.device.queue.barrier
    hal.device.queue.dealloca hal.device.queue.execute hal.element_type hal.encoding_type hal.fence.await
    hal.fence.create hal.fence.join hal.memory_type
    """.split()  # noqa: SIM905
)

# In these, {0} is an operand's bits, and {s0} is the same as a signed number.
_ARITHMETIC = {
    "arith.addi": "{0} + {1}",
    "arith.subi": "{0} - {1}",
    "arith.muli": "{0} * {1}",
    "arith.divui": "{1} ? {0} / {1} : 0",
    "arith.remui": "{1} ? {0} % {1} : 0",
    "arith.divsi": "{1} ? {s0} / {s1} : 0",
    "arith.remsi": "{1} ? {s0} % {s1} : 0",
    "arith.andi": "{0} & {1}",
    "arith.ori": "{0} | {1}",
    "arith.xori": "{0} ^ {1}",
    "arith.shli": "{0} << {1}",
    "arith.shrui": "{0} >> {1}",
    "arith.shrsi": "{s0} >> {1}",
    "arith.minui": "{0} < {1} ? {0} : {1}",
    "arith.maxui": "{0} > {1} ? {0} : {1}",
    "arith.minsi": "{s0} < {s1} ? {0} : {1}",
    "arith.maxsi": "{s0} > {s1} ? {0} : {1}",
    "arith.bitcast": "{0}",
    "arith.extui": "{0}",
    "arith.trunci": "{0}",
    "arith.index_castui": "{0}",
    "arith.extsi": "{s0}",
    "arith.index_cast": "{s0}",
    "util.align": "({0} + {1} - 1) / {1} * {1}",
}
_COMPARISONS = (  # in the order of arith.cmpi's predicates
    *("{0} == {1}", "{0} != {1}"),
    *("{s0} < {s1}", "{s0} <= {s1}", "{s0} > {s1}", "{s0} >= {s1}"),
    *("{0} < {1}", "{0} <= {1}", "{0} > {1}", "{0} >= {1}"),
)


class Signature(NamedTuple):
    inputs: int  # any further arguments are buffers for the results
    result_bytes: Sequence[int]

    @staticmethod
    def of(case: Case) -> Signature:
        return Signature(len(case.inputs), [answer.nbytes for answer in case.answers])


@dataclass
class Schedule:
    """A module's schedule in C: the statements of each function and initializer, and what they need to run."""

    functions: dict[str, list[str]] = field(default_factory=dict)
    initializers: list[list[str]] = field(default_factory=list)
    kernels: list[tuple[str, str]] = field(default_factory=list)  # each one's library and name
    called: dict[str, set[str]] = field(default_factory=dict)  # by function, the names of its kernels
    variables: list[int] = field(default_factory=list)  # the first value of each global
    scratch: int = 0  # bytes that any one call needs
    permanent: int = 0  # bytes that the initializers fill


def translate(
    module: Module, signatures: Mapping[str, Signature], blob: Blob, into: Schedule | None = None
) -> Schedule:
    """Translate the functions named in `signatures`. Their constants are added to `blob`."""
    schedule = into or Schedule()
    schedule.variables = [value % 2**64 for value in module.variables.values()]
    for blocks in module.initializers:
        writer = _Writer(module, schedule, blob, blocks, initializer=True)
        schedule.initializers.append(writer.statements())
        schedule.permanent += writer.memory
    for name, signature in signatures.items():
        blocks = module.functions[name]
        _copy_returned_inputs(blocks, signature)
        writer = _Writer(module, schedule, blob, blocks, initializer=False)
        schedule.functions[name] = writer.statements()
        schedule.called[name] = writer.called
        schedule.scratch = max(schedule.scratch, writer.memory)
    return schedule


def _copy_returned_inputs(blocks: list[BasicBlock], signature: Signature) -> None:
    """Make sure that no result lies in an input, which the caller may overwrite with another result."""
    origins = _memory.origins(blocks)
    zero = Value("", "number", constant=0)
    for block in (block for block in blocks if block.ops[-1].name == "util.return"):
        results = block.ops[-1].operands
        for i, (result, size) in enumerate(zip(results, signature.result_bytes, strict=True)):
            if not origins[result].isdisjoint(blocks[0].arguments[: signature.inputs]):
                results[i] = Value(f"{block.label}_result_{i}", "buffer")
                length = Value("", "number", constant=size)
                block.ops[-1:-1] = [
                    Op("hal.allocator.allocate", [length], [results[i]]),
                    Op("hal.device.queue.copy", [result, zero, results[i], zero, length], []),
                ]


class _Writer:
    """Writes the body of one function."""

    def __init__(
        self, module: Module, schedule: Schedule, blob: Blob, blocks: list[BasicBlock], initializer: bool
    ) -> None:
        self._module, self._schedule, self._blob, self._blocks = module, schedule, blob, blocks
        self._initializer = initializer
        self.called: set[str] = set()
        self._places = _memory.plan(blocks, reuse=not initializer)
        self.memory = max((place.end for place in self._places.values()), default=0)

    def statements(self) -> list[str]:
        body = [f"{value.name} = arguments[{i}];" for i, value in enumerate(self._blocks[0].arguments)]
        values: list[Value] = []
        for block in self._blocks:
            body += [f"{block.label}:;"] * (block is not self._blocks[0])
            values += block.arguments
            for op in block.ops:
                body += self._translate(op)
                values += op.results
        variables = [value for value in values if value.kind != "handle" and value.constant is None]
        return [f"{_declare(value, value.name)} = 0;" for value in variables] + body

    def _translate(self, op: Op) -> list[str]:
        if op.name in _NO_EFFECT or (op.results and all(result.kind == "handle" for result in op.results)):
            return []
        if op.edges:
            return [_branch(op)]
        if op.name in ("util.optimization_barrier", "util.assume.int"):
            pairs = zip(op.results, op.operands, strict=True)
            return [f"{result.name} = {_c(operand)};" for result, operand in pairs if result.kind != "handle"]
        if op.results:
            return [f"{op.results[-1].name} = {self._expression(op)};"]
        return self._effect(op)

    def _expression(self, op: Op) -> str:
        """The value of the last result of `op`."""
        operands, result = [_c(operand) for operand in op.operands], op.results[-1]
        match op.name:
            case name if name in _ARITHMETIC:
                return _arithmetic(_ARITHMETIC[name], op)
            case "arith.cmpi":
                return _arithmetic(_COMPARISONS[op.attributes["predicate"]], op)
            case "arith.select":
                return "{} ? {} : {}".format(*operands)
            case "util.null":
                return "NULL"
            case name if name in _memory.ALLOCATIONS:
                return self._allocation(self._places[result])
            case "util.buffer.constant":
                return f"context->constants + {self._blob.add(op.attributes['value'])}"
            case "hal.allocator.import":
                return f"{operands[-3]} + {operands[-2]}"
            case "hal.buffer_view.buffer":
                return operands[0]
            case "hal.buffer_view.create" | "hal.buffer.subspan":
                return f"{operands[0]} + {operands[1]}"
            case "hal.buffer.load":
                return _truncate(f"load(context, {operands[0]} + {operands[1]}, {_bytes(result)})", result)
            case "util.global.load":
                return self._variable(op, result)
            case "hal.executable.lookup.function":
                executable, *_, name = op.attributes["symbol"]
                kernel = (self._module.libraries[executable], name)
                self.called.add(name)
                if kernel not in self._schedule.kernels:
                    self._schedule.kernels.append(kernel)
                return f"{self._schedule.kernels.index(kernel)} /* {name} */"
        raise unsupported(f"'{op.name}'")

    def _effect(self, op: Op) -> list[str]:
        operands = [_c(operand) for operand in op.operands]
        match op.name:
            case "hal.command_buffer.dispatch":
                return [_dispatch(op)]
            case "hal.command_buffer.copy_buffer" | "hal.device.queue.copy":
                return ["copy(context, {2} + {3}, {0} + {1}, {4});".format(*operands[-5:])]
            case "hal.command_buffer.fill_buffer" | "hal.device.queue.fill":
                return ["fill(context, {} + {}, {}, {}, {});".format(*operands[-4:], _bytes(op.operands[-1]))]
            case "hal.buffer.store":
                return ["fill(context, {1} + {2}, {3}, {0}, {3});".format(*operands, _bytes(op.operands[0]))]
            case "util.global.store" if self._initializer:
                stored = op.operands[0]
                return [] if stored.kind == "handle" else [f"{self._variable(op, stored)} = {operands[0]};"]
            case "util.status.check_ok":
                return [] if op.operands[0].constant == 0 else [f"if ({operands[0]}) return 1;"]
            case "util.return":
                return [*(f"results[{i}] = {result};" for i, result in enumerate(operands)), "return 0;"]
        raise unsupported(f"'{op.name}'")

    def _allocation(self, place: _memory.Place) -> str:
        start = f"context->scratch + {place.offset}"
        if self._initializer:
            start = f"context->permanent + {self._schedule.permanent + place.offset}"
        if not place.earlier:
            return start
        return f"unused_copy({start}, {place.size}, {array('char *const', [v.name for v in place.earlier])})"

    def _variable(self, op: Op, value: Value) -> str:
        return f"context->variables[{list(self._module.variables).index(op.attributes['global'])}].{value.kind}"


def _dispatch(op: Op) -> str:
    operands = (_c(operand) for operand in op.operands)
    groups = [list(islice(operands, size)) for size in op.attributes["operandSegmentSizes"]]
    *head, constants, buffers, offsets, _lengths = groups
    _commands, _executable, kernel, x, y, z = (operand for group in head for operand in group)
    bindings = [f"{buffer} + {offset}" for buffer, offset in zip(buffers, offsets, strict=True)]
    arrays = f"{array('const uint32_t', constants)}, {array('void *const', bindings)}"
    return f"if (dispatch(context, {kernel}, {x}, {y}, {z}, {arrays})) return 1;"


def _branch(op: Op) -> str:
    jumps = [_jump(edge) for edge in op.edges]
    match op.name:
        case "cf.br":
            return jumps[0]
        case "cf.cond_br":
            return f"if ({_c(op.operands[0])}) {jumps[0]} else {jumps[1]}"
        case "cf.switch":
            flag = op.operands[0]
            labels = ["default", *(f"case {case % 2**flag.bits}u" for case in op.attributes.get("case_values", ()))]
            cases = " ".join(f"{label}: {jump}" for label, jump in zip(labels, jumps, strict=True))
            return f"switch ({_c(flag)}) {{ {cases} }}"
    raise unsupported(f"'{op.name}'")


def _jump(edge: Edge) -> str:
    """A goto that sets its target's arguments, all at once, since one may be given another's old value."""
    pairs = [pair for pair in zip(edge.target.arguments, edge.values, strict=True) if pair[0].kind != "handle"]
    reads = [f"{_declare(argument, f'next_{argument.name}')} = {_c(value)};" for argument, value in pairs]
    writes = [f"{argument.name} = next_{argument.name};" for argument, _ in pairs]
    return " ".join(["{", *reads, *writes, f"goto {edge.target.label};", "}"])


def _arithmetic(formula: str, op: Op) -> str:
    signed = {f"s{i}": f"with_sign({_c(operand)}, {operand.bits})" for i, operand in enumerate(op.operands)}
    return _truncate(formula.format(*map(_c, op.operands), **signed), op.results[0])


def _truncate(expression: str, result: Value) -> str:
    return expression if result.bits == 64 else f"({expression}) & {2**result.bits - 1:#x}u"


def array(element: str, items: list[str]) -> str:
    """Two arguments: a count, and an array."""
    return f"{len(items)}, ({element}[]){{{', '.join(items)}}}" if items else "0, NULL"


def _declare(value: Value, name: str) -> str:
    return f"char *{name}" if value.kind == "buffer" else f"uint64_t {name}"


def _bytes(value: Value) -> int:
    return -(-value.bits // 8)


def _c(value: Value) -> str:
    return value.name if value.constant is None else f"{value.constant}ull"
