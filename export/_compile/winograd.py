"""Convolutions of many channels with fewer products, for a CPU: Winograd's F(2, 5), along one axis.

Two neighbouring results share their products, 6 in place of 10. Larger blocks would save more, but lose digits, and let
a value reach results whose window it is not in. For kernels of 3, the transforms cost about as much as F(2, 3) saves.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, stablehlo

_TAPS = 5
_POINTS = (0, 1, -1, 2, -0.5)  # and infinity
_DTYPES = {"f32": np.float32, "f64": np.float64}
_FEWEST_CHANNELS, _FEWEST_PLACES = 32, 256  # with fewer, the transforms cost more than they save


def rewritten(text: str) -> str:
    """The choice never depends on the batch, so a row has the same bits in any."""
    if "stablehlo.convolution" not in text:
        return text
    with mlir.make_ir_context():
        module, found = ir.Module.parse(text), []
        module.operation.walk(lambda op: found.append(op) or ir.WalkResult.ADVANCE)  # type: ignore[func-returns-value]
        for number, op in enumerate(op for op in [*found] if op.name == "stablehlo.convolution"):
            if source := _source(op):
                own = ir.Module.parse(source)  # it owns the function, so it must outlive the move
                (function,) = own.body.operations
                function.attributes["sym_name"] = ir.StringAttr.get(name := f"winograd_{number}")
                function.attributes["sym_visibility"] = ir.StringAttr.get("private")
                module.body.append(function)
                with ir.InsertionPoint(op), op.location:
                    op.result.replace_all_uses_with(func.CallOp([op.result.type], name, list(op.operands)).result)
                op.erase()
        return str(module.operation.get_asm(enable_debug_info=False))


def _source(op: ir.Operation) -> str:
    """A module whose one function does the same, or nothing if that would not pay."""
    given, n = op.attributes, stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"])
    numbers = lax.ConvDimensionNumbers(
        (n.input_batch_dimension, n.input_feature_dimension, *n.input_spatial_dimensions),
        (n.kernel_output_feature_dimension, n.kernel_input_feature_dimension, *n.kernel_spatial_dimensions),
        (n.output_batch_dimension, n.output_feature_dimension, *n.output_spatial_dimensions),
    )
    types = [value.type for value in (*op.operands, op.result)]
    _, kernel, result = ([type.shape[axis] for axis in axes] for type, axes in zip(types, numbers, strict=True))
    elements, steps = {str(type.element_type) for type in types}, ("window_strides", "lhs_dilation", "rhs_dilation")
    if (
        len(kernel) < 4
        or kernel[2] != _TAPS
        or min(kernel[:2]) < _FEWEST_CHANNELS
        or math.prod(result[2:]) < _FEWEST_PLACES
        or result[2] < 8
        or elements not in [{name} for name in _DTYPES]
        or any(step != 1 for name in steps if name in given for step in given[name])
        or any(given[name].value != 1 for name in ("feature_group_count", "batch_group_count"))
        or ("window_reversal" in given and any(given["window_reversal"]))
    ):
        return ""
    padding = np.array(given["padding"]).tolist() if "padding" in given else [[0, 0]] * len(kernel[2:])
    arguments = [jax.ShapeDtypeStruct(type.shape, _DTYPES[str(type.element_type)]) for type in types[:2]]
    with jax.enable_x64():
        traced = jax.jit(functools.partial(_convolution, numbers, padding, result[2])).trace(*arguments)
        return str(traced.lower(lowering_platforms=("iree",)).as_text())


def _convolution(
    numbers: lax.ConvDimensionNumbers, padding: list[Any], size: int, x: jax.Array, kernel: jax.Array
) -> jax.Array:
    (axis, own, last), pairs, apart = (axes[2] for axes in numbers), (size + 1) // 2, lax.optimization_barrier
    low, high = padding[0]
    x = lax.pad(
        x, np.zeros((), x.dtype), [(low, high + size % 2, 0) if n == axis else (0, 0, 0) for n in range(x.ndim)]
    )
    rows = [lax.slice_in_dim(x, n, n + 2 * pairs - 1, 2, axis) for n in range(_TAPS + 1)]
    weights, ones = [lax.slice_in_dim(kernel, n, n + 1, 1, own) for n in range(_TAPS)], [1] * len(padding)
    of_rows, of_weights, of_products = _transforms()
    products = [
        lax.conv_general_dilated(
            apart(_mixed(b, rows)), apart(_mixed(g, weights)), ones, [(0, 0), *padding[1:]], dimension_numbers=numbers
        )
        for b, g in zip(of_rows, of_weights, strict=True)
    ]
    products = [lax.expand_dims(apart(product), [last + 1]) for product in products]
    shape = (*products[0].shape[: last + 1], 2, *products[0].shape[last + 2 :])
    is_first = lax.broadcasted_iota(np.int32, shape, last + 1) == 0
    both = lax.select(is_first, *(jnp.broadcast_to(_mixed(a, products), shape) for a in of_products))
    return lax.slice_in_dim(lax.collapse(both, last, last + 2), 0, size, 1, last)


def _transforms() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Toom and Cook's: polynomials are evaluated at the points, multiplied there, and interpolated."""

    def values(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])

    of_rows = np.linalg.inv(values(_TAPS + 1)).T
    scales = np.array([row[abs(row) > 1e-9][-1:] for row in of_rows])  # so that the rows' factors are exact
    return np.round(of_rows / scales, 9), values(_TAPS) * scales, values(2).T


def _mixed(factors: np.ndarray, arrays: Sequence[jax.Array]) -> jax.Array:
    terms = (float(factor) * array for factor, array in zip(factors, arrays, strict=True) if factor)
    return functools.reduce(operator.add, terms)
