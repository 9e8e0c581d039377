"""Choosing planes through a problem's domain, and finding what of each is inside it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pinnion.runtime import PinnionError
from pinnion.runtime.format.slices import SLICES, Slice
from pinnion.train._arguments import numbers

from .regions import System

_SIDE = 320  # of a square with as many points as a slice of a shape
_LONGEST = 20  # a slice that is more times longer than it is wide is stretched


def holding(problem: System, box: np.ndarray, held: Mapping[str, Any]) -> np.ndarray:
    """`box`, with both ends of each coordinate that is `held` at its value."""
    box = box.copy()
    for name, value in held.items():
        if name not in problem.coordinates:
            raise PinnionError(f"Cannot hold {name}. The coordinates are {', '.join(problem.coordinates)}.")
        (low, high), place = box[axis := problem.coordinates.index(name)], numbers(value, f"The held {name}", real=True)
        if place.ndim or not low - 1e-6 * (high - low) <= place <= high + 1e-6 * (high - low):
            raise PinnionError(f"Hold {name} at one number from {low:g} to {high:g}, not at {value!r:.60}.")
        box[axis] = np.clip(place, low, high)
    if not np.ptp(box, axis=1).any():
        raise PinnionError("Every coordinate is held, which leaves one point. Call the solution for its value there.")
    return box


def limits(problem: System, x: np.ndarray) -> dict[str, np.ndarray]:
    """For each field that only equations in regions hold, the points at which it has a meaning."""
    governed, owners = problem.governed(x)[:, :: 1 + problem.is_complex], problem.pieces or range(len(problem.axes))
    return {problem.fields[owners[at]]: governed[:, np.equal(owners, owners[at])].max(1) for at in problem.limits}


def with_slices(problem: System, metadata: Mapping[str, Any], held: Mapping[str, Any]) -> dict[str, Any]:
    """A program's metadata, with what its pictures need to know of the domain."""
    if not (problem.part or problem.limits or held):
        return dict(metadata)
    box = holding(problem, np.array(metadata["domain"]), held)
    free = np.flatnonzero(np.ptp(box, axis=1)).tolist()
    shaped = [axis for axis in free if problem.part and axis in problem.part.axes]
    if len(shaped) == 3:
        planes = [_through(problem, box, shaped, across) for across in shaped[::-1]]
    else:
        planes = [slice_of(problem, box, list(dict.fromkeys(shaped + free))[:2])]
    if held and not any(plane.inside.any() for plane in planes):
        place = ", ".join(f"{name} = {float(value):g}" for name, value in held.items())
        raise PinnionError(f"Nothing of the shape is at {place}. Choose a place that passes through it.")
    return {**metadata, SLICES: [plane.to_json() for plane in planes]}


def slice_of(problem: System, box: np.ndarray, axes: Sequence[int]) -> Slice:
    """Along `axes`, at the middles of the other coordinates."""
    plane, part = Slice.whole(box, axes), problem.part
    if part and len(axes) == 2:
        width, height = np.ptp(box[plane.axes], axis=1)
        to_scale = bool(set(axes) <= set(part.axes) and 1 / _LONGEST <= width / height <= _LONGEST)
        stretch = math.sqrt(width / height) if to_scale else 1
        plane = Slice(plane.box, np.ones((round(_SIDE / stretch), round(_SIDE * stretch)), bool), to_scale=to_scale)
    x, size = plane.grid(), plane.inside.shape
    plane = replace(plane, limits={name: mask.reshape(size) for name, mask in limits(problem, x).items()})
    if part is None:
        return plane
    plane = replace(plane, inside=part.holds(x).reshape(size))
    return replace(plane, outline=_outline(plane, part.holds)) if len(axes) == 2 else plane


def _through(problem: System, box: np.ndarray, shaped: Sequence[int], across: int) -> Slice:
    """A slice at the middle of a 3-D shape, or elsewhere if little of the shape is there."""
    whole, axes = problem.values(), [axis for axis in shaped if axis != across]
    x = whole.uniform(np.random.default_rng(0), 64)[:, across]
    places: Any = [box[across].mean(), *np.quantile(x, [0.5, 0.25, 0.75], method="nearest")]
    places = np.round(places, 2 - math.floor(math.log10(np.ptp(box[across])))) + 0.0
    boxes = [np.where(np.arange(len(box))[:, None] == across, place, box) for place in places]
    areas = np.array([whole.holds(Slice.whole(each, axes).grid()[::13]).sum() for each in boxes])
    return slice_of(problem, boxes[np.argmax(areas > areas.max() / 5)], axes)


def _outline(plane: Slice, holds: Callable[[np.ndarray], np.ndarray]) -> list[np.ndarray]:
    """Curves between the grid's points inside and outside, moved onto the boundary by bisection."""
    import shapely
    from contourpy import contour_generator

    padded, last = np.pad(plane.inside, 1), np.array(plane.inside.shape[::-1]) - 1
    curves: Any = contour_generator(z=padded, line_type="Separate").lines(0.5)
    if not curves:
        return []
    middles = np.concatenate(curves)
    first, second = np.floor(middles + 0.25).astype(int), np.ceil(middles - 0.25).astype(int)
    is_inside = padded[first[:, 1], first[:, 0], None]
    inner, outer = (
        np.clip((np.where(is_inside, *ends) - 1) / last, 0, 1) for ends in [(first, second), (second, first)]
    )
    for _ in range(6):
        is_inside = holds(plane.at(middle := (inner + outer) / 2))[:, None]
        inner, outer = np.where(is_inside, middle, inner), np.where(is_inside, outer, middle)
    curves = np.split(inner * last, np.cumsum([len(curve) for curve in curves])[:-1])
    return [shapely.get_coordinates(shapely.LineString(curve).simplify(0.08)) / last for curve in curves]
