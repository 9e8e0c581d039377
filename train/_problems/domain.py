"""A problem's domain, of intervals and a shape, and the words for places in it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import sympy as sp

from pinnion.runtime import PinnionError
from pinnion.train._arguments import interval
from pinnion.train._geometry.parts import Part
from pinnion.train._geometry.shapes import Shape


@dataclass(frozen=True, eq=False)
class On:
    """An `equation` that holds on the boundary of this `name`; or, among the equations, in the region of that name.

    Args:
        name: None for the whole boundary or, among the equations, the whole domain.
        where: a SymPy condition on the coordinates and the normal that narrows it, such as `x > 0`.
    """

    name: str | None
    equation: Any
    _: KW_ONLY
    where: Any = None


class Normal(sp.Symbol):
    """A component of the normal."""

    @property
    def coordinate(self) -> str:
        return self.name.removeprefix("n_")


class Side(sp.Symbol):
    """1 in a named region, and -1 elsewhere."""

    @property
    def region(self) -> str:
        return self.name.removeprefix("inside(")[:-1]


def normal(*coordinates: Any) -> tuple[sp.Symbol, ...]:
    """The domain's outward unit normal, as a SymPy symbol for each coordinate, to use in a `train.On`."""
    if not coordinates or not all(isinstance(each, sp.Symbol | str) for each in coordinates):
        raise PinnionError(f"train.normal takes the shape's coordinates, as train.normal(x, y), not {coordinates}.")
    return tuple(Normal(f"n_{coordinate}", real=True) for coordinate in coordinates)


def inside(name: str) -> sp.Basic:
    """The SymPy condition of being in the region of this name, for an `sp.Piecewise` or a `where`."""
    return Side(f"inside({name})", real=True) > 0


def read_domain(domain: Any) -> tuple[tuple[str, ...], np.ndarray, Part | None]:
    """The coordinates, their box, and the part of it that a shape leaves."""
    if not isinstance(domain, Mapping) or not domain:
        raise PinnionError(
            "A problem needs a domain: an interval for each coordinate, as {x: (0, 1), t: (0, 2)}, or a shape for "
            "some, as {(x, y): train.Ball((0, 0), 1)}."
        )
    names, ends, part = list[str](), list[np.ndarray](), None
    for key, given in domain.items():
        own = [str(each) for each in (key if isinstance(key, tuple | sp.Tuple) else [key])]
        if not isinstance(given, Shape):
            if len(own) != 1:
                raise PinnionError(f"The domain of {key} must be a shape, such as train.Box(...), not {given!r:.60}.")
            ends.append(interval(given, own[0]))
        elif part:
            raise PinnionError("A domain may have one shape, and any intervals. Join shapes with |, & or -.")
        elif len(own) != given.dimension:
            raise PinnionError(
                f"The shape has {given.dimension} dimensions, but is given for {', '.join(own)}. Give it a coordinate "
                f"for each, as {{({', '.join('xyz'[: given.dimension])}): shape}}."
            )
        else:
            part = Part(given, tuple(range(len(names), len(names) + len(own))))
            ends += list(given.bounds)
        names += own
    return tuple(names), np.array(ends, float), part


def named_part(whole: Part | None, name: Any, is_region: bool, what: str) -> Part:
    """The region or the boundary of this name: the kind that is asked for, if there are both."""
    if name is None and is_region:
        return whole or Part()
    if whole is None or whole.shape is None:
        raise PinnionError(
            f"{what} is on {'the boundary' if name is None else repr(name)}, but the domain has no shape. Give it one, "
            'as {(x, y): train.Box((0, 0), (1, 1), name="edge")}, or write the place into the field, as u(1, y).'
        )
    regions, boundaries = whole.shape.regions, whole.shape.boundaries
    if name is not None and name not in (*regions, *boundaries):
        known = ", ".join(map(repr, dict.fromkeys([*boundaries, *regions])))
        remedy = f"It has {known}" if known else 'Name its parts, as in train.Ball(..., name="hole")'
        raise PinnionError(f"{what} is on {name!r}, but the shape has nothing of that name. {remedy}.")
    is_inside = name in regions and (is_region or name not in boundaries)
    return Part(whole.shape, whole.axes, "inside" if is_inside else "boundary", name)
