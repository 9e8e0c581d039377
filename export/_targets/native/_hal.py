"""Reads IREE's host schedule (its `hal` dialect) into plain objects.

The schedule says which kernel to run on which part of which buffer. The dialect is internal to IREE, so whatever is
not understood is refused, here and in `_schedule.py`.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from iree.compiler import ir

from pinnion.runtime import PinnionError

_BUFFER_TYPES = ("!hal.buffer", "!hal.buffer_view", "!util.buffer")

# Initializers with these find the device and load the kernels, which a linked library has no need to do.
_DISCOVERY = {"hal.devices.get", "hal.device.query", "hal.executable.create"}

# Results that are the same in every call: each wait has ended, and constants can be used where they lie.
_KNOWN = {"hal.fence.await": 0, "hal.allocator.import": 1}


@dataclass(eq=False)
class Value:
    """A pointer to memory, the bits of a number, or a handle (a fence, a device), which has no part in plain C."""

    name: str
    kind: Literal["buffer", "number", "handle"]
    bits: int = 64
    constant: int | None = None


@dataclass(eq=False)
class Edge:
    """A jump, and the values that it gives to its target's arguments."""

    target: BasicBlock
    values: list[Value]


@dataclass(eq=False)
class Op:
    name: str
    operands: list[Value]
    results: list[Value]
    attributes: dict[str, Any] = field(default_factory=dict)
    edges: list[Edge] = field(default_factory=list)


@dataclass(eq=False)
class BasicBlock:
    label: str
    arguments: list[Value]
    ops: list[Op] = field(default_factory=list)


@dataclass
class Module:
    functions: dict[str, list[BasicBlock]]
    initializers: list[list[BasicBlock]]
    variables: dict[str, int]  # each global, with the number that it starts from
    libraries: dict[str, str]  # for each of a CPU's executables, the start of its one symbol in the object file


def unsupported(what: str) -> PinnionError:
    return PinnionError(
        f"The native target cannot translate {what} in IREE's schedule. Check that iree-base-compiler is the version "
        "that pinnion requires. If it is, report this; the cpu target runs the same program from Python."
    )


def read(text: str) -> Module:
    module = Module({}, [], {}, {})
    with ir.Context():
        parsed = ir.Module.parse(text)
        for op in (view.operation for view in parsed.body.operations):
            attributes = _attributes(op)
            if op.name == "util.func":
                module.functions[attributes["sym_name"]] = _blocks(op)
            elif op.name == "util.initializer":
                if not any(inner.operation.name in _DISCOVERY for b in op.regions[0].blocks for inner in b.operations):
                    module.initializers.append(_blocks(op))
            elif op.name == "util.global":
                module.variables[attributes["sym_name"]] = attributes.get("initial_value", 0)
            elif op.name == "hal.executable":
                binary = op.regions[0].blocks[0].operations[0]
                is_linked = binary.attributes["format"].value == "static"
                symbol = _dense(str(binary.attributes["data"])).rstrip(b"\0").decode() if is_linked else ""
                module.libraries[attributes["sym_name"]] = symbol
            else:
                raise unsupported(f"'{op.name}'")
    return module


def _blocks(function: ir.Operation) -> list[BasicBlock]:
    """The blocks of a function that can be reached, its entry first."""
    values: dict[ir.Value, Value] = {}

    def value(original: ir.Value) -> Value:
        if original not in values:
            values[original] = _value(original, len(values))
        return values[original]

    originals = list(function.regions[0].blocks)
    blocks = [BasicBlock(f"block_{i}", [value(a) for a in block.arguments]) for i, block in enumerate(originals)]
    for block, original in zip(blocks, originals, strict=True):
        for source in (view.operation for view in original.operations):
            op = Op(source.name, [value(v) for v in source.operands], [value(v) for v in source.results])
            op.attributes = _attributes(source)
            if op.name == "arith.constant":
                op.results[0].constant = op.attributes["value"] % 2 ** op.results[0].bits
            elif op.name in _KNOWN:
                op.results[0].constant = _KNOWN[op.name]
            _add_edges(op, [blocks[originals.index(target)] for target in source.successors])
            block.ops.append(op)

    reached = [blocks[0]]
    for block in reached:
        last = block.ops[-1]
        if last.name == "cf.cond_br" and (condition := last.operands[0].constant) is not None:
            last = block.ops[-1] = Op("cf.br", [], [], edges=[last.edges[0 if condition else 1]])
        reached.extend(dict.fromkeys(edge.target for edge in last.edges if edge.target not in reached))
    return [block for block in blocks if block in reached]


