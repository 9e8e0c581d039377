"""Refusing a function whose rows are not independent. Rows run in tiles, so its answers would depend on the tiling.

The function is traced for two numbers of rows, and `_proof` finds, for each element of its results, which rows it came
from and how it was made. The rows are independent if each comes from itself alone, and if all, in both traces, are made
in the same way: so that neither a row's place nor their number counts.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.interpreters.partial_eval import dce_jaxpr

from pinnion.export.program.user_code import users_line
from pinnion.runtime import PinnionError
from pinnion.runtime.format.manifest import Array

from ._origins import Operation, Origins, culprit_of, hashed
from ._proof import Proof
from ._trials import shows_mixing

__all__ = ["require_independent_rows"]

_COUNTS = 13, 11  # primes, so that few other axes look like the rows
_FIXED = (
    "`rows` inputs run in tiles, so declare them with export.fixed(n, ...), or compute what the rows share outside "
    "and pass it in"
)


class _Finding(NamedTuple):
    proof: Proof
    mixing: Operation | None
    recipes: list[np.ndarray | None]


def require_independent_rows(
    function: Callable[..., Any],
    state: Mapping[str, np.ndarray],
    arrays: Sequence[Array],
    what: str,
    *,
    noisy: bool = False,
    derivatives: bool = False,
    remedy: str = _FIXED,
) -> None:
    """Refuses `function(state, *inputs)` if it mixes rows, and warns if that cannot be decided.

    With `noisy`, each row will be given random numbers of its own. With `derivatives`, custom ones are followed too.
    """

    def shapes(rows: int) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(array.full_shape(rows), array.dtype) for array in arrays]

    def refusal(culprit: Operation | None) -> PinnionError:
        where = f"{users_line(culprit.lines)}, in `{culprit.name}`" if culprit and culprit.name else ""
        return PinnionError(
            f"{what} mixes its rows{where}: one row's result depends on the others, on their number or on its place, "
            f"as under batch normalisation or a mean over axis 0. {remedy}."
        )

    findings, sizes = [], set()
    for rows in _COUNTS:
        traced = jax.make_jaxpr(function)(dict(state), *shapes(rows))
        findings.append(found := _follow(traced, state, arrays, Proof(rows, noisy, derivatives), rows))
        sizes.add(tuple(aval.shape[1:] for aval in traced.out_avals))
        if found.mixing and not found.proof.loose:
            raise refusal(found.mixing)
    sizes.add(tuple(each.shape[1:] for each in jax.tree.leaves(jax.eval_shape(function, dict(state), *shapes(1)))))
    if len(sizes) > 1:
        raise PinnionError(
            f"{what} mixes its rows: the shape of one row's result changes with their number, as under `squeeze` "
            f"with no axis. {remedy}."
        )

    pairs = zip(*(each.recipes for each in findings), strict=True)
    if not (found.mixing or found.proof.doubt) and all(a is not None and np.array_equal(a, b) for a, b in pairs):
        return
    if shows_mixing(function, state, arrays, noisy):
        raise refusal(found.mixing or found.proof.loose)
    cause = found.proof.doubt or found.proof.loose
    where = f"`{cause.name}`{users_line(cause.lines)}" if cause and cause.name else "its use of the number of rows"
    warnings.warn(
        f"{what} may mix its rows: {where} leaves their independence unproven, though no trial showed mixing. "
        "If they do mix, the answers will be wrong. Code for one row, under jax.vmap, can mostly be proven.",
        stacklevel=2,
    )


def _follow(
    traced: ClosedJaxpr, state: Mapping[str, np.ndarray], arrays: Sequence[Array], proof: Proof, rows: int
) -> _Finding:
    def unknown(name: str, shape: tuple[int, ...]) -> Origins:
        return Origins.common(hashed(name), shape).differing_along(range(len(shape)))

    given = [unknown(name, state[name].shape) for name in sorted(state)]
    given += [(Origins.of_rows if a.rows else unknown)(str(n), a.full_shape(rows)) for n, a in enumerate(arrays)]
    needed = dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)[0]
    results = proof.run(ClosedJaxpr(needed, traced.consts), *given)
    wrong = [result for result in results if not result.is_from(Origins.of_rows("", result.shape))]
    mixing = (culprit_of(wrong) or Operation("", ())) if wrong else None
    return _Finding(proof, mixing, [result.one_recipe() for result in results])
