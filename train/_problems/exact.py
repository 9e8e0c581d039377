"""Conditions that hold exactly, because a field is written around the network's output: u = g + d * network."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import sympy as sp
from sympy.core.function import AppliedUndef

from pinnion.runtime import PinnionError
from pinnion.train._geometry.parts import Part

from .domain import normal
from .lambdas import compiled
from .symbolic import Jet, Translator, field_uses

_ROUNDING, _POINTS = 1e-10, 256


def read_ansatz(given: Any, coordinates: Sequence[str]) -> dict[AppliedUndef, sp.Expr]:
    example = "as {u(x, t): 300 + x * (1 - x) * u(x, t)}"
    if not isinstance(given, Mapping | None):
        raise PinnionError(f"`ansatz` must be a dict from a field to an expression, {example}, not {given!r:.60}.")
    for field, form in (given or {}).items():
        if not _is_plain(field, coordinates) or not isinstance(form, sp.Expr):
            raise PinnionError(
                f"`ansatz` must map a field of coordinates to an expression, {example}, not {field}: {form}."
            )
        if field not in (uses := field_uses(form)):
            raise PinnionError(
                f"The ansatz of {field} must hold {field}, which there is the network's output, {example}."
            )
        derived = [use for d in form.atoms(sp.Derivative) for use in field_uses(d)]
        if derived or not all(_is_plain(use, coordinates) and (use.name != field.name or use == field) for use in uses):
            raise PinnionError(
                f"The ansatz of {field} may hold fields only as they stand: at no other place, and with no derivative."
            )
        if beyond := {s.name for s in form.free_symbols} & set(coordinates) - set(map(str, field.args)):
            raise PinnionError(f"The ansatz of {field} uses {min(beyond)}, which is not among that field's arguments.")
    return dict(given or {})


def _is_plain(field: Any, coordinates: Sequence[str]) -> bool:
    return isinstance(field, AppliedUndef) and len(set(map(str, field.args)) & set(coordinates)) == len(field.args)


def is_held(translator: Translator, condition: sp.Expr, name: str, part: Part | None) -> bool:
    """Whether the ansatz meets `condition` whatever the network gives. Raises if it never does.

    Rounding is judged against the same condition with no ansatz, and with one that is moved off the boundary.
    """
    if condition.has(sp.Integral):
        return False
    ends = dict(zip(translator.coordinates, translator.box.tolist(), strict=True))

    def moved(form: sp.Expr) -> sp.Expr:
        places = {
            s: 0.137 * ends[s.name][1] + 0.153 * ends[s.name][0] + 0.71 * s for s in form.free_symbols if s.name in ends
        }
        return form.xreplace(places | {use: use for use in field_uses(form)})

    elsewhere = {field: moved(form) for field, form in translator.ansatz.items()}
    (left, freedom), (plain, _), (near, typical) = (
        _sizes(dataclasses.replace(translator, ansatz=ansatz), condition, part or translator.part)
        for ansatz in (translator.ansatz, {}, elsewhere)
    )
    if not freedom <= _ROUNDING * typical:
        return False
    if left > _ROUNDING * np.nanmax([plain, near, 0]):
        raise PinnionError(f"The ansatz contradicts {name}: it misses it by {left:.3g}, whatever the network gives.")
    return True


def _sizes(translator: Translator, condition: sp.Expr, part: Part | None) -> tuple[float, float]:
    """The condition's residual where the network gives 0, and its largest slope along what the network gives."""
    whole, random = translator.rewrite(condition), np.random.default_rng(0)
    jets = {jet: sp.Dummy(real=True) for jet in sorted(whole.atoms(Jet), key=sp.default_sort_key)}
    whole = whole.xreplace(jets)
    symbols = [*translator.arguments, *normal(*translator.coordinates), *jets.values()]
    evaluate = compiled(symbols, [whole, sp.S.Zero, *map(whole.diff, jets.values())])(np)
    x, _, normals = (part or Part()).sample(translator.box, _POINTS, random, gathered=True)
    given = [*x.T, *translator.constants.values(), *normals.T]
    with np.errstate(all="ignore"):
        slopes = evaluate(*given, *random.uniform(0.5, 1, (len(jets), _POINTS)))[1:]
        return np.abs(evaluate(*given, *np.zeros((len(jets), _POINTS)))[0]).max(), np.max(
            [np.abs(s).max() for s in slopes]
        )
