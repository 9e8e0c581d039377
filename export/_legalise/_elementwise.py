"""Replaces StableHLO's elementary functions with ours.

Each becomes a `stablehlo.map` that calls a scalar function, such as `pinnion.tanh.f64`. IREE then sees one operation
where it would have to fuse a hundred, and the module holds each function once.
"""

from __future__ import annotations

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

from ._maths import FUNCTIONS, Maths

_DTYPES = {"f64": jnp.float64, "f32": jnp.float32, "f16": jnp.float16, "bf16": jnp.bfloat16}


def is_elementary(operation: ir.Operation) -> bool:
    return operation.name.removeprefix("stablehlo.") in FUNCTIONS and str(operation.result.type.element_type) in _DTYPES


def replace(module: ir.Module, operations: list[ir.Operation]) -> None:
    defined = set()
    for operation in operations:
        result = ir.RankedTensorType(operation.result.type)
        name, element = operation.name.removeprefix("stablehlo."), str(result.element_type)
        symbol, count = f"pinnion.{name}.{element}", len(operation.operands)
        if symbol not in defined:
            defined.add(symbol)
            source = ir.Module.parse(_source(name, element, count))
            function = source.body.operations[0]
            function.attributes["sym_name"] = ir.StringAttr.get(symbol)
            function.attributes["sym_visibility"] = ir.StringAttr.get("private")
            module.body.append(function)
        with ir.InsertionPoint(operation), operation.location:
            operation.result.replace_all_uses_with(_mapped(symbol, list(operation.operands), result))
        operation.erase()


def _mapped(symbol: str, operands: list[ir.Value], result: ir.RankedTensorType) -> ir.Value:
    if result.rank == 0:
        return func.CallOp([result], symbol, operands).result
    scalar = ir.RankedTensorType.get([], result.element_type)
    mapped = stablehlo.MapOp(result, operands, ir.DenseI64ArrayAttr.get(list(range(result.rank))))
    body = mapped.computation.blocks.append(*[scalar] * len(operands))
    with ir.InsertionPoint(body):
        stablehlo.ReturnOp([func.CallOp([scalar], symbol, list(body.arguments)).result])
    return mapped.result


@cache
def _source(name: str, element: str, count: int) -> str:
    dtype = _DTYPES[element]
    working = np.dtype("float64" if element == "f64" else "float32")

    def scalar(*arguments: jax.Array) -> jax.Array:
        return FUNCTIONS[name](Maths(working), *(x.astype(working) for x in arguments)).astype(dtype)

    with jax.enable_x64(element == "f64"):
        return jax.jit(scalar).lower(*[jax.ShapeDtypeStruct((), dtype)] * count).as_text()
