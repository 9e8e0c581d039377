"""From a term's expressions and its place to a region, checked."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import sympy as sp

from pinnion.runtime import PinnionError
from pinnion.train._geometry.parts import EmptyPart, Part

from . import scales
from .domain import Normal, On, Side, inside, named_part
from .integrals import DENSE, RULES, depth
from .regions import JetRegion, System, check_points
from .symbolic import Translator

_CONVERGED, _UNUSABLE = 1e-9, 1e-3  # relative differences between two quadrature rules
_SAMPLES = 256


def part_of(translator: Translator, on: On, is_region: bool, what: str) -> Part:
    part = named_part(translator.part, on.name, is_region, what)
    if on.where is None:
        return part
    if on.name is None and is_region and on.where in [inside(name) for name in getattr(part.shape, "regions", ())]:
        return named_part(translator.part, on.where.lhs.region, True, what)
    symbols: set[sp.Symbol] = getattr(on.where, "free_symbols", set())
    if not isinstance(on.where, sp.logic.boolalg.Boolean) or on.where.is_Symbol or on.where.has(sp.Eq):
        raise PinnionError(
            f"The `where` of {what} must be SymPy inequalities, such as (x > 0) & (y < 1), not {on.where!r:.60}. "
            "For one flat side, use the normal: nx > 0.5."
        )
    stray = {s.name for s in symbols if not isinstance(s, Normal | Side)} - set(translator.coordinates)
    if stray := stray | {str(use) for use in on.where.atoms(sp.core.function.AppliedUndef)}:
        raise PinnionError(f"The `where` of {what} uses {min(stray)}, but may use only coordinates and the normal.")
    check_words(translator, on.where, part, what)
    return part.where(translator.numeric(on.where), translator.axes_of(on.where))


def known_symbols(system: System, written: sp.Basic, what: str) -> set[str]:
    """The names of its coordinates and constants. Raises for any other."""
    own = {symbol.name for symbol in written.free_symbols if not isinstance(symbol, Normal | Side)}
    if stray := sorted(own - {*system.coordinates, *system.unknowns, *system.parameters}):
        raise PinnionError(
            f"{what} uses the symbol {stray[0]}, which is in no domain. Add it to `domain`, `unknowns` or "
            "`parameters`, or put a number in its place."
        )
    return own


def check_words(translator: Translator, written: sp.Basic, part: Part | None, what: str) -> None:
    """Its normals and its regions must exist, where it holds."""
    for region in sorted(symbol.region for symbol in written.atoms(Side)):
        if named_part(translator.part, region, True, what).kind != "inside":
            raise PinnionError(f"{what} asks what is inside {region!r}, which is a boundary, and no region.")
    for normal in sorted(written.atoms(Normal), key=str):
        if not (part and part.is_surface):
            raise PinnionError(f"{what} uses the normal, but is on no boundary. Write it as train.On(name, ...).")
        if normal.coordinate not in (names := [translator.coordinates[axis] for axis in part.axes]):
            raise PinnionError(f"{what} uses {normal}, but the shape's coordinates are {', '.join(names)}.")


def jet_region(
    system: System, translator: Translator, parts: Mapping[str, Sequence[sp.Expr]], what: str, **place: Any
) -> JetRegion:
    """`place` has the fields of a `Region`, all but its terms. Raises `EmptyPart`."""
    components, terms = [each for term in parts.values() for each in term], {k: len(v) for k, v in parts.items()}

    def compiled(rule: Any) -> JetRegion:
        return JetRegion(
            terms=terms, **place, **translator.compile(components, " or ".join(parts) or what, place["box"], rule)
        )

    first, *others = RULES.get(levels := depth(sp.Tuple(*components)), [None])
    region, x = compiled(first), place.get("points")
    if x is None:
        try:
            x, marks = region.sample(np.random.default_rng(0), _SAMPLES)
        except EmptyPart:
            raise EmptyPart(f"{what} holds at no point of the domain. Check its place and its `where`.") from None
        place["data"] = {key: rows[:1] for key, rows in marks.items()}
        region, x = replace(region, data=place["data"]), x if region.part else np.vstack([region.box.T, x])
    _check_sites(system, region, x, what)
    if first is None:
        return region
    ones, changes = np.ones(system.outputs), []
    with np.errstate(all="ignore"), jax.enable_x64():
        dense = scales.probe(system, compiled(DENSE[levels]))
        truth = dense(ones, ones)
        size = np.linalg.norm(truth - dense(ones, 0 * ones), axis=0) + 1e-300
        for rule in (first, *others):
            found = np.linalg.norm(scales.probe(system, compiled(rule))(ones, ones) - truth, axis=0) / size
            changes.append((np.nan_to_num(found, nan=np.inf).max(), rule))
            if changes[-1][0] < _CONVERGED:
                break
    least = min(change for change, _ in changes)
    if not least < _UNUSABLE:
        raise PinnionError(
            f"An integral in {what} does not converge. Split it closely around any spike of its integrand, and take "
            "out any singularity that is stronger than a square root's."
        )
    rule = next(rule for change, rule in changes if change <= 10 * least)
    return replace(compiled(rule), finer=compiled(rule.finer()))


def _check_sites(system: System, region: JetRegion, x: np.ndarray, what: str) -> None:
    """A field may be evaluated outside the domain only where that does not count, as a delay is in its history."""
    nodes = region.place_count - len(region.sites)  # only integrals are checked at fewer points
    x, random = x[:: 1 + len(x) * nodes // 2**17], np.random.default_rng(0)
    places, whole = region.places(x), system.values()
    if (within := whole.holds(places.reshape(-1, x.shape[1])).reshape(len(places), -1)).all():
        return
    jets, others = random.uniform(0.5, 1, (2, len(places), len(region.operators), len(x), system.outputs))
    data = {key: np.resize(rows, (len(x), *rows.shape[1:])) for key, rows in region.data.items()}

    def residuals(jets: np.ndarray) -> np.ndarray:
        by_site = [dict(zip(region.operators, np.moveaxis(site, -3, 0), strict=True)) for site in region.by_site(jets)]
        with np.errstate(all="ignore"):
            found = region.residual(np, x, by_site, system.unknowns | system.parameters, data)
        return np.nan_to_num(np.array(np.broadcast_arrays(x[:, 0], *found)))

    counts = (residuals(jets) != residuals(np.where(within[:, None, :, None], jets, others))).any(0)
    if (outside := places[~within & counts]).size:
        try:
            check_points(outside, what, system)
        except PinnionError as error:
            history = " For a delay, give the history in a Piecewise: sp.Piecewise((1, t < 1), (y(t - 1), True))."
            is_delay = region.role == "equation" and not region.finer
            raise PinnionError(f"{error}{history * is_delay}") from None
