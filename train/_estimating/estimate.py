"""A solution's error, and what can be told of its cause."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.linalg import norm

from pinnion.train._networks.ansatz import UNKNOWNS, Ansatz
from pinnion.train._optimisers.objective import POINTS
from pinnion.train._problems.initial import InitialValue, find_time
from pinnion.train._problems.regions import Region

from .bases import Waves
from .conditions import bare_place, too_few_conditions
from .correction import Correction, correct, relative
from .equations import ErrorEquations
from .growth import magnifies
from .least_squares import least_ratio
from .linearised import State

_HARMLESS = 1e-4  # a guess below this stands
_MOST_GROWTH = 1e5  # of a change, within one network's span
_NULL = 1e-6  # problems with one solution have ratios of 1e-4 and more
_NEARLY_NULL = 1e-2  # where conditions are too few by count. What a missing one lets in is not smooth at the start


@dataclass(frozen=True)
class Estimate:
    error: float  # of the worst field, relative and L2
    undetermined: bool = False  # whether the linearised problem has a null space
    lacks_conditions: bool = False  # whether a count of the conditions bears that out
    trivial: bool = False  # whether every field is zero, where the user is likely to want another solution
    scatter: float = 0.0  # the part of the error that is owed to the observations' misfit
    corrected: dict[str, np.ndarray] = field(default_factory=dict)  # the unknowns, with their errors taken away
    standard_errors: dict[str, np.ndarray] = field(default_factory=dict)
    bare: tuple[float, ...] = ()  # a point of the shape's boundary that has too few conditions


class Estimator:
    def __init__(self, ansatz: Ansatz, given: Collection[Region], marching: InitialValue | None) -> None:
        """The points of the regions in `given` are the user's own."""
        self.equations = ErrorEquations(ansatz, given, marching)
        self._ansatz, self._system = ansatz, ansatz.system
        self._is_box, timed = ansatz.system.is_box and not given, marching or find_time(ansatz.system)
        self._bare: tuple[float, ...] | None = () if given else None  # as `bare_place` gives it, found once
        self._time = timed.axis if timed else None
        self._is_ode = timed is not None and len(ansatz.system.box) == 1 and ansatz.system.is_box

    def __call__(self, slabs: Sequence[State]) -> Estimate:
        found: list[Correction] = []
        for state in slabs:
            if (own := self.correct(state, found[-1] if found else None)) is None:
                return Estimate(np.inf)
            found.append(own)
        return self.gather(found)

    def correct(self, state: State, before: Correction | None) -> Correction | None:
        """None if a residual is not finite, or could have grown out of sight."""
        with np.errstate(all="ignore"):
            try:
                if self._is_ode and magnifies(self.equations, state, _MOST_GROWTH):
                    return None
                found = correct(self.equations, state, before)
            except (FloatingPointError, np.linalg.LinAlgError):
                return None
        return found if np.isfinite(found.own_errors).all() else None

    def expected(self, slab: Correction) -> np.ndarray:
        """The mean square that each field was scaled for."""
        linearised, state = self.equations.linearised, slab.state
        slopes = linearised.slopes(state, linearised.values, state[POINTS + self.equations.inside.name][:64])[1]
        return self.equations.by_field(((slopes * self._ansatz.at(state).scales.amplitude) ** 2).sum((0, 1, 4)).mean(0))

    def gather(self, slabs: Sequence[Correction]) -> Estimate:
        volumes = np.array([np.prod(np.ptp(self.equations.box(slab.state), axis=1)) for slab in slabs])
        shares = volumes / volumes.sum()
        parts = [(slab.errors, slab.sizes, slab.corrected_sizes, slab.scatters, self.expected(slab)) for slab in slabs]
        with np.errstate(all="ignore"):
            errors, sizes, corrected_sizes, scatters, expected = np.tensordot(shares, parts, 1)
            zero = is_zero(sizes, errors, expected) & (errors <= 1e-6 * expected)
            at_rest = self._time is not None and (corrected_sizes <= sizes / 100).all()  # and it has no other solution
            # The truth is about u + e, so that an error far larger than u is still 100%.
            sizes = np.asarray(np.where(zero, expected, np.maximum(sizes, corrected_sizes)))
            guesses = shares @ [slab.errors * slab.is_guess for slab in slabs]
            error, first = relative(errors + scatters, sizes), slabs[0]
            too_few = self._is_box and too_few_conditions(self.equations, first.state, self._time)
            self._bare = bare = bare_place(self.equations, first.state) if self._bare is None else self._bare
            # On a face of the box it may be an axis, or the end of time. Within it, it is a hole or a wall.
            too_few, is_open = too_few or bool(bare), bool(bare) and not self._is_on_face(bare)
            undetermined = is_open or self._has_null_space(first.state, too_few)
        trivial = bool(zero.all() and not at_rest)
        unknown = undetermined or trivial or not relative(guesses, sizes) <= _HARMLESS or np.isnan(error)
        changes = first.coefficients[len(first.coefficients) - len(first.variances) :]
        spreads = self._by_unknown(np.where(unknown, np.inf, np.sqrt(changes**2 + first.variances)))
        return Estimate(
            np.inf if unknown else error,
            undetermined,
            undetermined and too_few,
            trivial,
            relative(scatters, sizes),
            {name: first.state[UNKNOWNS + name] + change for name, change in self._by_unknown(changes).items()},
            {name: np.abs(spread) for name, spread in spreads.items()},
            bare,
        )

    def _is_on_face(self, place: tuple[float, ...]) -> bool:
        assert self._system.part
        box = self._system.box[list(self._system.part.axes)]
        return bool((np.abs(box.T - place) < 1e-6 * np.ptp(box, axis=1)).any())

    def _by_unknown(self, reals: np.ndarray) -> dict[str, np.ndarray]:
        found = {}
        for name, guess in self._system.unknowns.items():
            own, reals = np.split(reals, [guess.nbytes // 8])
            found[name] = own.view(guess.dtype).reshape(guess.shape)
        return found

    def _has_null_space(self, state: State, too_few: bool) -> bool:
        """Whether some smooth change of the fields and the unknowns leaves every residual as it is."""
        system, box = self._system, self.equations.box(state)
        if system.held and not system.unknowns:
            return False
        size = min(30 * len(box) ** 3, max(400 // system.outputs, 16))
        band, limit = (0.7, _NEARLY_NULL) if too_few else (0.4, _NULL)
        basis = Waves.over(box, size, self._ansatz.network.periodic, band)
        try:
            blocks, fields = self.equations.blocks(state, basis), self.equations.fields(state, basis)
        except FloatingPointError:
            return False
        above = np.vstack([block.matrix * (np.sqrt(block.shares) / block.norms)[:, None] for block in blocks])
        below = fields.matrix * np.sqrt(fields.shares / np.maximum((fields.matrix**2).sum(1), 1e-300))[:, None]
        of_unknowns = above[:, size * system.outputs :]
        of_unknowns /= np.maximum(norm(of_unknowns, axis=0), 1e-300) * np.sqrt(size)
        units = np.eye(above.shape[1])[size * system.outputs :] / np.sqrt(size)
        return least_ratio(above, np.vstack([below, units])) < limit


def is_zero(sizes: np.ndarray, errors: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Which fields are zero as far as can be told, from mean squares. Those are measured against what was expected."""
    return (sizes <= 1e-6 * expected) & (sizes <= 100 * errors)
