"""The planes through a PINN's domain that its pictures show, as its metadata holds them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

SLICES = "slices"


@dataclass(frozen=True, eq=False)
class Slice:
    """A grid, ends included, over one or two coordinates. Arrays over it have the first of those as their last axis."""

    box: np.ndarray  # (coordinates, 2); both ends are equal for a coordinate that is held
    inside: np.ndarray  # which of the grid's points are in the domain
    limits: Mapping[str, np.ndarray] = field(default_factory=dict)  # for each field that has a meaning at fewer
    outline: Sequence[np.ndarray] = ()  # closed curves, each (n, 2), in fractions of the box
    to_scale: bool = False

    @staticmethod
    def whole(box: np.ndarray, axes: Sequence[int]) -> Slice:
        """All of `box` along `axes`, at the middles of the other coordinates."""
        box = np.where(np.isin(np.arange(len(box)), axes)[:, None], box, box.mean(1, keepdims=True))
        return Slice(box, np.ones(1000 if len(axes) == 1 else (200, 200), bool))

    @property
    def axes(self) -> np.ndarray:
        return np.flatnonzero(np.ptp(self.box, axis=1))

    def at(self, fractions: np.ndarray) -> np.ndarray:
        """Points with every coordinate, from fractions of those that are drawn."""
        x = np.tile(self.box[:, 0], (len(fractions), 1))
        x[:, self.axes] += fractions * np.ptp(self.box[self.axes], axis=1)
        return x

    def grid(self) -> np.ndarray:
        """All of its points, as (n, coordinates)."""
        fractions = np.meshgrid(*(np.linspace(0, 1, n) for n in self.inside.shape[::-1]))
        return self.at(np.stack(fractions, -1).reshape(self.inside.size, -1))

    def to_json(self) -> dict[str, Any]:
        return {
            "box": self.box.tolist(),
            "size": list(self.inside.shape),
            "inside": _runs(self.inside),
            "limits": {name: _runs(mask) for name, mask in self.limits.items()},
            "outline": [" ".join(f"{value:g}" for value in curve.round(4).ravel()) for curve in self.outline],
            "to_scale": self.to_scale,
        }

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> Slice:
        def mask(runs: str) -> np.ndarray:
            lengths = np.array(runs.split(), int)
            return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(stored["size"])

        limits = {name: mask(runs) for name, runs in stored["limits"].items()}
        outline = [np.array(curve.split(), float).reshape(-1, 2) for curve in stored["outline"]]
        return Slice(np.array(stored["box"]), mask(stored["inside"]), limits, outline, stored["to_scale"])


def _runs(mask: np.ndarray) -> str:
    """The lengths of the runs of False and of True, in turn."""
    changes = np.flatnonzero(np.diff(mask.ravel(), prepend=False))
    return " ".join(map(str, np.diff([0, *changes, mask.size])))
