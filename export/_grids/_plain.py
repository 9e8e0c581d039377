"""Writing a function again, so that only `slice`, `pad` and `concatenate` deal with an array's edges."""

from __future__ import annotations

import functools
import math
import os
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from pinnion.export.independence._axes import ELEMENTWISE
from pinnion.export.program.jaxprs import CALLS, linear_solve, scan_groups

from ._resizing import padded, resize

_JAX = os.path.dirname(jax.__file__)
_INDEX_SIZE = 8  # integers that are so few, and known, are worked out: they may say where an update goes


def plain(function: Callable[..., Any], *, keep_derivatives: bool = False) -> Callable[..., Any]:
    """The same function, with its calls opened. `keep_derivatives` leaves those that have derivatives of their own."""

    def in_order(*arguments: Any) -> Any:  # JAX would sort a dict
        return OrderedDict(result) if isinstance(result := function(*arguments), Mapping) else result

    def rewritten(*arguments: Any) -> Any:
        traced, results = jax.make_jaxpr(in_order, return_shape=True)(*arguments)
        leaves = _Rewriting(keep_derivatives).evaluate(traced, None, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(results), leaves)

    return rewritten


class _Rewriting:
    def __init__(self, keep_derivatives: bool) -> None:
        self._keep, self._folds = keep_derivatives, _Folds()

    def evaluate(self, closed: Any, call: Any, *arguments: Any) -> list[Any]:
        """`call` is where one of JAX's own functions was called. The equations inside it do not say."""
        jaxpr = getattr(closed, "jaxpr", closed)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*getattr(closed, "consts", ()), *arguments], strict=True))
        sliced = {eqn.outvars[0] for eqn in jaxpr.eqns if eqn.primitive.name == "slice"}

        def read(atom: Any) -> Any:
            x = atom.val if isinstance(atom, Literal) else values[atom]
            if not self._keep or _known(x) or atom in sliced or x in self._folds:
                return x
            # JAX has left out any slice that takes everything, and the derivative of one that does not is a `pad`.
            return lax.slice(x, [0] * x.ndim, x.shape) if x.ndim and jnp.issubdtype(x.dtype, jnp.inexact) else x

        for eqn in jaxpr.eqns:
            own = call is None or eqn.primitive.name in ELEMENTWISE  # a choice is the user's only if they wrote it
            with source_info_util.user_context(eqn.source_info.traceback if own else call), eqn.ctx.manager:
                if self._keep and eqn.primitive.name.startswith(("custom_", "cond")):
                    used = list(dict.fromkeys(atom for atom in eqn.invars if not isinstance(atom, Literal)))
                    alone = jaxpr.replace(constvars=[], invars=used, outvars=eqn.outvars, eqns=[eqn])
                    results = jax.core.eval_jaxpr(alone, [], *map(read, used))
                else:
                    results = self._apply(eqn, call, list(map(read, eqn.invars)))
            values.update(zip(eqn.outvars, results if eqn.primitive.multiple_results else [results], strict=True))
        return list(map(read, jaxpr.outvars))

    def _apply(self, eqn: JaxprEqn, call: Any, operands: list[Any]) -> Any:
        name, params = eqn.primitive.name, eqn.params
        if params.get("name") == "_resize" and len(operands) == 1 and (resized := resize(eqn, *operands)):
            return resized
        if name in CALLS:
            body = params[CALLS[name]]
            if call is None and _JAX in getattr(body, "jaxpr", body).debug_info.func_src_info:
                call = eqn.source_info.traceback
            return self.evaluate(body, call, *operands)
        if name == "custom_linear_solve":
            body, *given = linear_solve(operands, **params)
            return self.evaluate(body, call, *given)
        if name == "cond" and not params.get("branches_platforms"):
            each = [self.evaluate(branch, call, *operands[1:]) for branch in params["branches"]]
            return [lax.select_n(operands[0], *results) for results in zip(*each, strict=True)]
        if name == "scan":
            return scanned(functools.partial(self.evaluate, params["jaxpr"], call), operands, params)
        avals: list[Any] = [variable.aval for variable in eqn.outvars]
        is_index = all(str(aval.dtype)[0] in "iub" and aval.size <= _INDEX_SIZE for aval in avals)
        if _known(*operands) and (is_index or (name == "convert_element_type" and not avals[0].ndim)):
            with jax.ensure_compile_time_eval():
                return eqn.primitive.bind(*operands, **params)
        if name == "reduce_sum" and (folded := self._folds.summed(operands[0], params["axes"])) is not None:
            return folded
        result = _RULES[name](eqn.primitive, *operands, **params) if name in _RULES else None
        result = eqn.primitive.bind(*operands, **params) if result is None else result
        self._folds.note(name, operands, params, result)
        return result


