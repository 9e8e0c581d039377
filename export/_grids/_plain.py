"""Writing a function again, so that only `slice`, `pad` and `concatenate` deal with an array's edges."""

from __future__ import annotations

import functools
import itertools
import os
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from pinnion.export.independence._axes import ELEMENTWISE
from pinnion.export.program.jaxprs import CALLS, scan_groups

_JAX = os.path.dirname(jax.__file__)
_INDEX_SIZE = 8  # integers that are so few, and known, are worked out: they may say where an update goes
_METHODS = "nearest", "linear", "cubic", "lanczos3", "lanczos5"
_REACH = 8  # of any of them, in elements of the coarser grid


def plain(function: Callable[..., Any], *, keep_derivatives: bool = False) -> Callable[..., Any]:
    """The same function, with its calls opened. `keep_derivatives` leaves those that have derivatives of their own."""

    def in_order(*arguments: Any) -> Any:  # JAX would sort a dict
        return OrderedDict(result) if isinstance(result := function(*arguments), Mapping) else result

    def rewritten(*arguments: Any) -> Any:
        traced, results = jax.make_jaxpr(in_order, return_shape=True)(*arguments)
        leaves = _evaluate(traced, keep_derivatives, None, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(results), leaves)

    return rewritten


def _evaluate(closed: Any, keep: bool, call: Any, *arguments: Any) -> list[Any]:
    """`call` is where one of JAX's own functions was called. The equations inside it do not say."""
    jaxpr = getattr(closed, "jaxpr", closed)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*getattr(closed, "consts", ()), *arguments], strict=True))

    sliced = {eqn.outvars[0] for eqn in jaxpr.eqns if eqn.primitive.name == "slice"}

    def read(atom: Any) -> Any:
        x = atom.val if isinstance(atom, Literal) else values[atom]
        if keep and not _known(x) and atom not in sliced and x.ndim and jnp.issubdtype(x.dtype, jnp.inexact):
            return lax.slice(x, [0] * x.ndim, x.shape)  # JAX left this out if it was there; its derivative is a `pad`
        return x

    for eqn in jaxpr.eqns:
        own = call is None or eqn.primitive.name in ELEMENTWISE  # a choice is the user's only if they wrote it
        with source_info_util.user_context(eqn.source_info.traceback if own else call), eqn.ctx.manager:
            if keep and eqn.primitive.name.startswith("custom_"):
                used = list(dict.fromkeys(atom for atom in eqn.invars if not isinstance(atom, Literal)))
                alone = jaxpr.replace(constvars=[], invars=used, outvars=eqn.outvars, eqns=[eqn])
                results = jax.core.eval_jaxpr(alone, [], *map(read, used))
            else:
                results = _apply(eqn, keep, call, list(map(read, eqn.invars)))
        values.update(zip(eqn.outvars, results if eqn.primitive.multiple_results else [results], strict=True))
    return list(map(read, jaxpr.outvars))


def _apply(eqn: JaxprEqn, keep: bool, call: Any, operands: list[Any]) -> Any:
    name, params = eqn.primitive.name, eqn.params
    avals: list[Any] = [variable.aval for variable in eqn.outvars]
    if params.get("name") == "_resize" and len(operands) == 1 and (resized := _resize(eqn, *operands)):
        return resized
    if name in CALLS:
        body = params[CALLS[name]]
        if call is None and _JAX in getattr(body, "jaxpr", body).debug_info.func_src_info:
            call = eqn.source_info.traceback
        return _evaluate(body, keep, call, *operands)
    if name == "scan":
        return scanned(functools.partial(_evaluate, params["jaxpr"], keep, call), operands, params)
    if _known(*operands) and all(str(aval.dtype)[0] in "iub" and aval.size <= _INDEX_SIZE for aval in avals):
        with jax.ensure_compile_time_eval():
            return eqn.primitive.bind(*operands, **params)
    result = _RULES[name](eqn.primitive, *operands, **params) if name in _RULES else None
    return eqn.primitive.bind(*operands, **params) if result is None else result


