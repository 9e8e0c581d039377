"""A solution's error, from one step of Newton's method in another basis, on fresh points.

The error e of a solution u nearly satisfies the linearised problem, with u's residuals as its sources. Slabs are taken
in turn, and each starts with the error at which the one before it ends.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import norm
from scipy.spatial import KDTree

from pinnion.train._networks.ansatz import UNKNOWNS, Ansatz
from pinnion.train._optimisers.objective import DATA, POINTS, WEIGHTS
from pinnion.train._problems.initial import InitialValue
from pinnion.train._problems.regions import Region

from .bases import Basis, Sample, Splines, Waves
from .least_squares import least_ratio, normal_solver
from .linearised import Linearised, State

_MOST_SPLINES, _MOST_WAVES, _MOST_POINTS = 6000, 1000, 3000
_UNEXPLAINED = 0.7  # of the residual. With more left over, the estimate is a guess
_HARMLESS = 1e-4  # a guess below this stands
_NULL = 1e-6
_OBSERVED = 0.03  # what observations count for: the error is to obey the equations, and only fit them


@dataclass(frozen=True)
class Estimate:
    error: float  # of the worst field, relative and L2
    by_slab: Sequence[float] = ()  # the same, within each
    undetermined: bool = False  # whether the linearised problem has a null space
    trivial: bool = False  # whether every field is zero, as far as can be told
    scatter: float = 0.0  # the part of the error that is owed to the observations' misfit
    corrected: dict[str, np.ndarray] = field(default_factory=dict)  # the unknowns, with their errors taken away
    standard_errors: dict[str, np.ndarray] = field(default_factory=dict)


class _Correction(NamedTuple):
    """What one slab lacks."""

    state: State
    basis: Basis
    coefficients: np.ndarray
    errors: np.ndarray  # each field's mean square
    sizes: np.ndarray  # the same, of the solution
    scatters: np.ndarray  # the same, of what the observations' misfit leaves open
    variances: np.ndarray  # of the unknowns, for that reason
    left: float  # the share of the residual that it does not explain


class _Block(NamedTuple):
    """A region's part of the linearised problem."""

    region: Region
    sample: Sample
    residuals: np.ndarray
    matrix: Any
    norms: np.ndarray  # of the matrix's rows


