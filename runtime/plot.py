"""Pictures of a trained PINN: its fields, its residual and its history."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .format.slices import SLICES, Slice
from .format.verdict import current_verdict, stated_error
from .support.errors import PinnionError

if TYPE_CHECKING:
    from ._model import Model

AtPoints = Callable[[np.ndarray], Any]

_MOST_IN_LEGEND = 10
_RESIDUAL = "dimensionless residual"


def plot(model: Model, path: str | os.PathLike[str] | None = None) -> Any:
    """The Matplotlib figure, saved to `path` if there is one. A trained model that is no PINN has only a history."""
    if "step" not in model.manifest.entries:
        raise PinnionError(f"'{model.manifest.name}' does not train, so it has no solution or history to draw.")
    residual = functools.partial(model.call, "residual") if "residual" in model.manifest.entries else None
    return draw(model.manifest.metadata, model.state, model.history, model, residual, path)


def draw(
    metadata: Mapping[str, Any],
    state: Mapping[str, np.ndarray],
    history: Mapping[str, np.ndarray],
    fields: AtPoints,
    residual: AtPoints | None,
    path: str | os.PathLike[str] | None,
) -> Any:
    domain = _Domain(metadata, state) if "domain" in metadata else None
    panels = domain.panels(fields, residual) if domain else []
    figure, places = _laid_out(path, len(panels), domain.ratios if domain else [None])
    for (title, curves), row in zip(panels, places, strict=False):
        assert domain is not None
        domain.show([figure.add_subplot(place) for place in row], title, curves)
    _show_history(figure.add_subplot(places[-1][0]), history)
    if found := current_verdict(metadata, state):
        figure.suptitle(stated_error(found))
    return saved(figure, path)


def new_figure(path: str | os.PathLike[str] | None, width: float, height: float) -> Any:
    try:
        from matplotlib import pyplot
        from matplotlib.figure import Figure
    except ImportError:
        raise PinnionError("Plotting needs Matplotlib: pip install matplotlib.") from None
    create = pyplot.figure if path is None else Figure  # `pyplot.show` finds only its own
    return create(figsize=(width, height), layout="constrained")


def saved(figure: Any, path: str | os.PathLike[str] | None) -> Any:
    if path is not None:
        try:
            figure.savefig(path, dpi=110)
        except (OSError, ValueError) as error:
            raise PinnionError(f"Cannot save the plot as {path}: {error}") from None
    return figure


def _laid_out(
    path: str | os.PathLike[str] | None, panels: int, ratios: Sequence[float | None]
) -> tuple[Any, list[list[Any]]]:
    """A figure, each panel's place for each slice, and last the history's. `ratios` are of width to height."""
    ratio = ratios[0] or 1
    if len(ratios) == 1 and ratio <= 2:
        columns = min(panels + 1, 3 if panels != 3 else 2)
        rows = math.ceil((panels + 1) / columns)
        figure = new_figure(path, 4.8 * columns, 3.7 * rows + 0.3)
        grid = figure.add_gridspec(rows, columns)
        return figure, [[grid[at]] for at in range(panels + 1)]
    widths = np.array([each or 1 for each in ratios])
    height = min((8.8 - 0.7 * len(widths)) / widths.sum(), 3)
    figure = new_figure(path, 10, (height + 0.85) * panels + 3.2)
    grid = figure.add_gridspec(panels + 1, len(widths), width_ratios=widths, height_ratios=[height] * panels + [2])
    return figure, [*([grid[row, at] for at in range(len(widths))] for row in range(panels)), [grid[-1, :]]]


class _Domain:
    """The slices that the metadata gives; or else the first two coordinates, of the box or of the user's points."""

    def __init__(self, metadata: Mapping[str, Any], state: Mapping[str, np.ndarray]) -> None:
        self._field, self._names, box = metadata["fields"][0], metadata["coordinates"], np.array(metadata["domain"])
        self._slices = [*map(Slice.from_json, metadata.get(SLICES, ()))] or [Slice.whole(box, range(len(box))[:2])]
        self._is_line = len(self._slices[0].axes) == 1
        self._scattered = "geometry" in metadata and SLICES not in metadata and not self._is_line
        if self._scattered:
            self._x = state[metadata["geometry"]]
        else:
            self._x = np.concatenate([each.grid()[each.inside.ravel()] for each in self._slices])

    @property
    def ratios(self) -> list[float | None]:
        """Each slice's width over its height, if it is drawn to scale."""
        return [np.divide(*np.ptp(each.box[each.axes], axis=1)) if each.to_scale else None for each in self._slices]

    def panels(self, evaluate: AtPoints, residual: AtPoints | None) -> list[tuple[str, dict[str, np.ndarray]]]:
        """Each panel's title, and its values by label."""
        if not len(self._x):
            return []
        found = evaluate(self._x)
        fields = found if isinstance(found, dict) else {self._field: found}
        panels = []
        for name, values in fields.items():
            if name in self._slices[0].limits:
                meant = np.concatenate([each.limits[name][each.inside] for each in self._slices])
                values = values * np.where(meant, 1, np.nan)
            labels = [name + (str(list(index)) if index else "") for index in np.ndindex(values.shape[1:])]
            curves = dict(zip(labels, values.reshape(len(values), -1).T, strict=True))
            if not np.iscomplexobj(values):
                panels.append((name, curves))
                continue
            parts = {f"Re {name}": np.real, f"Im {name}": np.imag} | ({} if self._is_line else {f"|{name}|": np.abs})
            panels += [(title, {label: part(c) for label, c in curves.items()}) for title, part in parts.items()]
        if residual is not None:
            panels.append((_RESIDUAL, {"": residual(self._x)}))
        return panels

    def show(self, row: Sequence[Any], title: str, curves: Mapping[str, np.ndarray]) -> None:
        """On axes for each slice, which share one scale of colours."""
        for axes, each in zip(row, self._slices, strict=True):
            held = [f"{name} = {a:.4g}" for name, (a, b) in zip(self._names, each.box, strict=True) if a == b]
            where = f" at {', '.join(held)}" if held and not self._scattered else ""
            axes.set_title(title + where, fontsize="small" if len(row) > 1 else "large")
            axes.set(**{f"{letter}label": self._names[at] for letter, at in zip("xy", each.axes, strict=False)})
            axes.locator_params(axis="x", nbins=3 if len(row) > 1 else 5)
        values = next(iter(curves.values()))
        finite = values[np.isfinite(values)]
        low, top = (finite.min(), finite.max()) if len(finite) else (0, 0)
        logarithmic = title == _RESIDUAL and top > 0
        if self._is_line:
            for label, curve in curves.items():
                axes.plot(each.grid()[:, each.axes[0]], self._on_grids(curve)[0], label=label)
            if logarithmic:
                axes.set(yscale="log", ylim=(top * 1e-4, top * 2))
            if 1 < len(curves) <= _MOST_IN_LEGEND:
                axes.legend(fontsize="small", ncols=1 + len(curves) // 5)
            return
        style: dict[str, Any] = {"cmap": "viridis", "vmin": low, "vmax": top}
        if logarithmic:
            values = np.maximum(values, top * 1e-4)
            style |= {"cmap": "magma", "norm": "log", "vmin": np.clip(low, top * 1e-4, top * 1e-2)}
        elif min(top, -low) > 0.2 * (largest := max(top, -low)):
            style = {"cmap": "RdBu_r", "vmin": -largest, "vmax": largest}
        if self._scattered:
            drawn = axes.scatter(*self._x.T[:2], c=values, s=min(40, 3e4 / len(values)), linewidths=0, **style)
        else:
            for axes, each, image in zip(row, self._slices, self._on_grids(values), strict=True):
                drawn = _show_slice(axes, each, image, style)
        if ratio := self.ratios[-1]:  # a bar as high as the picture, which may not fill its place
            axes.figure.colorbar(drawn, cax=axes.inset_axes([1 + 0.05 / ratio, 0, 0.05 / ratio, 1]))
        else:
            axes.figure.colorbar(drawn, ax=axes)

    def _on_grids(self, values: np.ndarray) -> list[np.ndarray]:
        """Each slice's values, with NaN outside the domain."""
        grids = [np.full(each.inside.shape, np.nan) for each in self._slices]
        for grid, each in zip(grids, self._slices, strict=True):
            grid[each.inside], values = np.split(values, [each.inside.sum()])
        return grids


def _show_slice(axes: Any, plane: Slice, image: np.ndarray, style: Mapping[str, Any]) -> Any:
    ends = plane.box[plane.axes]
    pixels = np.ptp(ends, axis=1) / (np.array(image.shape[::-1]) - 1)
    extent, aspect = (ends + np.outer(pixels, [-0.5, 0.5])).ravel(), "equal" if plane.to_scale else "auto"
    drawn = axes.imshow(image, origin="lower", extent=extent, aspect=aspect, **style)
    for curve in plane.outline:
        axes.plot(*plane.at(curve)[:, plane.axes].T, color="0.15", lw=1, clip_on=False)
    axes.set(xlim=ends[0], ylim=ends[1], frame_on=not plane.outline)
    return drawn


def _show_history(axes: Any, history: Mapping[str, np.ndarray]) -> None:
    axes.set(title="history", xlabel="step")
    if not len(history["step"]):
        axes.text(0.5, 0.5, "not trained yet", ha="center", transform=axes.transAxes)
        return
    curves = {name: values for name, values in history.items() if name != "step"}
    for name, values in curves.items():
        axes.plot(
            history["step"], values, label=name, **({"color": "black", "zorder": 3} if name == "loss" else {"lw": 1})
        )
    if (curves["loss"] >= 0).all() and curves["loss"].any():
        axes.set_yscale("log", nonpositive="mask")
    if len(curves) <= _MOST_IN_LEGEND:
        axes.legend(fontsize="small")
