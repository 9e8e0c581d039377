"""Pictures of a trained PINN: its fields, its residual and its history."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from .format.verdict import current_verdict, stated_error
from .support.errors import PinnionError

if TYPE_CHECKING:
    from ._model import Model

AtPoints = Callable[[np.ndarray], Any]

_LINE_POINTS, _SIDE_POINTS = 1000, 200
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
    try:
        from matplotlib import pyplot
        from matplotlib.figure import Figure
    except ImportError:
        raise PinnionError("Plotting needs Matplotlib: pip install matplotlib.") from None

    domain = _Domain(metadata, state) if "domain" in metadata else None
    panels = domain.panels(fields, residual) if domain else []
    columns = min(len(panels) + 1, 3 if len(panels) != 3 else 2)
    rows = math.ceil((len(panels) + 1) / columns)
    create = pyplot.figure if path is None else Figure  # `pyplot.show` finds only its own
    figure = create(figsize=(4.8 * columns, 3.7 * rows), layout="constrained")
    for at, (title, curves) in enumerate(panels, 1):
        assert domain is not None
        domain.show(figure.add_subplot(rows, columns, at), title, curves)
    _show_history(figure.add_subplot(rows, columns, len(panels) + 1), history)
    if found := current_verdict(metadata, state):
        figure.suptitle(stated_error(found))
    if path is not None:
        try:
            figure.savefig(path, dpi=110)
        except (OSError, ValueError) as error:
            raise PinnionError(f"Cannot save the plot as {path}: {error}") from None
    return figure


class _Domain:
    """The first two coordinates are drawn. Any others are held at their middles, or are hidden in the user's points."""

    def __init__(self, metadata: Mapping[str, Any], state: Mapping[str, np.ndarray]) -> None:
        self._field, self._names, self._box = (
            metadata["fields"][0],
            metadata["coordinates"],
            np.array(metadata["domain"]),
        )
        self._scattered = "geometry" in metadata and len(self._box) > 1
        self._where = ""
        if self._scattered:
            self._x = state[metadata["geometry"]]
            return
        side = _LINE_POINTS if len(self._box) == 1 else _SIDE_POINTS
        axes = [np.linspace(low, high, side) for low, high in self._box[:2]] + [ends.mean() for ends in self._box[2:]]
        self._x = np.stack(np.meshgrid(*axes), -1).reshape(-1, len(axes))
        if held := [f"{name} = {value:g}" for name, value in zip(self._names[2:], axes[2:], strict=True)]:
            self._where = f" at {', '.join(held)}"

    def panels(self, evaluate: AtPoints, residual: AtPoints | None) -> list[tuple[str, dict[str, np.ndarray]]]:
        """Each panel's title, and its values by label."""
        found = evaluate(self._x)
        fields = found if isinstance(found, dict) else {self._field: found}
        panels = []
        for name, values in fields.items():
            labels = [name + (str(list(index)) if index else "") for index in np.ndindex(values.shape[1:])]
            curves = dict(zip(labels, values.reshape(len(values), -1).T, strict=True))
            if not np.iscomplexobj(values):
                panels.append((name, curves))
                continue
            parts = {f"Re {name}": np.real, f"Im {name}": np.imag} | (
                {f"|{name}|": np.abs} if len(self._box) > 1 else {}
            )
            panels += [(title, {label: part(c) for label, c in curves.items()}) for title, part in parts.items()]
        if residual is not None:
            panels.append((_RESIDUAL, {"": residual(self._x)}))
        return panels

    def show(self, axes: Any, title: str, curves: Mapping[str, np.ndarray]) -> None:
        axes.set(title=title + self._where, xlabel=self._names[0])
        axes.locator_params(axis="x", nbins=5)
        values = next(iter(curves.values()))
        top = float(np.max(values, where=np.isfinite(values), initial=0))
        logarithmic = title == _RESIDUAL and top > 0
        if len(self._box) == 1:
            for label, curve in curves.items():
                axes.plot(self._x[:, 0], curve, label=label)
            if logarithmic:
                axes.set(yscale="log", ylim=(top * 1e-4, top * 2))
            if 1 < len(curves) <= _MOST_IN_LEGEND:
                axes.legend(fontsize="small", ncols=1 + len(curves) // 5)
            return
        style: dict[str, Any] = {"cmap": "viridis"}
        if logarithmic:
            values, style = np.maximum(values, top * 1e-4), {"cmap": "magma", "norm": "log"}
        elif min(top, -values.min()) > 0.2 * np.abs(values).max():
            style = {"cmap": "RdBu_r", "vmin": -np.abs(values).max(), "vmax": np.abs(values).max()}
        if self._scattered:
            drawn = axes.scatter(*self._x.T[:2], c=values, s=min(40, 3e4 / len(values)), linewidths=0, **style)
        else:
            image = values.reshape(_SIDE_POINTS, _SIDE_POINTS)
            drawn = axes.imshow(image, origin="lower", extent=self._box[:2].ravel(), aspect="auto", **style)
        axes.set_ylabel(self._names[1])
        axes.figure.colorbar(drawn, ax=axes)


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