class Estimator:
    def __init__(self, ansatz: Ansatz, given: Collection[Region], marching: InitialValue | None) -> None:
        """The points of the regions in `given` are the user's own."""
        self.linearised, self._ansatz, self._given, self._marching = Linearised(ansatz), ansatz, given, marching
        system = self._system = ansatz.system
        self._regions = [*system.regions, *system.held]
        self._starts = [*(marching.starts if marching else ()), *system.held]
        self._equations = next((r for r in system.regions if r.role == "equation"), system.regions[0])

    def __call__(self, slabs: Sequence[State]) -> Estimate:
        found: list[_Correction] = []
        with np.errstate(all="ignore"):
            try:
                for state in slabs:
                    found.append(self._correct(state, found[-1] if found else None))
                return self._gather(found)
            except FloatingPointError:
                return Estimate(np.inf, [np.inf] * len(slabs))

    def _gather(self, found: Sequence[_Correction]) -> Estimate:
        frames = [self._ansatz.at(slab.state) for slab in found]
        volumes = [np.prod(np.ptp(frame.box, axis=1) / np.ptp(self._system.box, axis=1)) for frame in frames]
        errors, sizes, scatters = (np.average([slab[at] for slab in found], 0, volumes) for at in (3, 4, 5))
        # A field that is zero, as far as can be told, is measured against the size that it was expected to have.
        expected = self._by_field(np.max([frame.scales.amplitude for frame in frames], 0) ** 2)
        zero = (sizes <= 1e-6 * expected) & (sizes <= 100 * errors)
        sizes = np.where(zero, expected, sizes)
        by_slab = [_relative(slab.errors, np.where(zero, expected, slab.sizes)) for slab in found]
        guessed = any(
            slab.left > _UNEXPLAINED and _relative(v * slab.errors, sum(volumes) * sizes) > _HARMLESS
            for slab, v in zip(found, volumes, strict=True)
        )
        undetermined, first = self._has_null_space(found[0].state), found[0]
        changes = first.coefficients[len(first.coefficients) - self.linearised.unknowns :]
        return Estimate(
            np.inf if guessed or undetermined or zero.all() else _relative(errors + scatters, sizes),
            by_slab,
            undetermined,
            bool(zero.all()),
            _relative(scatters, sizes),
            {name: first.state[UNKNOWNS + name] + change for name, change in self._by_unknown(changes).items()},
            {name: np.abs(spread) for name, spread in self._by_unknown(np.sqrt(changes**2 + first.variances)).items()},
        )

    def _by_field(self, squares: np.ndarray) -> np.ndarray:
        return squares.reshape(len(self._system.axes), -1).sum(1)

    def _by_unknown(self, reals: np.ndarray) -> dict[str, np.ndarray]:
        found = {}
        for name, guess in self._system.unknowns.items():
            own, reals = np.split(reals, [guess.view(float).size if guess.ndim else guess.itemsize // 8])
            found[name] = own.view(guess.dtype).reshape(guess.shape)
        return found

    def _correct(self, state: State, before: _Correction | None) -> _Correction:
        basis = self._basis(state)
        while True:
            found, x, squares = self._solve(state, basis, before)
            if (
                not isinstance(basis, Splines)
                or found.left < 0.1 * len(basis.breaks) ** 2
                or _relative(found.errors, found.sizes) < 1e-12
            ):
                return found
            basis = basis.refined(x, squares)
            if basis.size * len(basis.breaks) ** -3 * 8 * self._system.outputs > _MOST_SPLINES * (
                1 + (len(basis.breaks) == 1) * self._system.outputs / 2
            ):
                return found

    def _basis(self, state: State) -> Basis:
        system, box, periodic = self._system, self._ansatz.at(state).box.astype(float), self._ansatz.network.periodic
        if len(box) > 2 or any(r.role != "observation" for r in self._given) or self._equations.role != "equation":
            points = len(state[POINTS + self._equations.name]) if self._equations in self._given else np.inf
            most = min(_MOST_WAVES / system.outputs**0.5 / (5 if len(box) == 1 else 1), max(points / 2, 8))
            return Waves.over(box, int(min(most, 2 * _MOST_WAVES / system.outputs)), periodic)
        # Where training has gathered its points, there is something to resolve.
        shares = np.linspace(0, 1, 13 if len(box) == 1 else 17)
        inner = np.quantile(state[POINTS + self._equations.name].astype(float), shares[1:-1], axis=0)
        breaks = [np.union1d(np.clip(places, *ends), ends) for places, ends in zip(inner.T, box, strict=True)]
        return Splines(tuple(breaks), self.linearised.order + (6 if len(box) == 1 else 3), periodic)

    def _solve(
        self, state: State, basis: Basis, before: _Correction | None
    ) -> tuple[_Correction, np.ndarray, np.ndarray]:
        """Also gives the equations' points, and the squares of what is left there."""
        blocks = [self._block(state, region, basis, before) for region in self._regions]
        # Over its norm, a row's residual is about the error that it makes nearby.
        factors = [1 / block.norms for block in blocks]
        observed = [block.region.role == "observation" for block in blocks]
        in_loss = [self._in_loss(state, block) for block in blocks]
        weak = _OBSERVED * np.median(
            np.concatenate([f / w for f, w, seen in zip(factors, in_loss, observed, strict=True) if not seen] or [[1]])
        )
        factors = [weak * w if seen else f for f, w, seen in zip(factors, in_loss, observed, strict=True)]
        stack = np.vstack if isinstance(basis, Waves) else functools.partial(sparse.vstack, format="csr")
        matrix = sparse.diags_array(np.concatenate(factors)) @ stack([block.matrix for block in blocks])
        sources = np.concatenate([f * block.residuals for f, block in zip(factors, blocks, strict=True)])
        ridge = np.zeros(matrix.shape[1])
        ridge[: basis.size * self._system.outputs] = any(observed) * weak * 1e-3 / np.sqrt(basis.size)
        solve = normal_solver(matrix, ridge)
        coefficients = -solve(matrix.T @ sources)
        rest = sources + matrix @ coefficients

        is_observed = np.repeat(observed, [len(f) for f in factors])
        shares = np.concatenate([np.repeat(block.sample.weights, block.region.width) for block in blocks])
        unexplained = norm((np.sqrt(shares) * rest)[~is_observed])
        left = unexplained / max(norm(np.sqrt(shares) * sources), 1e-300)
        pl = np.concatenate(in_loss) / np.concatenate(factors)
        phys = norm((pl * rest)[~is_observed]) / norm(pl * sources)

        inside = self._sample(state, self._equations, basis)[0]
        values, spread = self.linearised.rows(state, self.linearised.values, basis, inside.x)

        def mean_squares(values: np.ndarray) -> np.ndarray:
            return self._by_field(inside.weights @ values.reshape(len(inside.x), -1) ** 2)

        amplitudes = self._by_field(self._ansatz.at(state).scales.amplitude.astype(float) ** 2)
        errors = mean_squares(spread @ coefficients) / max(1 - left**2, 0.1)
        scatters, variances = 0 * errors, np.zeros(self.linearised.unknowns)
        if any(observed):  # the misfit is taken for noise, of one size within each term
            noise = np.concatenate(
                [
                    np.full(len(part), seen * np.sqrt(np.sum(part**2) / max(len(part) - len(variances), 1)))
                    for part, seen in zip(
                        np.split(rest, np.cumsum([len(f) for f in factors])[:-1]), observed, strict=True
                    )
                ]
            )
            draws = noise * np.random.default_rng(0).standard_normal((8, len(noise)))
            scatters = np.mean([mean_squares(spread @ solve(matrix.T @ draw)) for draw in draws], 0)
            units = np.eye(len(variances), len(ridge), len(ridge) - len(variances))
            variances = np.array([np.sum((noise * (matrix @ solve(unit))) ** 2) for unit in units])
        found = _Correction(state, basis, coefficients, errors, mean_squares(values), scatters, variances, left)
        if os.environ.get("EST"):
            print(
                f"   est {basis.size} rows {len(rest)} left {left:.2f} phys {phys:.2f} e {_relative(errors, found.sizes):.1e} rest {_relative(unexplained**2 * amplitudes, found.sizes):.1e}"
            )
        at = self._regions.index(self._equations)
        own = np.split(shares * rest**2, np.cumsum([len(f) for f in factors]))[at]
        return found, blocks[at].sample.x, own.reshape(len(blocks[at].sample.x), -1).sum(1)

    def _in_loss(self, state: State, block: _Block) -> np.ndarray:
        """What each residual is multiplied by, in the loss."""
        region, scales = block.region, self._ansatz.at(state).scales
        weights = np.repeat([state.get(WEIGHTS + term, 1.0) for term in region.terms], list(region.terms.values()))
        return (
            np.sqrt(np.outer(block.sample.weights, weights)) / scales.residuals.get(region.name, scales.amplitude)
        ).ravel()

    def _block(self, state: State, region: Region, basis: Basis, before: _Correction | None) -> _Block:
        sample, data = self._sample(state, region, basis)
        residuals, matrix = self.linearised.rows(state, region, basis, sample.x, data)
        if region in self._starts and before is not None:
            assert self._marching is not None
            carried = self.linearised.rows(before.state, region, before.basis, sample.x)
            residuals = residuals - carried.residuals - carried.matrix @ before.coefficients
        elif region in self._system.held:
            residuals = 0 * residuals
        of_fields = np.arange(matrix.shape[1]) < basis.size * self._system.outputs
        norms = np.sqrt((matrix * matrix) @ (1.0 * of_fields))
        if not (np.isfinite(norms).all() and np.isfinite(residuals).all()):
            raise FloatingPointError
        return _Block(region, sample, residuals, matrix, np.where(norms > 0, norms, norms.max() or 1))

    def _sample(self, state: State, region: Region, basis: Basis) -> tuple[Sample, State | None]:
        if region not in self._given:
            return basis.sample(self._ansatz.at(state).box_of(region).astype(float)), None
        x, random = state[POINTS + region.name].astype(float), np.random.default_rng(0)
        data = {key: state[f"{DATA}{region.name}/{key}"] for key in region.data}
        if region.role == "equation" and not data:  # it holds between its points, and up to those of the conditions
            edges = [state[POINTS + r.name] for r in self._system.regions if r.role == "condition"]
            return Sample.evenly(
                _between(x, np.vstack([x, *edges]), np.ptp(self._system.box, axis=1), 4 * basis.size)
            ), None
        kept = random.permutation(len(x))[: None if region.role == "observation" else _MOST_POINTS]
        return Sample.evenly(x[kept]), {key: rows[kept] for key, rows in data.items()}

    def _has_null_space(self, state: State) -> bool:
        """Whether some smooth change of the fields and the unknowns leaves every residual as it is."""
        system, box = self._system, self._ansatz.at(state).box.astype(float)
        if system.held and not system.unknowns:
            return False
        size = min(30 * len(box) ** 3, max(400 // system.outputs, 16))
        basis = Waves.over(box, size, self._ansatz.network.periodic, band=0.4)
        blocks = [self._block(state, region, basis, None) for region in self._regions]
        above = np.vstack(
            [
                b.matrix / b.norms[:, None] * np.sqrt(np.repeat(b.sample.weights, b.region.width))[:, None]
                for b in blocks
            ]
        )
        inside = self._sample(state, self._equations, basis)[0]
        below = self.linearised.rows(state, self.linearised.values, basis, inside.x).matrix
        below = (
            below * np.sqrt(np.repeat(inside.weights, system.outputs) / np.maximum((below**2).sum(1), 1e-300))[:, None]
        )
        unknowns = above[:, size * system.outputs :]
        unknowns /= np.maximum(norm(unknowns, axis=0), 1e-300) * np.sqrt(size)
        ratio = least_ratio(above, np.vstack([below, np.eye(above.shape[1])[size * system.outputs :] / np.sqrt(size)]))
        if os.environ.get("EST"):
            print(f"   null {ratio:.1e}")
        return ratio < _NULL


def _relative(errors: np.ndarray, sizes: np.ndarray) -> float:
    return float(np.sqrt(np.max(errors / np.maximum(sizes, 1e-300))))


def _between(x: np.ndarray, neighbours: np.ndarray, lengths: np.ndarray, n: int) -> np.ndarray:
    """`n` points, each on the way from one of `x` to one of its nearest `neighbours`."""
    random = np.random.default_rng(0)
    starts, near = x[np.resize(random.permutation(len(x)), n)], min(4 * x.shape[1], len(neighbours))
    nearest = KDTree(neighbours / lengths).query(starts / lengths, np.arange(near) + 1)[1]
    ends = neighbours[nearest[np.arange(n), random.integers(min(1, near - 1), near, n)]]
    return starts + random.random((n, 1)) * (ends - starts)
