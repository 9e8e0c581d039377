"""What each of JAX's primitives does with the axes of its operands. It either moves elements, or combines them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

Shape = tuple[int, ...]
Kept = dict[int, int]  # the axes that pass from an operand to a result, and their places there; it combines the others

_ELEMENTWISE = """abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e
    bessel_i1e cbrt ceil clamp clz complex conj convert_element_type copy cos cosh cospi digamma div eq eq_to erf
    erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma igamma_grad_a igammac imag integer_pow is_finite
    le le_to lgamma log log1p log2 log2p1 logistic lt lt_to max min mul mulhi name ne neg nextafter not one_minus_square
    or polygamma polynomial population_count pow random_fold_in random_gamma random_gamma_grad real reduce_precision
    regularized_incomplete_beta rem round rsqrt select_n sharding_constraint shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sinpi sqrt square stop_gradient sub tan tanh tanpi threefry2x32 xor zeta"""
ELEMENTWISE = frozenset(_ELEMENTWISE.split())
# Each of these adds axes at the end, or takes them from there.
_TRAILING = ("bitcast_convert_type", *(f"random_{n}" for n in ("bits", "clone", "seed", "split", "unwrap", "wrap")))

_UNSET = ("empty", "empty2")
_OF_MATRICES = ("cholesky", "eig", "eigh", "hessenberg", "lu", "lu_pivots_to_permutation", "qr", "schur", "svd")


def _broadcast(x: np.ndarray, *, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any) -> np.ndarray:
    return np.broadcast_to(np.expand_dims(x, [a for a in range(len(shape)) if a not in broadcast_dimensions]), shape)


def _slice(x: np.ndarray, *, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or itertools.repeat(1)))]


def _pad(x: np.ndarray, value: np.ndarray, *, padding_config: Any) -> np.ndarray:
    for axis, (low, high, between) in enumerate(padding_config):
        size = x.shape[axis]
        source, gap = np.divmod(np.arange(-low, size + max(size - 1, 0) * between + high), between + 1)
        extended = np.insert(x, size, value, axis)
        x = extended.take(np.where((gap == 0) & (source >= 0) & (source < size), source, size), axis)
    return x


# These give each element of a result from one of an operand, so NumPy can do the same to what is known about them.
MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "device_put": lambda *xs, **_: xs,
    "optimization_barrier": lambda *xs: xs,
    "pad": _pad,
    "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(dimensions or range(x.ndim)).reshape(new_sizes),
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "slice": _slice,
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes[:-1], dtype=int), axis),
    "squeeze": lambda x, dimensions: x.squeeze(tuple(dimensions)),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "tile": lambda x, reps: np.tile(x, reps),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "unstack": lambda x, axis: list(np.moveaxis(x, axis, 0)),
}


def shape_of(atom: Any) -> Shape:
    return getattr(atom.aval, "shape", ())  # a token has none


def kept_axes(eqn: JaxprEqn) -> list[Kept] | None:
    """For each operand of a primitive that combines elements, or None if the primitive is not known."""
    name, params = eqn.primitive.name, eqn.params
    shapes, result = list(map(shape_of, eqn.invars)), shape_of(eqn.outvars[0])
    rank = len(shapes[0]) if shapes else 0

    def alike(axes: Iterable[int]) -> list[Kept]:
        kept = _same(axes)
        return [{a: b for a, b in kept.items() if a < len(shape)} for shape in shapes]

    def all_but(*axes: int) -> list[Kept]:
        return alike(axis for axis in range(rank) if axis not in axes)

    if name in ELEMENTWISE or name in _TRAILING or name in (*_UNSET, "iota", "platform_index"):
        return alike(range(len(result)))
    if "window_dimensions" in params:
        sizes = (params.get(key, [1] * rank) for key in ("window_dimensions", "window_strides", "base_dilation"))
        return alike(a for a, each in enumerate(zip(*sizes, params["padding"], strict=True)) if each == _UNTOUCHED)
    if name.startswith(("reduce", "argm")):
        left = _others(rank, params["dimensions" if name == "reduce" else "axes"])
        return [_onto(left if shape else ()) for shape in shapes]
    if name.startswith("cum") or name in ("sort", "top_k"):
        return all_but(params.get("axis", params.get("dimension", rank - 1)))
    if name == "fft":
        return alike(range(rank - len(params["fft_lengths"])))
    if name in _OF_MATRICES:
        return alike(range(rank - 2 + (name == "lu_pivots_to_permutation")))
    if name == "tridiagonal_solve":
        return alike(range(len(result) - 2))
    if name == "triangular_solve":
        return [_same(range(rank - 2)), _same([*range(rank - 2), rank - 2 + params["left_side"]])]
    if name == "dynamic_slice":
        return alike(axis for axis in range(rank) if shapes[0][axis] == result[axis])
    if name == "dynamic_update_slice":
        return [_same(range(rank)), *alike(axis for axis in range(rank) if shapes[1][axis] == result[axis])[1:]]
    rule = _RULES.get(name.partition("-")[0])
    return rule(*shapes, result, **params) if rule else None


def worked_axes(eqn: JaxprEqn, kept: list[Kept], rank: int) -> list[int]:
    """Those of a result along which its elements are made in different ways."""
    name = eqn.primitive.name
    if name == "iota":
        return [eqn.params["dimension"]]
    if name in ELEMENTWISE or name in _UNSET:
        return []
    deciding = kept[1:] if name.startswith(("scatter", "dynamic_update_slice")) else kept
    return _others(rank, [axis for axes in deciding for axis in axes.values()])


def indices(name: str) -> slice:
    """Which of a primitive's operands say where it reads or writes."""
    places = {"gather": (1, 2), "scatter": (1, 2), "dynamic_slice": (1, None), "dynamic_update_slice": (2, None)}
    return slice(*places.get(name.partition("-")[0], (0, 0)))


