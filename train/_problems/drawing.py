"""A picture of a problem: its shape, its named places and each term's points."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from pinnion.runtime import PinnionError
from pinnion.runtime.format.slices import Slice
from pinnion.runtime.plot import new_figure, saved
from pinnion.train._geometry.points import Sobol

from .regions import Region, System
from .sampling import first_points, least_points, read_points
from .slicing import slice_of

_DOTS = 4096  # that make a curve or a surface
_MOST_DRAWN = 20_000  # of a term's points
_MOST_IN_LEGEND = 24
_LEGEND = 0.45  # inches
_COLOURS = ("blue", "orange", "green", "red", "purple", "brown", "pink", "olive", "cyan")


def draw(problem: System, interfaces: Collection[str], path: str | os.PathLike[str] | None, points: Any) -> Any:
    """The shape is beside the points, or above them if it is wide. `interfaces` names the regions that are such."""
    terms, joins = _terms(problem, points), [region for region in problem.regions if region.name in interfaces]
    if len(problem.box) == 1:
        figure = new_figure(path, 6.4, 1.2 + 0.4 * len(terms))
        _show_rows(figure.add_subplot(title="points", xlabel=problem.coordinates[0]), terms, joins)
        return saved(figure, path)

    shaped = list(problem.part.axes) if problem.part else []
    drawn = list(dict.fromkeys([*shaped, *range(len(problem.box))]))[:3]
    plane = slice_of(problem, problem.box, shaped) if len(shaped) == 2 else None
    ratio = np.divide(*np.ptp(problem.box[shaped], axis=1)) if plane and plane.to_scale else 1
    if ratio > 2:
        heights = [8.8 / ratio, _LEGEND, 8.8 / ratio if len(drawn) == 2 else 5, _LEGEND]
        figure = new_figure(path, 9.6, sum(heights) + 1.8)
        places = list(figure.add_gridspec(4, 1, height_ratios=heights))
    else:
        figure = new_figure(path, 9.6 if shaped else 6.4, 5.4)
        grid = figure.add_gridspec(2, 2 if shaped else 1, height_ratios=[4, _LEGEND])
        places = [grid[row, column] for column in (0, -1) for row in (0, 1)]
    if shaped:
        axes = _panel(figure, places[0], problem, shaped, plane, "shape")
        for x, style in _places(problem, joins):
            axes.plot(*x.T, ".", mew=0, rasterized=True, **style)
        _legend(figure.add_subplot(places[1]), axes)
    axes = _panel(figure, places[2], problem, drawn, plane, "points")
    for at, (region, label, x) in enumerate(terms):
        size, marker = (
            np.clip(100 / len(x) ** 0.5, 1, 5 if len(x) > 30 else 7),
            "o" if region.is_interior else "ox+"[at % 3],
        )
        style = {"ms": size * (1 if len(drawn) == 2 else 0.7), "mew": 0.9 * (marker != "o"), "color": _colour(at - 1)}
        axes.plot(
            *x[:: 1 + len(x) // _MOST_DRAWN, drawn].T, marker, label=label, zorder=3 - region.is_interior, **style
        )
    _legend(figure.add_subplot(places[3]), axes)
    return saved(figure, path)


def _terms(problem: System, points: Any) -> list[tuple[Region, str, np.ndarray]]:
    """A region, a label and the points of the terms that share them, over all the pieces of the domain."""
    found: dict[str, list[tuple[Region, np.ndarray]]] = {}
    sampler, own = read_points(Sobol(least_points(len(problem.box))) if points is None else points, problem)
    random = np.random.default_rng([0, 1])
    for region in problem.regions:
        x = first_points(problem, region, sampler, own, random)[0]
        found.setdefault(", ".join(region.terms), []).append((region, x))
    joined = [(each[0][0], names, np.concatenate([x for _, x in each])) for names, each in found.items()]
    return [(region, f"{names} ({len(x):,})", x) for region, names, x in joined if len(x)]


def _places(problem: System, joins: Sequence[Region]) -> Iterator[tuple[np.ndarray, dict[str, Any]]]:
    """Dense points on each boundary, region's edge and interface. Their sizes differ, since they may coincide."""
    assert problem.part and problem.part.shape
    shape, axes, random = problem.part.shape, problem.part.axes, np.random.default_rng(0)
    found = []
    for name in shape.regions:
        with contextlib.suppress(PinnionError):  # the joins may leave none of it
            found.append((f"edge of {name}", 8, shape.edge(name, _DOTS, random).x))
    for name in shape.boundaries:
        with contextlib.suppress(PinnionError):
            found.append((name, 4, shape.boundary(name, _DOTS, random).x))
    for region in joins:
        across = {*np.flatnonzero(np.ptp(region.box, axis=1) == 0), *(region.part.bound if region.part else ())}
        if across <= set(axes):
            found.append((region.name, 3, region.uniform(random, _DOTS // 2)[:, axes]))
    if len(axes) == 3:
        yield shape.boundary(None, _DOTS, random).x, {"ms": 1.5, "color": _colour(-1)}
    for at, (label, size, x) in enumerate(each for each in found if len(each[2])):
        yield x, {"label": label, "ms": size if len(axes) == 2 else 2.5, "color": _colour(at)}


def _colour(at: int) -> str:
    return "0.5" if at < 0 else f"tab:{_COLOURS[at % len(_COLOURS)]}"


def _show_rows(axes: Any, terms: Sequence[tuple[Region, str, np.ndarray]], joins: Sequence[Region]) -> None:
    """In one coordinate each term has a row."""
    for at, (_, label, x) in enumerate(terms):
        x = x[:: 1 + len(x) // _MOST_DRAWN, 0]
        axes.plot(x, np.full(len(x), at), "o" if len(x) < 30 else "|", mew=0.5, color=_colour(at - 1), label=label)
    axes.set_yticks(range(len(terms)), [label for _, label, _ in terms])
    axes.set_ylim(len(terms) - 0.5, -0.5)
    for region in joins:
        axes.axvline(region.uniform(np.random.default_rng(0), 1)[0, 0], color="0.2", lw=0.8, ls="--", zorder=0)


def _panel(figure: Any, place: Any, problem: System, drawn: Sequence[int], plane: Slice | None, title: str) -> Any:
    """Axes for the `drawn` coordinates, with the domain behind."""
    from matplotlib.patches import PathPatch, Rectangle
    from matplotlib.path import Path

    box = problem.box[drawn]
    style: dict[str, Any] = {"facecolor": "0.95", "edgecolor": "0.45", "lw": 0.8}
    lengths, curves = np.ptp(box, axis=1), [plane.at(curve)[:, drawn[:2]] for curve in plane.outline] if plane else []
    options = {"projection": "3d", "computed_zorder": False} if len(drawn) == 3 else {}
    axes = figure.add_subplot(place, title=title, **options)
    axes.locator_params(nbins=4 if len(drawn) == 3 else 6)
    for letter, axis, ends, length in zip("xyz", drawn, box, lengths, strict=False):
        margins = np.array([-0.03, 0.03]) * length
        axes.set(**{f"{letter}label": problem.coordinates[axis], f"{letter}lim": ends + margins})
    if len(drawn) == 3:
        sides = np.full(3, 0.8)
        if problem.part:
            own = lengths[: len(problem.part.axes)]
            sides[: len(own)] = np.maximum(own / own.max(), 0.05)
        axes.set_box_aspect(sides, zoom=0.8)
        for curve, end in itertools.product(curves, box[2]):
            axes.plot(*curve.T, end, color="0.2", lw=0.8, zorder=4)
    elif plane:
        axes.add_patch(PathPatch(Path.make_compound_path(*map(Path, curves)), **style))
        axes.set_aspect("equal" if plane.to_scale else "auto")
    else:
        axes.add_patch(Rectangle(tuple(box[:, 0]), *lengths, **style))
    return axes


def _legend(below: Any, axes: Any) -> None:
    below.set_axis_off()
    lines, labels = (each[:_MOST_IN_LEGEND] for each in axes.get_legend_handles_labels())
    if lines:
        columns = max(
            1, int(below.get_position().width * 16 * below.figure.get_figwidth()) // (6 + max(map(len, labels)))
        )
        legend = below.legend(
            lines, labels, loc="upper center", ncols=columns, frameon=False, fontsize="small", borderaxespad=0
        )
        for handle in legend.legend_handles:
            handle.set_markersize(12 if handle.get_marker() == "." else 6)
