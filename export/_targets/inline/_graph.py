"""StableHLO text as plain Python objects, with every call inlined."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters.mlir import make_ir_context

from pinnion.export._legalise import replaced_by

_DTYPES = {"i1": "bool", "f32": "float32", "f64": "float64"}
_DTYPES |= {f"{u}i{bits}": f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)}

_DIMENSIONS = (
    stablehlo.ConvDimensionNumbers,
    stablehlo.DotDimensionNumbers,
    stablehlo.GatherDimensionNumbers,
    stablehlo.ScatterDimensionNumbers,
)


class NotCovered(Exception):
    """The program uses something that has no inline form. The message names it."""


@dataclass(eq=False)
class Value:
    shape: tuple[int, ...]
    dtype: str
    source: Op | None = field(default=None, repr=False)


@dataclass(eq=False)
class Op:
    name: str  # without "stablehlo."
    operands: list[Value]
    results: list[Value]
    attributes: dict[str, Any]
    regions: list[Region] = field(default_factory=list)

    def __post_init__(self) -> None:
        for result in self.results:
            result.source = self

    def captured(self) -> Iterator[Value]:
        """Every value that its regions read, their own included."""
        for region in self.regions:
            yield from region.results
            for op in region.ops:
                yield from op.operands
                yield from op.captured()


@dataclass(eq=False)
class Region:
    arguments: list[Value]
    ops: list[Op]
    results: list[Value]


def parse(text: str) -> Region:
    """The function `main`."""
    with make_ir_context():
        module = ir.Module.parse(text)
        reader = _Reader({op.sym_name.value: op.body.blocks[0] for op in module.body if hasattr(op, "entry_block")})
        return reader.block(reader.functions["main"], {})


@dataclass
class _Reader:
    functions: dict[str, Any]

    def block(self, block: Any, known: dict[Any, Value]) -> Region:
        arguments = [_value(argument) for argument in block.arguments]
        ops: list[Op] = []
        return Region(arguments, ops, self._inline(block, arguments, known, ops))

    def _inline(
        self, block: Any, arguments: Sequence[Value], known: dict[Any, Value], ops: list[Op], mapped: bool = False
    ) -> list[Value]:
        """Append the block's operations to `ops`, and give its results. A `mapped` one is for each element."""
        known.update(zip(block.arguments, arguments, strict=True))
        *body, last = (view.operation for view in block.operations)
        for op in body:
            name = op.name.removeprefix("stablehlo.")
            operands = [known[operand] for operand in op.operands]
            callee = next((op.attributes[key].value for key in ("callee", "decomposition") if key in op.attributes), "")
            # The legaliser's elementary functions would not survive a host's -ffast-math, so `_maths` has its own.
            # Its fma is kept, since Fortran 2008 has none, and regrouping costs it only the extra precision.
            if (replaced := replaced_by(callee)) and replaced != "fma":
                name, callee = replaced, ""
            if callee:
                results = self._inline(self.functions[callee], operands, {}, ops, mapped)
            elif name == "while":
                results = self._loop(op, operands, known, ops)
            elif name == "map":
                results = self._inline(op.regions[0].blocks[0], operands, known, ops, mapped=True)
            elif name == "optimization_barrier" or (mapped and name in ("reshape", "broadcast_in_dim")):
                results = operands
            else:
                shape = max((operand.shape for operand in operands), key=len, default=()) if mapped else None
                results = [_value(result, shape) for result in op.results]
                attributes = {key: _attribute(op.attributes[key]) for key in op.attributes}
                regions = [self.block(region.blocks[0], known) for region in op.regions]
                ops += _split_joined_weights(Op(name, operands, results, attributes, regions))
            known.update(zip(op.results, results, strict=True))
        return [known[operand] for operand in last.operands]

    def _loop(self, op: Any, operands: list[Value], known: dict[Any, Value], ops: list[Op]) -> list[Value]:
        """A loop that carries only what it changes, and reads the rest from outside."""
        condition, body = (region.blocks[0] for region in op.regions)
        probes = [Value(operand.shape, operand.dtype) for operand in operands]
        returned = self._inline(body, probes, known, [])
        carried = [k for k, value in enumerate(returned) if value not in (probes[k], operands[k])]

        def renewed() -> list[Value]:
            return [Value(v.shape, v.dtype) if k in carried else v for k, v in enumerate(operands)]

        def only_carried(values: list[Value]) -> list[Value]:
            return [values[k] for k in carried]

        regions = []
        for block in (condition, body):
            arguments, inner = renewed(), list[Op]()
            given = self._inline(block, arguments, known, inner)
            regions.append(Region(only_carried(arguments), inner, only_carried(given) if block is body else given))
        results = renewed()
        ops.append(Op("while", only_carried(operands), only_carried(results), {}, regions))
        return results


def _split_joined_weights(op: Op) -> list[Op]:
    """x @ [A B] as [x @ A  x @ B]. Linen's LSTM joins its gates' weights, which would copy them all to the stack."""
    join = op.operands[1].source if op.name == "dot_general" else None
    if join is None or join.name != "concatenate":
        return [op]
    (result,), axis, numbers = op.results, join.attributes["dimension"], op.attributes["dot_dimension_numbers"]
    if (
        axis != len(op.operands[1].shape) - 1
        or axis in numbers.rhs_contracting_dimensions + numbers.rhs_batching_dimensions
    ):
        return [op]
    parts = [Value((*result.shape[:-1], part.shape[-1]), result.dtype) for part in join.operands]
    products = [Op(op.name, [op.operands[0], a], [b], op.attributes) for a, b in zip(join.operands, parts, strict=True)]
    return [*products, Op("concatenate", parts, [result], {"dimension": len(result.shape) - 1})]


def _value(value: Any, shape: tuple[int, ...] | None = None) -> Value:
    element = str(getattr(value.type, "element_type", value.type))
    if element not in _DTYPES:
        raise NotCovered(f"the type {element.replace('f16', 'float16')}")
    return Value(tuple(value.type.shape) if shape is None else shape, _DTYPES[element])


def _attribute(attribute: Any) -> Any:
    if isinstance(attribute, ir.DenseElementsAttr):
        shape = attribute.type.shape
        dtype = _DTYPES.get(str(attribute.type.element_type))
        if attribute.is_splat:
            return np.broadcast_to(np.array(attribute.get_splat_value().value).astype(dtype), shape)
        return np.array(list(attribute) if dtype == "bool" else attribute, dtype).reshape(shape)
    if isinstance(attribute, ir.DenseI64ArrayAttr | ir.DenseBoolArrayAttr):
        return tuple(attribute)
    for kind in (*_DIMENSIONS, stablehlo.ComparisonDirectionAttr, stablehlo.ComparisonTypeAttr):
        if kind.isinstance(attribute):
            attribute = kind(attribute)
    return getattr(attribute, "value", attribute)