_UNTOUCHED = 1, 1, 1, (0, 0)  # a window's size, its stride, the operand's dilation, and the padding


def _dot(left: Shape, right: Shape, _: Shape, *, dimension_numbers: Any, **__: Any) -> list[Kept]:
    (summed_left, summed_right), (batch_left, batch_right) = dimension_numbers
    first = _onto([*batch_left, *_others(len(left), [*batch_left, *summed_left])])
    free = _others(len(right), [*batch_right, *summed_right])
    return [first, _onto(batch_right) | _onto(free, itertools.count(len(first)))]


def _convolution(_: Shape, kernel: Shape, __: Shape, *, dimension_numbers: Any, **params: Any) -> list[Kept]:
    given, weights, made = dimension_numbers
    sizes = [kernel[axis] for axis in weights[2:]], params["window_strides"], params["lhs_dilation"], params["padding"]
    pointwise = [2 + axis for axis, each in enumerate(zip(*sizes, strict=True)) if each == _UNTOUCHED]
    kept = [*[0] * (params["batch_group_count"] == 1), *pointwise]
    return [{given[axis]: made[axis] for axis in kept}, {weights[0]: made[1]}]


def _gather(operand: Shape, starts: Shape, result: Shape, *, dimension_numbers: Any, **_: Any) -> list[Kept]:
    numbers = dimension_numbers
    by_index = _onto(range(len(starts) - 1), _others(len(result), numbers.offset_dims))
    window = _onto(
        _others(len(operand), [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims]), numbers.offset_dims
    )
    batch = _onto(numbers.operand_batching_dims, map(by_index.__getitem__, numbers.start_indices_batching_dims))
    return [{a: b for a, b in window.items() if operand[a] == result[b]} | batch, by_index]


def _scatter(operand: Shape, _: Shape, updates: Shape, __: Shape, *, dimension_numbers: Any, **___: Any) -> list[Kept]:
    numbers = dimension_numbers
    by_index = _onto(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims)
    window = _onto(
        numbers.update_window_dims,
        _others(len(operand), [*numbers.inserted_window_dims, *numbers.operand_batching_dims]),
    )
    scattered = _others(len(updates), numbers.update_window_dims)
    whole = {a: b for a, b in window.items() if updates[a] == operand[b]}
    return [_same(range(len(operand))), by_index, whole | {scattered[a]: b for a, b in by_index.items()}]


_RULES: dict[str, Callable[..., list[Kept]]] = {
    "conv_general_dilated": _convolution,
    "dot_general": _dot,
    "gather": _gather,
    "scatter": _scatter,
}


def _others(rank: int, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in axes]


def _onto(axes: Iterable[int], places: Iterable[int] | None = None) -> Kept:
    return dict(zip(axes, itertools.count() if places is None else places, strict=False))


def _same(axes: Iterable[int]) -> Kept:
    return {axis: axis for axis in axes}
