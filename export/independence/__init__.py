"""Refusing a function whose rows are not independent. Rows run in tiles, so its answers would depend on the tiling.

The function is traced for three numbers of rows, and `_proof` finds, for each element of its results, which rows it
came from and how it was made. The rows are independent if each comes from itself alone, and if all, in every trace, are
made in the same way: so that neither a row's place nor their number counts.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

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

_COUNTS = 13, 37, 1  # of rows; primes, so that few other axes look like the rows
_FIXED = (
    "`rows` inputs run in tiles, so keep to each row's own axes, compute what the rows share outside and pass it in, "
    "or declare the inputs with export.fixed(n, ...)"
)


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

    def refusal(fault: str) -> PinnionError:
        return PinnionError(f"{what} mixes its rows{fault}. {remedy}.")

    def through(culprit: Operation | None) -> str:
        where = f"{users_line(culprit.lines)}, in `{culprit.name}`" if culprit else ""
        return f"{where}: one row's result depends on the others, as under batch normalisation or a mean over axis 0"

    doubt, shapes, recipes = None, set(), []
    for rows in _COUNTS:
        inputs = (jax.ShapeDtypeStruct(array.full_shape(rows), array.dtype) for array in arrays)
        proof = Proof(rows, noisy, derivatives)
        results = _follow(jax.make_jaxpr(function)(dict(state), *inputs), state, arrays, proof, rows)
        shapes.add(tuple(result.shape[1:] if result.shape[:1] == (rows,) else None for result in results))
        if len(shapes) > 1:
            raise refusal(": the shape of a row's result changes with their number, as under `squeeze` with no axis")
        if wrong := [result for result in results if not result.is_from(Origins.of_rows("", result.shape))]:
            raise refusal(through(culprit_of(wrong)))
        doubt = doubt or proof.doubt
        recipes.append([result.one_recipe() for result in results])

    alike = all(a is not None and all(np.array_equal(a, b) for b in rest) for a, *rest in zip(*recipes, strict=True))
    if alike and not doubt:
        return
    if shows_mixing(function, state, arrays, noisy):
        raise refusal(through(doubt) if doubt else ": a row's result depends on their number, or on its place")
    cause = f"`{doubt.name}`{users_line(doubt.lines)}" if doubt else "its use of their number or places"
    warnings.warn(
        f"{what} may mix its rows: {cause} leaves their independence unproven, though no trial showed mixing. "
        "If they do mix, the answers will be wrong. Code for one row, under jax.vmap, can mostly be proven.",
        stacklevel=2,
    )


def _follow(
    traced: ClosedJaxpr, state: Mapping[str, np.ndarray], arrays: Sequence[Array], proof: Proof, rows: int
) -> list[Origins]:
    def unknown(name: str, shape: tuple[int, ...]) -> Origins:
        return Origins.common(hashed(name), shape).differing_along(range(len(shape)))

    given = [unknown(name, state[name].shape) for name in sorted(state)]
    given += [(Origins.of_rows if a.rows else unknown)(str(n), a.full_shape(rows)) for n, a in enumerate(arrays)]
    needed = dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)[0]
    return proof.run(ClosedJaxpr(needed, traced.consts), *given)
