"""The equations that a solution's error obeys: its terms, linearised, at points that training never saw."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from pinnion.train._networks.ansatz import PARAMETERS, Ansatz
from pinnion.train._optimisers.objective import POINTS, WEIGHTS, data_of
from pinnion.train._problems.initial import InitialValue
from pinnion.train._problems.regions import NORMALS, JetRegion, Region

from .bases import Basis, Sample, Splines, Waves
from .built_in import built_in_conditions
from .features import sharp_places
from .linearised import Linearised, State

_MOST_WAVES, _MOST_POINTS, _DENSE = 1000, 3000, 2**14
_MOST_SHARP = {1: 200, 2: 16}  # breaks of the splines along each of so many coordinates


class Block(NamedTuple):
    """A region's equations, with a row for each residual at each point."""

    region: Region
    sample: Sample
    residuals: np.ndarray
    matrix: Any
    norms: np.ndarray  # of the rows. Over that, a residual is about the error that it makes nearby
    in_loss: np.ndarray  # what each residual is multiplied by, in the loss

    @property
    def shares(self) -> np.ndarray:
        return np.repeat(self.sample.weights, self.region.width)

    @property
    def is_observed(self) -> bool:
        return self.region.role == "observation"


class ErrorEquations:
    def __init__(self, ansatz: Ansatz, given: Collection[Region], marching: InitialValue | None) -> None:
        """The points of the regions in `given` are the user's own."""
        self.ansatz, self.system, self._given = ansatz, ansatz.system, given
        self.time = marching.axis if marching else None
        self.starts = [*(marching.starts if marching else ()), *self.system.held]  # these join a slab to the one before
        self.held = [*self.system.held, *built_in_conditions(ansatz)]
        self.linearised = Linearised(ansatz, self.held)
        self.inside = next((r for r in self.system.regions if r.role == "equation"), self.system.regions[0])
        self.interiors = [region for region in self.system.regions if region.is_interior] or [self.inside]
        self._dense: dict[tuple[Region, bytes], Sample] = {}
        self._scanned: dict[bytes, list[np.ndarray]] = {}

    def blocks(self, state: State, basis: Basis) -> list[Block]:
        return [self._block(state, region, basis) for region in (*self.system.regions, *self.held)]

    def fields(self, state: State, basis: Basis, at_end: bool = False) -> Block:
        """The fields in place of residuals: wherever the equations hold, or at the end of a slab."""
        box, region = self.box(state), self.linearised.values
        if at_end:
            box[self.time] = box[self.time, 1]
        is_given = self.inside in self._given and not at_end
        sample = self._sample(state, self.inside, basis) if is_given else self._fresh(region, basis, box)
        values, matrix = self.linearised.rows(state, region, basis, sample.x)
        if self.system.limits:
            counts = self.system.governed(sample.x).ravel()
            values, matrix = counts * values, sparse.diags_array(1.0 * counts) @ matrix
        return Block(region, sample, values, matrix, np.ones(len(values)), np.zeros(len(values)))

    def first_basis(self, state: State) -> Basis:
        box, periodic, outputs = self.box(state), self.ansatz.network.periodic, self.system.outputs
        points = np.vstack([state[POINTS + region.name] for region in self.interiors]).astype(float)
        if len(box) > 2 or any(r.role != "observation" for r in self._given) or self.inside.role != "equation":
            most = min(_MOST_WAVES / outputs**0.5 / (5 if len(box) == 1 else 1), 2 * _MOST_WAVES / outputs)
            supported = max(len(points) / 2, 8) if self.inside in self._given else np.inf
            return Waves.over(box, int(min(most, supported)), periodic)
        most = _MOST_SHARP[len(box)]
        # Where training has gathered its points, there is something to resolve.
        inner = np.quantile(points, np.linspace(0, 1, 41 if len(box) == 1 else 17)[1:-1], axis=0)
        breaks = [
            np.union1d(np.clip(places, low, high), [low, high, *sharp[(low < sharp) & (sharp < high)][:most]])
            for places, sharp, (low, high) in zip(inner.T, self._sharp(state), box, strict=True)
        ]
        ends = np.hstack([box, *(self.ansatz.at(state).box_of(region) for region in self.interiors)])
        return Splines(tuple(breaks), self.linearised.order + (6 if len(box) == 1 else 3), periodic, ends)

    def slopes_by_order(self, state: State, x: np.ndarray, axis: int) -> np.ndarray:
        """The equations', by each order of derivative along `axis`: (orders, points, equations, outputs)."""
        assert isinstance(self.inside, JetRegion)
        slopes = zip(self.inside.operators, self.linearised.slopes(state, self.inside, x)[1].sum(0), strict=True)
        terms = [(index[axis], c * own) for operator, own in slopes for index, c in operator]
        found = np.zeros((1 + max(order for order, _ in terms), *terms[0][1].shape))
        for order, term in terms:
            found[order] += term
        return found

    def box(self, state: State) -> np.ndarray:
        return self.ansatz.at(state).box.astype(float)

    def by_field(self, squares: np.ndarray) -> np.ndarray:
        """Sums over the parts of each complex field."""
        return squares.reshape(len(self.system.axes), -1).sum(1)

    def _sharp(self, state: State) -> list[np.ndarray]:
        """Along each coordinate, over the whole domain. They can move only with the parameters."""
        key = b"".join(state[PARAMETERS + name].tobytes() for name in self.system.parameters)
        if key not in self._scanned:
            regions = [r for r in self.system.regions if isinstance(r, JetRegion) and r not in self._given]
            regions = [region for region in regions if not (region.part and region.part.is_surface)]
            found: list[list[float]] = [[] for _ in self.system.box]
            for region in regions:
                frozen = functools.partial(self.linearised.frozen, state, region)
                for axis in np.flatnonzero(np.ptp(region.box, axis=1)).tolist():
                    found[axis].extend(sharp_places(frozen, region, axis))
            ends = np.hstack([self.system.box, *(region.box for region in self.interiors)])
            # The pieces have their own splines, so a jump between them needs none.
            for places, own, whole in zip(found, ends, self.system.box, strict=True):
                for cut in np.setdiff1d(own, whole):
                    places[:] = [place for place in places if abs(place - cut) > np.ptp(whole) / 64]
            self._scanned = {key: [np.array(places) for places in found]}
        return self._scanned[key]

    def _block(self, state: State, region: Region, basis: Basis) -> Block:
        sample = self._sample(state, region, basis)
        residuals, matrix = self.linearised.rows(state, region, basis, sample.x, sample.data)
        of_fields = np.arange(matrix.shape[1]) < basis.size * self.system.outputs
        norms = np.sqrt((matrix * matrix) @ (1.0 * of_fields))
        if not (np.isfinite(norms).all() and np.isfinite(residuals).all()):
            raise FloatingPointError
        norms = np.where(norms > 0, norms, norms.max() or 1)
        if region in self.held:
            return Block(region, sample, residuals, matrix, norms, 1 / norms)
        weights = np.repeat([state[WEIGHTS + term] for term in region.terms], list(region.terms.values()))
        in_loss = np.sqrt(np.outer(sample.weights, weights)) / self.ansatz.at(state).scales.residuals[region.name]
        return Block(region, sample, residuals, matrix, norms, in_loss.ravel())

    def _sample(self, state: State, region: Region, basis: Basis) -> Sample:
        if region not in self._given:
            return self._fresh(region, basis, self.ansatz.at(state).box_of(region).astype(float))
        x = state[POINTS + region.name].astype(float)
        # An equation holds between its points, and up to the conditions'.
        if region.role == "equation" and (region.part or not region.data):
            edges = [state[POINTS + r.name] for r in self.system.regions if r.role == "condition"]
            lengths = np.ptp(self.system.box, axis=1)
            x = _between(x, np.vstack([x, *edges]), lengths, 4 * basis.size)
            return Sample.evenly(x[region.holds(x)])
        kept = np.random.default_rng(0).permutation(len(x))[: None if region.role == "observation" else _MOST_POINTS]
        data = {key: rows[kept] for key, rows in data_of(state, region).items()}
        return Sample.evenly(x[kept])._replace(data=data)

    def _fresh(self, region: Region, basis: Basis, box: np.ndarray) -> Sample:
        if (part := region.part) is None:
            return basis.sample(box)
        is_surface = part.is_surface or not np.ptp(box, axis=1).all()
        if (region, box.tobytes()) not in self._dense:
            self._dense = {key: kept for key, kept in self._dense.items() if key[0] is not region}
            x, weights, normals = part.sample(box, _DENSE, np.random.default_rng(1))
            self._dense[region, box.tobytes()] = Sample(x, weights, {NORMALS: normals})
        found = basis.thinned(self._dense[region, box.tobytes()], is_surface)
        if isinstance(basis, Waves) or is_surface:
            return found
        # The splines' own points reach the smallest cells, and the scattered ones those that the boundary cuts.
        grid = basis.sample(box)
        kept = region.holds(grid.x)
        x, weights = (
            np.vstack([grid.x[kept], found.x]),
            np.append(grid.weights[kept] / grid.weights[kept].sum(), found.weights),
        )
        return Sample(x, weights / 2)


def _between(x: np.ndarray, neighbours: np.ndarray, lengths: np.ndarray, n: int) -> np.ndarray:
    """`n` points, each on the way from one of `x` to one of its nearest `neighbours`."""
    random = np.random.default_rng(0)
    starts, near = x[np.resize(random.permutation(len(x)), n)], min(4 * x.shape[1], len(neighbours))
    nearest = KDTree(neighbours / lengths).query(starts / lengths, np.arange(near) + 1)[1]
    ends = neighbours[nearest[np.arange(n), random.integers(min(1, near - 1), near, n)]]
    return starts + random.random((n, 1)) * (ends - starts)
