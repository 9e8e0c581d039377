"""What to try next, when an attempt falls short: what an expert would."""

from __future__ import annotations

import copy
import dataclasses
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from pinnion.runtime import PinnionError
from pinnion.runtime.support.errors import NotFinite
from pinnion.train._geometry.points import Adaptive, Sobol
from pinnion.train._networks.ansatz import BOX
from pinnion.train._networks.networks import MLP, count_weights
from pinnion.train._optimisers.gauss_newton import GaussNewton
from pinnion.train._optimisers.objective import POINTS
from pinnion.train._problems.initial import InitialValue, find_time, initial_value
from pinnion.train._problems.periodic import periodic_conditions
from pinnion.train._problems.regions import System

from .attempt import AIM, WRONG, Attempt, ModelBuilder, State, Trainer, train
from .budget import Budget
from .carrying import WARM_DAMPING, carried, damped, placed, sizes_of
from .marching import SINES, March, Piece, Slab
from .program import Formulation

_LOST = 0.03  # an error above this may be that of another branch, which more weights will not leave
_MOST_WEIGHTS = 2500
_START_WEIGHT = 100  # of initial conditions in a slab, since all that follows inherits their error


class Strategy:
    """It never overrides an option that the user gave."""

    def __init__(
        self,
        problem: System,
        options: Mapping[str, Any],
        builder: ModelBuilder,
        budget: Budget,
        tolerance: float | None,
    ) -> None:
        self._problem, self._builder, self._budget = problem, builder, budget
        self._options = {name: value for name, value in options.items() if value is not None or name == "dtype"}
        self.plain = Formulation(problem, **options)
        self._aim = tolerance or AIM
        # The error that is worth another attempt. In one coordinate those are cheap.
        rounding = 1e3 * np.finfo(self.plain.ansatz.dtype).eps ** 0.9
        self._far = tolerance or max(AIM * (1 if len(problem.box) == 1 else 10), rounding)
        self._is_free = budget.steps is None and isinstance(self.plain.phases[-1].method, GaussNewton)

    def solve(self, march: InitialValue | bool | None, start: Attempt | None) -> Attempt:
        timed = find_time(self._problem) if march is None and not self.plain.given else None
        if isinstance(march, InitialValue) or (start and start.trainer.marching and timed):
            if (found := self._march(march or timed, start)) is None:
                raise PinnionError("The first slab could not be solved. Check the problem, or give it more time or steps.")
            return found
        trainer = Trainer(self.plain if start is None else self._formulation(self._problem, start), self._builder)
        state = trainer.untrained
        if start is not None:
            state = carried(trainer, start.trainer.formulation.ansatz, start.slabs[0], self._problem.box)
        best = self._train(trainer, state, sooner=timed is not None)
        if self._falls_short(best) and timed is not None:
            found = self._march(timed, None)
            best = found if found and (found.error < best.error or best.error > _LOST) else best
        elif self._falls_short(best):
            best = self._mend(best)
        if best.reason is None:
            best = train(best.trainer, best.slabs[0], self._budget, self._aim)
        return best

    def _falls_short(self, attempt: Attempt) -> bool:
        """And whether another attempt could help, as it cannot with noisy observations."""
        is_noise = attempt.estimate.scatter > attempt.error / 2 and attempt.error < _LOST
        return self._is_free and not self._budget.ended and attempt.error > self._far and not is_noise

    def _train(self, trainer: Trainer, state: State, sooner: bool = False) -> Attempt:
        """`sooner` gives up early, for a problem that can march. A network of the user's choice gets longer."""
        if "network" in self._options:
            patience = [(steps, max(WRONG, self._far)) for steps in (200, 400, 800)]
        else:
            patience = [(50, _LOST), (100, WRONG)] * sooner + [(steps, self._far) for steps in (200, 400, 800)]
        return train(trainer, state, self._budget, self._aim, patience * self._is_free)

    def _formulation(self, problem: System, like: Attempt | None = None, **changes: Any) -> Formulation:
        network = {"network": like.trainer.formulation.network} if like else {}
        return Formulation(problem, **{**network, **self._options, **changes, "framed": True})

    # Marching

    def _march(self, timed: Any, start: Attempt | None) -> Attempt | None:
        budget, (low, high) = self._budget, self._problem.box[timed.axis]
        budget.trying(f"slabs of {self._problem.coordinates[timed.axis]}")
        march = self._marcher(timed, start.trainer.formulation.network if start and start.trainer.marching else None)
        if len(self._problem.box) == 1:
            target, best = self._aim / 30, None
            while (found := march.sweep(target)[0]) and (best is None or found.error < best.error):
                gained, best = best is None or found.error < best.error / 2, found
                if not gained or best.shortfall or best.error < self._aim / 2 or budget.used > 0.45:
                    break
                target *= max(self._aim / 10 / best.error, 1e-3)
            return best and self._ended(best)
        pieces = [
            Piece(start.trainer.formulation.ansatz, state, first, min(last, high), march.steps)
            for state in (start.slabs if start and start.trainer.marching else [])
            for first, last in [state[BOX][timed.axis]]
            if first < high and start.slabs[0][BOX][timed.axis, 0] == low
        ]
        best, slabs = march.sweep(max(self._aim / 3, TARGET), pieces)
        idle = 0
        while best and not best.shortfall and best.error > self._aim / 2 and idle < 4:
            source, steps = march.trainer.formulation.ansatz, budget.taken
            if idle > 1 and budget.used < 0.3 and (wider := self._wider(march.trainer.formulation)):
                budget.trying(f"a network of width {wider.width}")
                march = self._marcher(timed, wider)
            if not (pieces := self._refinement(source, slabs, timed.axis, march.steps)):
                break
            found, slabs = march.sweep(math.inf, pieces)
            if os.environ.get("M"): print("PASS", found and found.error, len(slabs), budget.seconds, budget.taken - steps)
            if found is None or found.shortfall:
                break
            idle = 0 if found.error < best.error / 1.5 else idle + 1
            best = min(found, best, key=lambda attempt: attempt.error)
        return best and self._ended(best, "stalled" if idle == 4 else "seconds" if budget.steps is None else "steps")

    def _ended(self, best: Attempt, otherwise: Any = "stalled") -> Attempt:
        if best.shortfall:
            return best
        return dataclasses.replace(best, reason="converged" if best.error <= self._aim else self._budget.ended or otherwise)

    def _marcher(self, timed: InitialValue, network: Any) -> March:
        system, is_ode = timed.system, len(self._problem.box) == 1
        periodic = {} if "network" in self._options else periodic_conditions(system)
        default = SINES if is_ode else MLP(periodic=list(periodic))
        network = self._options.get("network", network or default)
        if periodic and list(getattr(network, "periodic", ())) == list(periodic):
            system = system.without([region for regions in periodic.values() for region in regions])
        weights = {term: _START_WEIGHT for region in timed.starts for term in region.terms}
        changes = {"network": network, "weights": weights | self._options.get("weights", {})}
        if "points" not in self._options and isinstance(self.plain.phases[-1].method, GaussNewton):
            changes["points"] = Sobol(3 * SINES.width) if is_ode and network is default else self._points(network)
        return March(Trainer(self._formulation(system, **changes), self._builder, timed), self._budget)

    def _refinement(self, source: Any, slabs: Sequence[Slab], axis: int, steps: int) -> list[Piece]:
        """Every slab trains on, and the worst are halved, as far as the budget reaches."""
        budget, worst = self._budget, max(slab.error for slab in slabs)
        left = 0.9 * budget.taken * (1 - budget.used) / budget.used
        for halved in (worst / 3, worst, math.inf):
            pieces = []
            for slab in slabs:
                ends = np.linspace(*slab.state[BOX][axis], 2 + (slab.error >= halved))
                own = steps if slab.error > worst / 30 else steps // 3
                pieces += [Piece(source, slab.state, *pair, own) for pair in zip(ends, ends[1:], strict=False)]
            share = left / sum(piece.steps for piece in pieces)
            if share > (0.3 if halved == math.inf else 0.7):
                return [p._replace(steps=int(p.steps * (share if share < 2 else 1))) for p in pieces]
        return []

    # One network

    def _mend(self, best: Attempt) -> Attempt:
        if best.estimate.trivial or (best.estimate.undetermined and best.reason == "converged"):
            return best
        trainer = None
        for remedy in (self._new_guesses, self._new_scales, self._continuation, self._another_start):
            if self._falls_short(best) and (best.error > _LOST or remedy == self._new_scales):
                try:
                    found = remedy(best, lambda: trainer or self._retrainer(best))
                except NotFinite:
                    continue
                if found is not None:
                    trainer, best = found.trainer, _better(best, found)
        while self._falls_short(best) and self._budget.used < 0.8 and (found := self._enlarged(best)):
            best, before = _better(best, found), best
            if best is before or (before.error < _LOST and best.error > before.error / 1.5):
                break
        return best

    def _retrainer(self, like: Attempt, problem: System | None = None, **changes: Any) -> Trainer:
        formulation = like.trainer.formulation
        return Trainer(self._formulation(problem or formulation.problem, like, **changes), self._builder)

    def _new_guesses(self, best: Attempt, trainer: Callable[[], Trainer]) -> Attempt | None:
        guesses, problem = best.estimate.corrected, copy.copy(self._problem)
        changes = [np.abs(guesses[name]).max() / (np.abs(problem.unknowns[name]).max() or 1) for name in guesses]
        if all(0.1 < change < 10 for change in changes) or not np.isfinite(changes).all():
            return None
        self._budget.trying("new guesses for the unknowns")
        problem.unknowns = {name: np.asarray(guess) for name, guess in guesses.items()}
        own = self._retrainer(best, problem)
        return self._train(own, own.untrained)

    def _new_scales(self, best: Attempt, trainer: Callable[[], Trainer]) -> Attempt | None:
        ansatz, state = best.trainer.formulation.ansatz, best.slabs[0]
        offset, amplitude = sizes_of(best.trainer, state)
        was = ansatz.at(state).scales.amplitude
        amplitude = np.clip(amplitude, 1e-4 * was, None)
        if not (ansatz.scaling and ansatz.network.is_adjustable) or np.all(np.abs(np.log10(amplitude / was)) < 1):
            return None
        self._budget.trying("new scales")
        own = trainer()
        return self._train(own, carried(own, ansatz, state, self._problem.box, (offset, amplitude)))

    def _continuation(self, best: Attempt, trainer: Callable[[], Trainer]) -> Attempt | None:
        """On a small domain a problem is nearly linear, and its layers are thick. The domain grows by degrees."""
        if best.trainer.formulation.given:
            return None
        self._budget.trying("continuation from a smaller domain")
        own, box = trainer(), self._problem.box
        state = own.untrained
        with self._budget.running():
            for share in np.geomspace(1 / 64, 1 / 2, 6):
                own.model.set_state(_resized(own, state, box[:, :1] + share * (box - box[:, :1])))
                self._budget.fit(own.model, 20)
                state = own.model.state
        return self._train(own, _resized(own, state, box))

    def _another_start(self, best: Attempt, trainer: Callable[[], Trainer]) -> Attempt | None:
        self._budget.trying("another start")
        own = trainer()
        other = self._formulation(own.formulation.problem, best, seed=int(self._options.get("seed", 0)) + 1)
        return self._train(own, own.untrained | {name: other.state[name] for name in other.ansatz.trained})

    def _enlarged(self, best: Attempt) -> Attempt | None:
        """More points if it fits those that it has and not others, or else a wider network."""
        formulation, state = best.trainer.formulation, best.slabs[0]
        losses, network = best.trainer.losses([state]), formulation.network
        is_free = "points" not in self._options and bool(formulation.drawn)
        least = len(state[POINTS + formulation.drawn[0].name]) if is_free else 0
        if is_free and least < 8192 and max(best.trainer.held_out([state]).values()) > 10 * losses["loss"]:
            self._budget.trying("more points")
            least *= 2
        elif (network := self._wider(formulation)) is not None:
            self._budget.trying(f"a network of width {network.width}")
        else:
            return None
        points = {"points": self._points(network, least)} if is_free else {}
        own = self._retrainer(best, network=network, **points)
        return self._train(own, carried(own, formulation.ansatz, state, self._problem.box))

    def _wider(self, formulation: Formulation) -> MLP | None:
        if "network" in self._options or not isinstance(formulation.network, MLP):
            return None
        wider = dataclasses.replace(formulation.network, width=formulation.network.width + 8)
        return wider if count_weights(wider, self._problem) <= _MOST_WEIGHTS else None

    def _points(self, network: Any, least: int = 0) -> Adaptive:
        n = max(self.plain.default_points(count_weights(network, self._problem)).n, least)
        return Adaptive(n, boundary=n // 6)


def _resized(trainer: Trainer, state: State, box: np.ndarray) -> State:
    """The same weights, stretched over `box`, with the scales that the problem suggests there."""
    weights = {name: state[name] for name in trainer.formulation.ansatz.trained}
    return placed(trainer, box) | weights | damped(trainer, WARM_DAMPING)


def _better(first: Attempt, second: Attempt) -> Attempt:
    """By their errors; or, if both are lost, by their losses."""
    if min(first.error, second.error) < _LOST:
        return min(first, second, key=lambda attempt: attempt.error)
    return min(first, second, key=lambda attempt: attempt.trainer.losses(attempt.slabs)["loss"])


TARGET = float(os.environ.get("TARGET", 1e-4))