class _Folds:
    """Flax makes a transposed convolution circular by padding it to a few grids' lengths, and adding those up.

    That is the middle one with a strip added at each end.
    """

    def __init__(self) -> None:
        self._padded: dict[int, tuple[Array, Array, Any]] = {}  # by identity: itself, what was padded, and by how much

    def __contains__(self, x: Array) -> bool:
        return id(x) in self._padded

    def note(self, name: str, operands: list[Any], params: Any, result: Any) -> None:
        if name == "pad" and _known(operands[1]) and not np.asarray(operands[1]) and operands[0].ndim:
            low, high, gaps = np.transpose(params["padding_config"])
            if not gaps.any():
                self._padded[id(result)] = result, operands[0], np.stack([low, high], 1)
        elif name == "reshape" and operands[0] in self and not params["dimensions"]:
            _, inner, padding = self._padded[id(operands[0])]
            if result.ndim == inner.ndim + 1:
                self._padded[id(result)] = result, inner, padding

    def summed(self, x: Array, axes: Sequence[int]) -> Array | None:
        if x not in self or len(axes) != 1:
            return None
        (_, inner, padding), dim = self._padded[id(x)], axes[0]
        merged = (*x.shape[:dim], math.prod(x.shape[dim : dim + 2]), *x.shape[dim + 2 :])
        if x.ndim == inner.ndim or x.shape[dim] > 3 or merged != tuple(inner.shape + padding.sum(1)):
            return None
        size, along, zero = x.shape[dim + 1], np.arange(inner.ndim)[:, None] == dim, np.zeros((), x.dtype)
        lows = [low for low in padding[dim, 0] - size * np.arange(x.shape[dim]) if -inner.shape[dim] < low < size]
        configs = [along * [low, size - inner.shape[dim] - low, 0] for low in lows]
        total = functools.reduce(lax.add, [_pad(None, inner, zero, padding_config=config) for config in configs])
        result = padded(total, 0, (rest := padding * ~along).tolist())
        self._padded[id(result)] = result, total, rest
        return result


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


def _convolution(primitive: Any, x: Array, kernel: Array, *, padding: Any, lhs_dilation: Any, **params: Any) -> Array:
    order = np.argsort(params["dimension_numbers"].lhs_spec)
    x = padded(x, 0, [[(0, 0), (0, 0), *padding][n] for n in order], [[1, 1, *lhs_dilation][n] for n in order])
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
    given = [padded(each, fill, padding, base_dilation) for each, fill in zip(operands, fills, strict=True)]
    return primitive.bind(*given, padding=((0, 0),) * x.ndim, base_dilation=(1,) * x.ndim, **params)


def _unpool(primitive: Any, source: Array, x: Array, *, padding: Any, **params: Any) -> Array:
    x = padded(x, _loser(x, params["select_prim"] is lax.ge_p), padding)
    spread = primitive.bind(source, x, padding=((0, 0),) * x.ndim, **params)
    return padded(spread, 0, [(-low, -high) for low, high in padding])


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
    new = _COMBINED[primitive.name](x, padded(update, 0, padding))
    return lax.select(padded(jnp.ones(update.shape, bool), False, padding), new, x)


def _scatter(primitive: Any, x: Array, index: Any, update: Array, *, dimension_numbers: Any, **_: Any) -> Array | None:
    """`x.at[...]` with plain slices, which is one update."""
    if index.ndim > 1 or not _known(index):
        return None
    starts = dict(zip(dimension_numbers.scatter_dims_to_operand_dims, np.asarray(index), strict=True))
    update = lax.expand_dims(update, dimension_numbers.inserted_window_dims)
    return _update(primitive, x, update, *(starts.get(dim, 0) for dim in range(x.ndim)))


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
