"""Functions, other than the network, in which to look for a solution's error."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.interpolate import BSpline

from pinnion.train._problems.regions import Operator


class Sample(NamedTuple):
    """Points, and the share of their region that each stands for."""

    x: np.ndarray
    weights: np.ndarray
    data: Mapping[str, np.ndarray] | None = None  # their region's

    def only(self, kept: np.ndarray) -> Sample:
        data = self.data and {key: rows[kept] for key, rows in self.data.items()}
        return Sample(self.x[kept], self.weights[kept] / self.weights[kept].sum(), data)

    @staticmethod
    def evenly(x: np.ndarray) -> Sample:
        return Sample(x, np.full(len(x), 1 / len(x)))


@dataclass(frozen=True)
class Waves:
    """Random sines. They serve any number of coordinates, and any points, but resolve nothing sharp."""

    frequencies: np.ndarray  # (size, coordinates)
    phases: np.ndarray

    @staticmethod
    def over(box: np.ndarray, size: int, periodic: Sequence[int], band: float = 1) -> Waves:
        """With `band` 1, they reach the highest frequency at which so many leave no gaps."""
        random, axes = np.random.default_rng(0), len(box)
        highest = band * max(1.2 * (size / 2) ** (1 / axes) - 1.5, 2)
        radians = 2 * highest * random.uniform(-1, 1, (size, axes)) * random.random((size, 1)) ** (0.5 / axes)
        radians[:, periodic] = 2 * np.pi * np.round(radians[:, periodic] / (2 * np.pi))
        frequencies = radians / np.ptp(box, axis=1)
        return Waves(frequencies, random.uniform(0, 2 * np.pi, size) - frequencies @ box.mean(1))

    @property
    def size(self) -> int:
        return len(self.phases)

    def at(self, x: np.ndarray, operators: Sequence[Operator]) -> tuple[np.ndarray, np.ndarray]:
        """Which functions are not zero at each point, and what each operator gives for those."""
        angles = x @ self.frequencies.T + self.phases
        factors = np.array([sum(c * np.prod((1j * self.frequencies) ** i, 1) for i, c in op) for op in operators])
        values = factors.real[:, None] * np.sin(angles) + factors.imag[:, None] * np.cos(angles)
        return np.broadcast_to(np.arange(self.size), angles.shape), values

    def sample(self, box: np.ndarray) -> Sample:
        """Random points that gather at the edges, where a sum of waves is freest."""
        free = box[:, 0] < box[:, 1]
        n = 3 * self.size if free.all() else 4 * round(self.size ** (free.sum() / len(box))) if free.any() else 1
        angles = np.pi * np.random.default_rng(1).random(
            (min(n, 3 * self.size if free.all() else self.size // 3 + 1), len(box))
        )
        weights = np.prod(np.sin(angles[:, free]), 1)
        return Sample(box[:, 0] + np.ptp(box, axis=1) * (1 - np.cos(angles)) / 2, weights / weights.sum())

    def thinned(self, dense: Sample, is_surface: bool) -> Sample:
        """As few of its points as will do."""
        return dense.only(np.arange(min(len(dense.x), self.size * (1 if is_surface else 3))))


@dataclass(frozen=True)
class Splines:
    """Products of B-splines, for a box of one or two coordinates. They can be refined towards a shock or a corner."""

    breaks: tuple[np.ndarray, ...]  # along each coordinate, ends included
    degree: int
    periodic: Sequence[int]
    ends: np.ndarray  # along each coordinate, those of the box and of its pieces

    @property
    def size(self) -> int:
        return math.prod(self._sizes)

    @property
    def _sizes(self) -> list[int]:
        return [len(b) - 1 + self.degree * (axis not in self.periodic) for axis, b in enumerate(self.breaks)]

    def _knots(self, axis: int) -> np.ndarray:
        breaks, k = self.breaks[axis], self.degree
        if axis not in self.periodic:
            return np.pad(breaks, k, "edge")
        return np.concatenate([breaks[-k - 1 : -1] - np.ptp(breaks), breaks, breaks[1 : k + 1] + np.ptp(breaks)])

    def at(self, x: np.ndarray, operators: Sequence[Operator]) -> tuple[np.ndarray, np.ndarray]:
        """As for `Waves`."""
        local, columns, along = self.degree + 1, np.zeros((len(x), 1), int), []
        for axis, (breaks, size) in enumerate(zip(self.breaks, self._sizes, strict=True)):
            # B-splines that are `local` apart never overlap, so a sum of them gives the one that is not zero.
            residues = np.arange(len(breaks) - 1 + self.degree)[:, None] % local == np.arange(local)
            along.append(
                functools.cache(functools.partial(BSpline(self._knots(axis), 1.0 * residues, self.degree), x[:, axis]))
            )
            first = np.searchsorted(breaks[1:-1], x[:, axis], "right")[:, None]
            columns = _outer(np.add, columns * size, (first + (np.arange(local) - first) % local) % size)

        def product(index: Sequence[int]) -> np.ndarray:
            return functools.reduce(
                functools.partial(_outer, np.multiply), (f(n) for f, n in zip(along, index, strict=True))
            )

        return columns, np.array([sum(c * product(index) for index, c in operator) for operator in operators])

    def sample(self, box: np.ndarray) -> Sample:
        """Gauss's points between those at which the splines peak."""
        nodes, shares = np.polynomial.legendre.leggauss(4 - len(box))
        places, weights = [], []
        for axis, (low, high) in enumerate(box):
            peaks = self._peaks(axis, low, high)
            halves = np.diff(peaks)[:, None] / 2
            places.append((peaks[:-1, None] + halves * (nodes + 1)).ravel() if low < high else [low])
            weights.append((halves * shares).ravel() / (high - low) if low < high else np.ones(1))
        x = np.stack(np.meshgrid(*places, indexing="ij"), -1).reshape(-1, len(box))
        return Sample(x, functools.reduce(np.multiply.outer, weights).ravel())

    def thinned(self, dense: Sample, is_surface: bool) -> Sample:
        """A few of its points between each two places at which the splines peak."""
        peaks = [self._peaks(axis, breaks[0], breaks[-1]) for axis, breaks in enumerate(self.breaks)]
        cells = [np.searchsorted(own[1:-1], x) for own, x in zip(peaks, dense.x.T, strict=True)]
        cell = np.ravel_multi_index(cells, [len(own) for own in peaks])
        order = np.argsort(cell, kind="stable")
        kept = order[np.arange(len(cell)) - np.searchsorted(cell[order], cell[order]) < 4]
        shares = np.bincount(cell, dense.weights) / np.maximum(np.bincount(cell[kept]), 1)
        return dense._replace(weights=shares[cell]).only(kept)

    def _peaks(self, axis: int, low: float, high: float) -> np.ndarray:
        """As if the splines ended with each piece, since they are as free there as at the ends of the box."""
        found, mean = [np.array([low])], np.full(self.degree, 1 / self.degree)
        for ends in itertools.pairwise(np.unique(np.clip(self.ends[axis], low, high))):
            breaks = np.unique(np.clip(self.breaks[axis], *ends))
            found.append(np.convolve(np.pad(breaks, self.degree - 1, "edge"), mean, "valid")[1:])
        return np.concatenate(found)

    def refined(self, x: np.ndarray, squares: np.ndarray) -> Splines:
        """With those intervals halved that hold much of `squares`, which are given at the points `x`."""

        def halve(breaks: np.ndarray, places: np.ndarray) -> np.ndarray:
            held = np.bincount(np.searchsorted(breaks[1:-1], places), squares, len(breaks) - 1)
            return np.union1d(breaks, (breaks[:-1] + np.diff(breaks) / 2)[held >= held.mean() / 3])

        return replace(self, breaks=tuple(map(halve, self.breaks, x.T)))


def _outer(operation: Any, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return operation(a[:, :, None], b[:, None, :]).reshape(len(a), -1)


Basis = Waves | Splines
