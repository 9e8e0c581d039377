"""One try at a problem: training a network for as long as that is worth it, and judging the result."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import shutil
import statistics
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pinnion import runtime
from pinnion.export.for_device import build_for_device
from pinnion.export.program.stages import Program
from pinnion.runtime import Model
from pinnion.runtime.support.processor import allowed_cores
from pinnion.train._arguments import count
from pinnion.train._estimating.estimate import Estimate, Estimator
from pinnion.train._optimisers.objective import POINTS, as_state
from pinnion.train._problems.initial import InitialValue

from .budget import Budget, Reason
from .program import Formulation

State = dict[str, np.ndarray]

FIELDS = "fields"  # the entry point of a solution's model that evaluates it
AIM, WRONG = 1e-6, 1e-3  # errors: that which `solve` aims for, and that of which it warns, with no `tolerance`
LOST = 0.03  # an error above this may be that of another branch, which more weights will not leave
HELD_OUT_POINTS = 2000


class ModelBuilder:
    """Builds programs for one device, each in a folder that lasts as long as its model."""

    def __init__(self, device: str, threads: int | None) -> None:
        self._device, self._threads = device, allowed_cores() if threads is None else count(threads, "`threads`")
        self.rows = 1024 if str(device).startswith("cpu") else 16384  # in one call of an evaluator

    def load(self, program: Program) -> Model:
        folder = tempfile.mkdtemp(prefix="pinnion-")
        try:
            path = build_for_device(program, Path(folder, "solution"), self._device)
            model = runtime.load(path, device=self._device, threads=self._threads)
        except BaseException:
            shutil.rmtree(folder)
            raise
        weakref.finalize(model, shutil.rmtree, folder, ignore_errors=True)
        return model


class Trainer:
    """A formulation, compiled. Its model trains one state after another."""

    def __init__(self, formulation: Formulation, builder: ModelBuilder, marching: InitialValue | None = None) -> None:
        self.formulation, self.builder, self.marching = formulation, builder, marching
        evaluating = {} if marching else formulation.entry(FIELDS, formulation.fields(), builder.rows)
        self.model = builder.load(formulation.program(formulation.training() | evaluating))
        self.untrained = self.model.state

    @functools.cached_property
    def estimator(self) -> Estimator:
        return Estimator(self.formulation.ansatz, self.formulation.given, self.marching)

    def losses(self, slabs: Sequence[Mapping[str, np.ndarray]]) -> dict[str, float]:
        """The loss and each term's, as means over `slabs`."""
        kept, found = self.model.state, []
        try:
            for state in slabs:
                self.model.set_state(state)
                found.append(self.model.call("losses"))
        finally:
            self.model.set_state(kept)
        return dict(zip(self.model.manifest.entries["step"].reports, np.mean(found, 0).tolist(), strict=True))

    def held_out(self, slabs: Sequence[State]) -> dict[str, float]:
        """The same at fresh points, for each term whose points were not given."""
        ansatz, drawn, random = self.formulation.ansatz, self.formulation.drawn, np.random.default_rng(2)
        most = max(len(points) for name, points in slabs[0].items() if name.startswith(POINTS))

        def fresh(state: State) -> State:
            state = dict(state)
            for region in drawn:
                n, box = len(state[POINTS + region.name]), ansatz.at(state).box_of(region)
                state |= as_state(region, *region.sample(random, n, box, gathered=True))
            return state

        found = self.losses([fresh(s) for s in slabs for _ in range(math.ceil(HELD_OUT_POINTS / most / len(slabs)))])
        return {term: found[term] for region in drawn for term in region.terms}


@dataclass(frozen=True)
class Attempt:
    trainer: Trainer
    slabs: Sequence[State]  # one, unless it marched
    estimate: Estimate  # of as much as was solved
    reason: Reason | None  # None if it was given up, and could go on
    shortfall: str = ""  # where and why a march ended early

    @property
    def error(self) -> float:
        return math.inf if self.shortfall else self.estimate.error


def better(first: Attempt, second: Attempt | None) -> Attempt:
    """By their errors; or, if both are lost, by their losses."""
    if second is None or min(first.error, second.error) < LOST:
        return second if second and second.error < first.error else first
    return min(first, second, key=lambda attempt: attempt.trainer.losses(attempt.slabs)["loss"])


def converged_loss(error: float) -> float:
    """The dimensionless loss at which to expect an error below this. For `AIM`, rounding in J'J soon slows progress."""
    return error**2 / 10


class Watch:
    """Decides when the last optimiser has done what it can. It looks at fixed steps, so a run is repeatable."""

    def __init__(self, first: int, patience: int, goal: float) -> None:
        self._first, self._patience, self.goal = first, patience, goal
        self.interval = self._patience // 10
        self._steps: list[int] = []
        self._losses: list[float] = []

    def __call__(self, step: int, loss: float) -> Reason | None:
        if step % self.interval or step <= self._first:
            return None
        self._steps.append(step)
        self._losses.append(loss)
        if loss < self.goal:
            return "converged"
        window = max(self._patience // 2, (step - self._first) // 8)
        if step - self._first < 4 * window:
            return None
        edges = [bisect.bisect_right(self._steps, step - n * window) for n in range(4, -1, -1)]
        *before, now = (statistics.median(self._losses[start:end]) for start, end in itertools.pairwise(edges))
        # A loss that has jumped is one whose points have just found something new to fit.
        return "stalled" if 0.95 * max(before) < now < 2 * min(before) else None

    def is_slow(self) -> bool:
        """Whether a few more doublings of the steps, each as good as the last, would still not reach the goal."""
        halfway, now = self._losses[(len(self._losses) - 1) // 2], self._losses[-1]
        return math.log(now / self.goal) > 3 * math.log(halfway / now)


def train(
    trainer: Trainer, state: State, budget: Budget, aim: float, patience: Sequence[tuple[int, float]] = ()
) -> Attempt:
    """From `state`, until the error is below `aim` or stays. At each of some steps it gives up above some error."""
    model, last, reason, estimate = trainer.model, trainer.formulation.phases[-1], None, None
    model.set_state(state)
    first, limits = max(last.first, model.steps), dict(patience)
    looks = {*limits, *(last.method._patience * 2**n for n in range(1, 20))}  # a large loss may hide a small error
    watch = Watch(first, last.method._patience, converged_loss(aim))
    with budget.running():
        while not (budget.ended or reason):
            pause = watch.interval - model.steps % watch.interval if budget.steps is None else budget.steps
            loss, estimate = budget.fit(model, pause), None
            reason = watch(model.steps, loss) if budget.steps is None else None
            if reason == "converged":
                estimate = trainer.estimator([model.state])
                if aim / 2 < estimate.error < max(WRONG, 100 * aim) and estimate.scatter < estimate.error / 2:
                    reason, watch.goal = None, loss * (aim / 4 / estimate.error) ** 2
            elif not reason and budget.steps is None and (taken := model.steps - first) in looks:
                if not (is_slow := watch.is_slow()) and taken < 2 * last.method._patience:
                    continue
                estimate = trainer.estimator([model.state])
                if estimate.error > max(limits.get(taken, math.inf), 0 if is_slow else LOST):
                    break
                reason = "converged" if estimate.error < aim / (10 if aim == AIM else 2) else None
    state = model.state
    return Attempt(trainer, [state], estimate or trainer.estimator([state]), reason or budget.ended)
