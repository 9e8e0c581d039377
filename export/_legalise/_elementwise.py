"""Long elementwise computations, as scalar functions under a `stablehlo.map`.

Each of StableHLO's elementary functions becomes a call of one of ours, such as `pinnion.tanh.f64`, and so does the
random generator. IREE then sees one operation where it would have to fuse a hundred, and a module holds each once.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

from ._maths import FUNCTIONS, Maths
from ._refusals import Refusal

_DTYPES = {"f64": jnp.float64, "f32": jnp.float32, "f16": jnp.float16, "bf16": jnp.bfloat16, "ui32": jnp.uint32}
# Fused with a matrix product, these are unrolled over its whole tile, and take minutes for gfx1100.
_LONGEST = ("sine", "cosine", "tan")
_COEFFICIENTS = ("stablehlo.constant", "stablehlo.broadcast_in_dim", "stablehlo.select")


def replace(module: ir.Module, operations: list[ir.Operation]) -> None:
    """Rewrites those of the module's `operations` that we have a scalar function for."""
    defined = set()
    for operation in operations:
        if not (names := _functions(operation)):
            continue
        array = ir.RankedTensorType(operation.results[0].type)
        element = str(array.element_type)
        with ir.InsertionPoint(operation), operation.location:
            operands = [_broadcast(operand, array) for operand in operation.operands]
            apart = _fenced if names[0] in _LONGEST and array.rank else lambda value: value
            for name, result in zip(names, operation.results, strict=True):
                symbol = f"pinnion.{name}.{element}"
                if symbol not in defined:
                    defined.add(symbol)
                    _define(module, symbol, _source(name, element, len(operands)))
                result.replace_all_uses_with(apart(_mapped(symbol, list(map(apart, operands)), array)))
        operation.erase()


def replaced_by(symbol: str) -> str | None:
    """The StableHLO operation that a module's function of this name stands for, if it is an elementary function."""
    match = re.fullmatch(r"pinnion\.(\w+)\.f\d+", symbol)
    return match[1] if match else None


def _fenced(value: ir.Value) -> ir.Value:
    return stablehlo.OptimizationBarrierOp([value]).results[0]


def _functions(operation: ir.Operation) -> list[str]:
    """The scalar function for each result, if we have them."""
    name = operation.name.removeprefix("stablehlo.")
    if name == "func.call" and re.fullmatch(r"threefry2x32(_\d+)?", operation.attributes["callee"].value):
        types = {str(value.type.element_type) for value in operation.operands}
        return list(_THREEFRY) if (len(operation.operands), len(operation.results), types) == (4, 2, {"ui32"}) else []
    if name == "fma" and getattr(operation.operands[2].owner, "name", "") in _COEFFICIENTS:
        return []  # a step of Horner's rule, for which a plain product and sum will do
    return [name] if name in FUNCTIONS and isinstance(operation.result.type.element_type, ir.FloatType) else []


def _define(module: ir.Module, symbol: str, text: str) -> None:
    source = ir.Module.parse(text)  # it owns the function, so it must outlive the move
    function = source.body.operations[0]
    function.attributes["sym_name"] = ir.StringAttr.get(symbol)
    function.attributes["sym_visibility"] = ir.StringAttr.get("private")
    module.body.append(function)


def _broadcast(value: ir.Value, array: ir.RankedTensorType) -> ir.Value:
    if value.type == array:
        return value
    return stablehlo.broadcast_in_dim(array, value, ir.DenseI64ArrayAttr.get(list(range(value.type.rank))))


def _mapped(symbol: str, operands: list[ir.Value], array: ir.RankedTensorType) -> ir.Value:
    if array.rank == 0:
        return func.CallOp([array], symbol, operands).result
    scalar = ir.RankedTensorType.get([], array.element_type)
    mapped = stablehlo.MapOp(array, operands, ir.DenseI64ArrayAttr.get(list(range(array.rank))))
    body = mapped.computation.blocks.append(*[scalar] * len(operands))
    with ir.InsertionPoint(body):
        stablehlo.ReturnOp([func.CallOp([scalar], symbol, list(body.arguments)).result])
    return mapped.result


@cache
def _source(name: str, element: str, count: int) -> str:
    if element not in _DTYPES:
        raise Refusal(f"{name} of type {element}", "Convert to float32 first")
    scalar = jax.ShapeDtypeStruct((), _DTYPES[element])
    with jax.enable_x64(element == "f64"):
        traced = jax.jit(_THREEFRY.get(name) or partial(_elementary, name)).trace(*[scalar] * count)
        return str(traced.lower().as_text())


def _elementary(name: str, *arguments: jax.Array) -> jax.Array:
    working = np.dtype(jnp.promote_types(arguments[0].dtype, np.float32))
    return FUNCTIONS[name](Maths(working), *(x.astype(working) for x in arguments)).astype(arguments[0].dtype)


def _threefry(word: int, first: jax.Array, second: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    """Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011), which is JAX's generator."""
    keys = [first, second, first ^ second ^ 0x1BD11BDA]
    a, b = a + first, b + second
    for group in range(1, 6):
        for turn in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            a += b
            b = (b << turn | b >> 32 - turn) ^ a
        a, b = a + keys[group % 3], b + keys[(group + 1) % 3] + group
    return (a, b)[word]


_THREEFRY: dict[str, Callable[..., Any]] = {f"threefry_{word}": partial(_threefry, word) for word in range(2)}