def scanned(body: Callable[..., list[Any]], operands: Sequence[Any], params: Any) -> list[Any]:
    """A `scan` with another body."""
    constants, carry, along = scan_groups(operands, params)

    def step(held: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        results = body(*constants, *held, *slices)
        return results[: len(held)], results[len(held) :]

    last, stacked = lax.scan(step, carry, along, params["length"], params["reverse"])
    return [*last, *stacked]


def _known(*values: Any) -> bool:
    return not any(isinstance(value, jax.core.Tracer) for value in values)


def _pad(_: Any, x: Array, fill: Any, *, padding_config: Any) -> Array:
    """Negative padding is a slice, which may leave only an edge."""
    low, high, gaps = np.reshape(padding_config, (-1, 3)).astype(int).T
    cut = np.maximum([-low, -high], 0) * (gaps == 0)
    x = lax.slice(x, cut[0].tolist(), (x.shape - cut[1]).tolist()) if cut.any() else x
    return lax.pad(x, fill, list(map(tuple, np.stack([low + cut[0], high + cut[1], gaps], 1).tolist())))


def _padded(x: Array, fill: Any, padding: Any, dilation: Any = None) -> Array:
    gaps = [step - 1 for step in dilation or [1] * x.ndim]
    return lax.pad(x, np.array(fill, x.dtype), [(*ends, gap) for ends, gap in zip(padding, gaps, strict=True)])


def _convolution(primitive: Any, x: Array, kernel: Array, *, padding: Any, lhs_dilation: Any, **params: Any) -> Array:
    order = np.argsort(params["dimension_numbers"].lhs_spec)
    x = _padded(x, 0, [[(0, 0), (0, 0), *padding][n] for n in order], [[1, 1, *lhs_dilation][n] for n in order])
    return primitive.bind(x, kernel, padding=((0, 0),) * len(padding), lhs_dilation=(1,) * len(padding), **params)


def _loser(x: Array, greatest_wins: bool) -> Any:
    if jnp.issubdtype(x.dtype, jnp.integer):
        return np.iinfo(x.dtype).min if greatest_wins else np.iinfo(x.dtype).max
    return not greatest_wins if x.dtype == bool else -np.inf if greatest_wins else np.inf


def _pool(primitive: Any, *operands: Array, padding: Any, base_dilation: Any, **params: Any) -> Array:
    """With two operands, the first is the tangent of the second."""
    *tangents, x = operands
    greatest_wins = primitive is lax.reduce_window_max_p or params.get("select_prim") is lax.ge_p
    fills = [0] * len(tangents) + [0 if primitive is lax.reduce_window_sum_p else _loser(x, greatest_wins)]
    padded = [_padded(each, fill, padding, base_dilation) for each, fill in zip(operands, fills, strict=True)]
    return primitive.bind(*padded, padding=((0, 0),) * x.ndim, base_dilation=(1,) * x.ndim, **params)


def _unpool(primitive: Any, source: Array, x: Array, *, padding: Any, **params: Any) -> Array:
    x = _padded(x, _loser(x, params["select_prim"] is lax.ge_p), padding)
    spread = primitive.bind(source, x, padding=((0, 0),) * x.ndim, **params)
    return _padded(spread, 0, [(-low, -high) for low, high in padding])


def _inside(starts: Sequence[Any], whole: Sequence[int], part: Sequence[int]) -> list[int] | None:
    """Where a part starts, if that is known and it lies within the whole."""
    found = [int(start) for start in starts] if _known(*starts) else None
    return found if found and all(0 <= a <= n - m for a, n, m in zip(found, whole, part, strict=True)) else None


def _dynamic_slice(_: Any, x: Array, *starts: Any, slice_sizes: Any) -> Array | None:
    found = _inside(starts, x.shape, slice_sizes)
    return lax.slice(x, found, np.add(found, slice_sizes).tolist()) if found else None


def _update(primitive: Any, x: Array, update: Array, *starts: Any) -> Array | None:
    if not (found := _inside(starts, x.shape, update.shape)):
        return None
    padding = [(a, n - m - a) for a, n, m in zip(found, x.shape, update.shape, strict=True)]
    new = _COMBINED[primitive.name](x, _padded(update, 0, padding))
    return lax.select(_padded(jnp.ones(update.shape, bool), False, padding), new, x)


def _scatter(primitive: Any, x: Array, index: Any, update: Array, *, dimension_numbers: Any, **_: Any) -> Array | None:
    """`x.at[...]` with plain slices, which is one update."""
    if index.ndim > 1 or not _known(index):
        return None
    starts = dict(zip(dimension_numbers.scatter_dims_to_operand_dims, np.asarray(index), strict=True))
    update = lax.expand_dims(update, dimension_numbers.inserted_window_dims)
    return _update(primitive, x, update, *(starts.get(dim, 0) for dim in range(x.ndim)))


def _resize(eqn: JaxprEqn, x: Array) -> list[Array]:
    """`jax.image.resize` by whole factors, as a stencil. JAX's own has a matrix or a table for each whole axis."""
    result: Any = eqn.outvars[0].aval
    factors = [Fraction(new, old) for new, old in zip(result.shape, x.shape, strict=True)]
    if any(1 not in factor.as_integer_ratio() for factor in factors):
        return []
    for method, antialias in itertools.product(_METHODS, (True, False)):  # the equation does not say which it is
        resize = functools.partial(jax.image.resize, shape=result.shape, method=method, antialias=antialias)
        if str(jax.make_jaxpr(resize)(x).eqns[-1].params["jaxpr"]) == str(eqn.params["jaxpr"]):
            x = x.astype(result.dtype)
            for dim, factor in enumerate(factors):
                if factor != 1:
                    phases = _phases(method, antialias, factor, jax.dtypes.canonicalize_dtype(np.float64))
                    parts = [_stencil(x, dim, taps, factor.denominator) for taps in phases]
                    x = lax.collapse(jnp.stack(parts, dim + 1), dim, dim + 2)
            return [x]
    return []


@functools.cache
def _phases(method: str, antialias: bool, factor: Fraction, dtype: Any) -> list[dict[int, float]]:
    """For each new element that an old one becomes, the weights of the old ones, by their distance."""
    up, down = factor.as_integer_ratio()
    with jax.ensure_compile_time_eval():
        units = np.eye(2 * _REACH * down, dtype=dtype)
        matrix = np.asarray(jax.image.resize(units, (2 * _REACH * up, len(units)), method, antialias))
    return [{int(n) - _REACH * down: float(row[n]) for n in np.flatnonzero(row)} for row in matrix[_REACH * up :][:up]]


def _stencil(x: Array, dim: int, taps: dict[int, float], stride: int) -> Array:
    """At an edge, the weights that remain are scaled to add up to 1."""

    def shifted(x: Array, by: int) -> Array:
        x = _padded(x, 0, [(-by, by) if n == dim else (0, 0) for n in range(x.ndim)])
        return lax.slice_in_dim(x, None, None, stride, dim)

    if len(taps) == 1:
        return shifted(x, *taps)
    ones = jnp.ones([size if n == dim else 1 for n, size in enumerate(x.shape)], x.dtype)
    total, weight = (sum(weight * shifted(each, by) for by, weight in taps.items()) for each in (x, ones))
    return jnp.divide(total, weight)


_COMBINED: dict[str, Callable[[Array, Array], Array]] = {
    **dict.fromkeys(("dynamic_update_slice", "scatter"), lambda _, new: new),
    **{f"scatter-{name}": getattr(lax, name) for name in ("add", "sub", "mul", "min", "max")},
}
_RULES: dict[str, Callable[..., Array | None]] = {
    **dict.fromkeys(_COMBINED, _scatter),
    **dict.fromkeys(("reduce_window_max", "reduce_window_min", "reduce_window_sum", "select_and_gather_add"), _pool),
    "concatenate": lambda _, *xs, dimension: lax.concatenate([x for x in xs if x.size] or xs, dimension),
    "conv_general_dilated": _convolution,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _update,
    "pad": _pad,
    "select_and_scatter_add": _unpool,
}