def _add_edges(op: Op, targets: list[BasicBlock]) -> None:
    """Move a branch's last operands, which are the arguments of its targets in order, to its edges."""
    for target in reversed(targets):
        start = len(op.operands) - len(target.arguments)
        op.edges.insert(0, Edge(target, op.operands[start:]))
        del op.operands[start:]


def _value(original: ir.Value, number: int) -> Value:
    kind = str(original.type)
    if kind in _BUFFER_TYPES:
        return Value(f"buffer_{number}", "buffer")
    if kind.startswith("!hal."):
        return Value("", "handle")
    if kind == "index" or re.fullmatch(r"(i|f|bf)\d\d?", kind):
        return Value(f"number_{number}", "number", 64 if kind == "index" else original.type.width)
    raise unsupported(f"a value of type {kind}")


def _attributes(op: ir.Operation) -> dict[str, Any]:
    """The attributes of `op` that translation uses: numbers as their bits, names, and constant data as bytes."""
    found: dict[str, Any] = {}
    for name in op.attributes:
        attribute = op.attributes[name]
        if isinstance(attribute, ir.IntegerAttr | ir.BoolAttr | ir.StringAttr | ir.FlatSymbolRefAttr):
            found[name] = attribute.value
        elif isinstance(attribute, ir.FloatAttr):
            number, _, dtype = str(attribute).partition(" : ")
            found[name] = int.from_bytes(_element(number, dtype or "f64"), "little")
        elif isinstance(attribute, ir.SymbolRefAttr):
            found["symbol"] = attribute.value
        elif isinstance(attribute, ir.DenseI32ArrayAttr | ir.DenseIntElementsAttr) and name != "value":
            found[name] = [int(number) for number in attribute]
        elif name == "value":
            found[name] = _data(str(attribute))
        elif name == "initial_value" and not str(attribute).startswith("#hal."):
            raise unsupported(f"the initial value {str(attribute)[:40]}")
    return found


def _data(text: str) -> bytes:
    """The bytes of a constant. IREE's own attributes are opaque to its Python bindings, so this reads their text."""
    if composite := re.match(r"#util\.composite<(\d+)xi8, \[", text):
        data = b"".join(_data(line.strip().rstrip(",")) for line in text.splitlines()[1:-1])
        if len(data) != int(composite[1]):
            raise unsupported("a constant whose parts do not add up to its size")
        return data
    if pattern := re.fullmatch(r"#util\.byte_pattern<(\d+)> (:.*)", text):
        return bytes([int(pattern[1])]) * len(_dense(f"dense<0> {pattern[2]}"))
    return _dense(text)


def _dense(text: str) -> bytes:
    literal, _, kind = text.rpartition("> : ")
    parts = re.fullmatch(r"(?:tensor|vector)<((?:\d+x)*)(complex<)?(\w+)>?>", kind)
    if not parts or not literal.startswith("dense<"):
        raise unsupported(f"the constant {text[:40]}")
    literal = literal.removeprefix("dense<")
    count = math.prod(int(size) for size in parts[1].split("x")[:-1]) * (2 if parts[2] else 1)
    size = count * len(_element("0", parts[3]))
    if literal.startswith('"0x'):
        data = bytes.fromhex(literal[3:-1])
        if parts[3] == "i1" and len(data) < size:
            return np.unpackbits(np.frombuffer(data, np.uint8), count=count, bitorder="little").tobytes()
    else:
        data = b"".join(_element(number, parts[3]) for number in re.findall(r"[\w.+-]+", literal))
    return data * (size // len(data)) if data else b""  # one element stands for all


def _element(number: str, dtype: str) -> bytes:
    bits = 64 if dtype == "index" else int(dtype.lstrip("bfisu"))
    size = -(-bits // 8)
    if "f" in dtype and not number.startswith("0x"):
        return np.array(float(number), jnp.dtype(dtype.replace("f", "float"))).tobytes()
    integer = number == "true" if number in ("true", "false") else int(number, 0)
    return (integer % 2**bits).to_bytes(size, "little")
