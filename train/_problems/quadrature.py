"""An integral of a solution over its domain or a part of it: the integrand, the points and their weights."""

from __future__ import annotations

from numbers import Number
from typing import Any

import numpy as np
import sympy as sp

from pinnion.runtime import PinnionError
from pinnion.train._geometry.parts import EmptyPart, Part
from pinnion.train._geometry.shapes import PointSet

from .domain import Normal, On
from .placing import check_words, jet_region, known_symbols, part_of
from .problem import Problem
from .regions import JetRegion
from .symbolic import field_uses

_MOST_POINTS, _SCATTERED, _ORDER = 2**19, 2**17, 8
_WHAT = "The integrand"


def integrand(problem: Problem, on: On) -> tuple[JetRegion, Part]:
    """A region whose first residuals are the real parts of the expression `on` some place, and that place."""
    if not isinstance(on.equation, sp.Expr | Number) or getattr(on.equation, "has", lambda _: False)(sp.DiracDelta):
        raise PinnionError(
            f"{_WHAT} must be a SymPy expression with no delta, such as u(x, y)**2, or a list of them, not "
            f"{on.equation!r:.60}."
        )
    whole, translator = sp.sympify(on.equation), problem._translator
    known_symbols(problem, whole, _WHAT)
    for use in field_uses(whole):
        if use.name not in translator.fields or len(use.args) != len(translator.fields[use.name]):
            fields = ", ".join(str(translator.field(name)) for name in problem.fields)
            raise PinnionError(f"{_WHAT} holds {use}, but the solution's fields are {fields}.")
    part = part_of(translator, on, on.name is None and not whole.has(Normal), _WHAT)
    check_words(translator, whole, part, _WHAT)
    found = translator.rewrite(whole)
    components = [*found.as_real_imag()] if problem.is_complex or whole.has(sp.I) else [found, sp.S.Zero]
    components += translator.components(translator.field(problem.fields[0]), _WHAT)  # so that it holds some field
    place: dict[str, Any] = {"name": "", "role": "observation", "box": problem.box, "part": part, "data": {}}
    return jet_region(problem, translator, {"": components}, _WHAT, **place), part


def quadrature(part: Part, box: np.ndarray, breaks: np.ndarray) -> PointSet:
    """The shape's own rule, times Gauss's between the `breaks` of each other coordinate that `box` leaves free.

    Where a test or a plane cuts through that rule's cells, the points are scattered.
    """
    if (is_cut := not np.ptp(box[list(part.axes)], axis=1).all()) and part.is_surface:
        raise PinnionError("An integral on a boundary cannot hold one of the shape's coordinates. Use `where`.")
    if not (is_cut or part.tests):
        return _rule(part, box, breaks)
    try:
        scattered = part.sample(box, _SCATTERED, np.random.default_rng(0))
    except EmptyPart:
        raise PinnionError("The integral is over no point of the domain. Check what it holds.") from None
    if is_cut:
        return scattered
    rule = _rule(part, box, breaks)
    rule = PointSet(*(array[part.passes(rule)] for array in rule))
    return rule if np.isclose(rule.weights.sum(), scattered.weights.sum(), 1e-4, 0) else scattered


def _rule(part: Part, box: np.ndarray, breaks: np.ndarray) -> PointSet:
    size, lengths = len(box), np.ptp(box, axis=1)
    x, weights, normals = box[:, :1].T.copy(), np.ones(1), np.zeros((1, size))
    if part.shape:
        own, units = part.shape.quadrature(part.name, part.is_surface), np.eye(size)[list(part.axes)]
        x, weights, normals = np.where(units.any(0), own.x @ units, x), own.weights, own.normals @ units
    free = [axis for axis in np.flatnonzero(lengths) if axis not in part.axes]
    panels = np.clip((_MOST_POINTS / len(x)) ** (1 / max(len(free), 1)) / _ORDER, 2, 256)
    for axis in free:
        places, shares = _gauss(breaks[axis], panels)
        x, normals = (np.repeat(array, len(places), 0) for array in (x, normals))
        x[:, axis], weights = np.tile(places, len(weights)), np.outer(weights, shares).ravel()
    return PointSet(x, weights, normals)


def _gauss(breaks: np.ndarray, panels: float) -> tuple[np.ndarray, np.ndarray]:
    nodes, weights = np.polynomial.legendre.leggauss(_ORDER)
    ends = np.union1d(breaks, np.linspace(breaks.min(), breaks.max(), int(panels) + 1))
    halves = np.diff(ends)[:, None] / 2
    return (ends[:-1, None] + halves * (nodes + 1)).ravel(), (halves * weights).ravel()
