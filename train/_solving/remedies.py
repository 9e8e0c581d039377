"""What an expert would try, when one network falls short."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from pinnion.runtime.support.errors import NotFinite
from pinnion.train._geometry.points import Sobol
from pinnion.train._optimisers.objective import POINTS
from pinnion.train._problems.regions import System

from .attempt import LOST, Attempt, State, Trainer, better, train
from .carrying import WARM_DAMPING, carried, damped, placed, sizes_of
from .corners import disagreeing_corners, graded
from .program import Formulation
from .setting import Setting


class Remedies:
    """Each takes the best attempt so far, and gives another, or None if it does not apply."""

    def __init__(self, setting: Setting) -> None:
        self._setting, self._budget, self._box = setting, setting.budget, setting.problem.box

    def at_corners(self, best: Attempt) -> Attempt | None:
        setting = self._setting
        if "points" in setting.options or not setting.problem.is_box:
            return None
        if not (corners := disagreeing_corners(best.trainer, best.slabs[0])):
            return None
        places = " and ".join(f"({corner[0]:g}, {corner[1]:g})" for corner in corners)
        self._budget.trying(f"points gathered at {places}, where the conditions disagree")
        n = setting.points(best.trainer.formulation.network).n * (2 + len(corners)) // 2
        weights = {term: 10 for region in setting.problem.regions if region.role == "equation" for term in region.terms}
        own = self._trainer(best, points=Sobol(n, boundary=n // 8), weights=weights)
        return train(own, graded(own, corners), self._budget, setting.aim)

    def mend(self, best: Attempt) -> Attempt:
        """The best that all but `at_corners` can do."""
        if best.estimate.trivial or (best.estimate.undetermined and best.reason == "converged"):
            return best
        for remedy in (self._new_guesses, self._new_scales, self._continuation, self._another_start):
            if self._setting.falls_short(best) and (best.error > LOST or remedy == self._new_scales):
                try:
                    best = better(best, remedy(best))
                except NotFinite:
                    continue
        while self._setting.falls_short(best) and self._budget.used < 0.8:
            best, before = better(best, self._enlarged(best)), best
            if best is before or (before.error < LOST and best.error > before.error / 1.5):
                break
        return best

    def _trainer(self, like: Attempt, problem: System | None = None, **changes: Any) -> Trainer:
        formulation = self._setting.formulation(problem or like.trainer.formulation.problem, like, **changes)
        return Trainer(formulation, self._setting.builder)

    def _new_guesses(self, best: Attempt) -> Attempt | None:
        guesses, problem = best.estimate.corrected, copy.copy(self._setting.problem)
        changes = [np.abs(guesses[name]).max() / (np.abs(problem.unknowns[name]).max() or 1) for name in guesses]
        if all(0.1 < change < 10 for change in changes) or not np.isfinite(changes).all():
            return None
        self._budget.trying("new guesses for the unknowns")
        problem.unknowns = {name: np.asarray(guess) for name, guess in guesses.items()}
        own = self._trainer(best, problem)
        return self._setting.attempt(own, own.untrained)

    def _new_scales(self, best: Attempt) -> Attempt | None:
        ansatz, state = best.trainer.formulation.ansatz, best.slabs[0]
        offset, amplitude = sizes_of(best.trainer, state)
        was = ansatz.at(state).scales.amplitude
        amplitude = np.clip(amplitude, 1e-4 * was, None)
        if not (ansatz.scaling and ansatz.network.is_adjustable) or np.all(np.abs(np.log10(amplitude / was)) < 1):
            return None
        self._budget.trying("new scales")
        own = self._trainer(best)
        return self._setting.attempt(own, carried(own, ansatz, state, self._box, (offset, amplitude)))

    def _continuation(self, best: Attempt) -> Attempt | None:
        """On a small domain a problem is nearly linear, and its layers are thick. The domain grows by degrees."""
        if best.trainer.formulation.given or not self._setting.problem.is_box:
            return None
        self._budget.trying("continuation from a smaller domain")
        own, low = self._trainer(best), self._box[:, :1]
        state = own.untrained
        with self._budget.running():
            for share in np.geomspace(1 / 64, 1 / 2, 6):
                own.model.set_state(_resized(own, state, low + share * (self._box - low)))
                self._budget.fit(own.model, 20)
                state = own.model.state
        return self._setting.attempt(own, _resized(own, state, self._box))

    def _another_start(self, best: Attempt) -> Attempt | None:
        self._budget.trying("another start")
        old, options = best.trainer.formulation, self._setting.options
        changes: dict[str, Any] = {"network": old.network, "seed": options.get("seed", 0) + 1}
        other = Formulation(old.problem, **options | changes)
        state = best.trainer.untrained | {name: other.state[name] for name in other.ansatz.trained}
        return self._setting.attempt(best.trainer, state)

    def _enlarged(self, best: Attempt) -> Attempt | None:
        """More points if it fits those that it has and not others, or else a wider network."""
        formulation, state = best.trainer.formulation, best.slabs[0]
        losses, network = best.trainer.losses([state]), formulation.network
        is_free = "points" not in self._setting.options and bool(formulation.drawn)
        least = len(state[POINTS + formulation.drawn[0].name]) if is_free else 0
        if is_free and least < 8192 and max(best.trainer.held_out([state]).values()) > 10 * losses["loss"]:
            self._budget.trying("more points")
            least *= 2
        elif (network := self._setting.wider(network)) is not None:
            self._budget.trying(f"a network of width {network.width}")
        else:
            return None
        own = self._trainer(best, network=network, points=self._setting.points(network, least))
        return self._setting.attempt(own, carried(own, formulation.ansatz, state, self._box))


def _resized(trainer: Trainer, state: State, box: np.ndarray) -> State:
    """The same weights, stretched over `box`, with the scales that the problem suggests there."""
    weights = {name: state[name] for name in trainer.formulation.ansatz.trained}
    return placed(trainer, box) | weights | damped(trainer, WARM_DAMPING)
