"""Solving an initial-value problem in slabs of time, whose lengths adapt as an ODE solver's steps do."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pinnion.export.program.jaxprs import quick_options
from pinnion.runtime.format.manifest import STEP
from pinnion.runtime.support.errors import NotFinite
from pinnion.train._estimating.correction import Correction, passed_on, relative
from pinnion.train._estimating.estimate import is_zero
from pinnion.train._networks.ansatz import BOX, NETWORK, Ansatz
from pinnion.train._networks.networks import MLP
from pinnion.train._optimisers.objective import POINTS

from .attempt import WRONG, Attempt, State, Trainer
from .budget import Budget, Reason
from .carrying import carried, damped, placed, sizes_of

SINES = MLP(32, 1, jnp.sin)  # for the slabs of an ODE

_SANE = 0.03  # the largest error of its own with which a slab may stand
_FLOOR = 1e-3  # a field is scaled as no smaller than this share of the most that it has been


class Piece(NamedTuple):
    """A slab to train again, or a part of one."""

    source: Ansatz
    state: State
    low: float
    high: float
    steps: int


class Slab(NamedTuple):
    state: State
    correction: Correction
    error: float  # what it adds to the relative error: by its end, or by its share of the span
    sizes: np.ndarray  # the mean squares that its fields are measured against
    zero: np.ndarray  # which of them are zero


class March:
    def __init__(self, trainer: Trainer, budget: Budget) -> None:
        assert trainer.marching is not None
        self.trainer, self._budget, self._axis = trainer, budget, trainer.marching.axis
        formulation = trainer.formulation
        self._ansatz, self._system = formulation.ansatz, formulation.problem
        self._equations = trainer.estimator.equations
        self._is_ode = len(self._system.box) == 1
        last = formulation.phases[-1]
        self._first, self.steps = last.first, last.method._patience * (3 if self._is_ode else 6) // 10
        handover = functools.partial(formulation.handover, trainer.marching)
        self._handover = jax.jit(handover, compiler_options=quick_options())
        self._not_finite = False

    def sweep(
        self, target: float, pieces: Sequence[Piece] = (), most: float = math.inf
    ) -> tuple[Attempt | None, list[Slab]]:
        """Trains the `pieces` again, and goes on in new slabs, up to `most`, each with an error of about `target`."""
        (now, end), slabs = self._system.box[self._axis], list[Slab]()
        with self._budget.running():
            for piece in pieces:
                if (slab := self._again(piece, slabs)) is None:
                    break
                slabs, now = [*slabs, slab], piece.high
            length = np.ptp(slabs[-1].state[BOX][self._axis]) if slabs else (end - now) / 8
            while now < end and not self._budget.ended and len(slabs) < most:
                # As the budget runs out, reaching the end matters more than being accurate.
                eased = min(target * 10 ** max(0, 15 * (self._budget.used - 0.5)), max(target, _SANE / 10))
                if (found := self._advance(slabs, now, length, eased)) is None:
                    break
                slab, length = found
                if slabs and min(slab.error, slabs[-1].error) > eased:  # no length reaches it, as in float32
                    target = min(slab.error, slabs[-1].error)
                slabs.append(slab)
                now = float(slab.state[BOX][self._axis, 1])
                now = end if now == self._ansatz.cast(end) else now
        return self._conclude(slabs, now), slabs

    def _again(self, piece: Piece, slabs: list[Slab]) -> Slab | None:
        """The best of several moments in its training, since its error rises and falls as its points move."""
        state = carried(self.trainer, piece.source, piece.state, self._box(piece.low, piece.high))
        rounds, found = max(piece.steps // self.steps, 1), list[Slab]()
        while len(found) < rounds and not (found and self._budget.ended):
            if not (slab := self._train([state | {STEP: np.asarray(self._first)}], slabs, piece.steps // rounds)):
                break
            found, state = [*found, slab], slab.state
        return min(found, key=lambda slab: slab.error, default=None)

    def _advance(self, slabs: list[Slab], now: float, length: float, target: float) -> tuple[Slab, float] | None:
        """The next slab, and a length for the one after. None if no length will do."""
        start, end = self._system.box[self._axis]
        power, growth, failed = 1 / 8 if self._is_ode else 1 / 4, 2.0, list[Slab | None]()
        shortest = max(
            300 * np.finfo(self._ansatz.dtype).eps * abs(now), (end - start) * (1e-30 if self._is_ode else 1e-4)
        )
        while length > shortest and not self._budget.ended:
            length = end - now if length > 0.8 * (end - now) else min(length, (end - now) / 2)
            box = self._box(now, end if length == end - now else now + length)
            # The first slab has nothing to set out from, and a shorter one has the same initial values to learn.
            steps = self.steps * (1 if slabs or self._is_ode else 1 + failed.count(None))
            slab = self._train(list(self._starts(box, slabs, failed)), slabs, steps, target)
            error = slab.error if slab else math.inf
            factor = 0.9 * (target / max(error, 1e-300)) ** power
            if slab and error <= target:
                return slab, length * float(np.clip(factor, 1.05, growth))
            # At a corner where the data disagree, or at the limit of rounding, a shorter slab is no better.
            earlier = failed[-1 - self._is_ode] if len(failed) > self._is_ode else None
            if earlier and earlier.error < min(_SANE, 1.5 * error) and error < 10 * earlier.error:
                return earlier, 1.5 * float(np.ptp(earlier.state[BOX][self._axis]))
            failed.append(slab)
            length, growth = length * float(np.clip(factor, 0.25, 0.7 if self._is_ode else 0.5)), 1.05
        return None

    def _box(self, low: float, high: float) -> np.ndarray:
        return np.where(np.arange(len(self._system.box))[:, None] == self._axis, [low, high], self._system.box)

    def _starts(self, box: np.ndarray, slabs: list[Slab], failed: Sequence[Slab | None]) -> Iterator[State]:
        """The states from which a new slab may set out."""
        guide = next((slab for slab in [*failed[-1:], *slabs[-1:]] if slab and slab.error < _SANE), None)
        sizes = guide and self._sizes(guide, box)
        if self._is_ode:
            yield self._afresh(placed(self.trainer, box, sizes))
            return
        if not slabs or failed:
            yield placed(self.trainer, box, sizes)
        if failed and failed[-1] and failed[-1].error < _SANE:
            yield carried(self.trainer, self._ansatz, failed[-1].state, box, sizes)
        elif slabs:  # as the last slab, which suits a travelling wave; and as its end, which suits a slow change
            before = slabs[-1].state
            low, high = before[BOX][self._axis]
            for seen in [before[BOX], self._box(high - (high - low) / 4, high + (high - low) / 4)]:
                yield carried(self.trainer, self._ansatz, before, box, sizes, seen)

    def _afresh(self, state: State) -> State:
        """An ODE's slab starts constant, where only the last layer counts: the first steps are Newton's method."""
        if self.trainer.formulation.network is not SINES:
            return state
        # A Fourier series whose period is longer than the slab converges on it as fast as polynomials do.
        turns, phases = np.divmod(np.arange(SINES.width), 2)
        weights = {name: 0 * array for name, array in self._ansatz.network.weights.items()}
        lowest = np.pi / 1.6 / self._equations.linearised.order
        weights |= {"layer_0/kernel": lowest * (turns[None] + 1), "layer_0/bias": np.pi / 2 * phases}
        # Its points gather at the ends, where a fit is freest.
        (low, high), name = state[BOX][0], POINTS + self._equations.inside.name
        points = low + (high - low) * np.sin(np.pi / 2 * (state[name] - low) / (high - low)) ** 2
        return state | {NETWORK + k: w for k, w in weights.items()} | {name: points} | damped(self.trainer, 1e-13)

    def _sizes(self, guide: Slab, box: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """An offset and an amplitude for a slab on `box`, from the one before it or from a longer one."""
        offset, amplitude = sizes_of(self.trainer, guide.state)
        if self._is_ode:
            offset = sizes_of(self.trainer, guide.state, box[:, :1].T)[0]
            amplitude = amplitude * np.ptp(box) / np.ptp(guide.state[BOX])
        parts = 1 + self._system.is_complex
        size = np.repeat(np.sqrt(guide.sizes), parts)
        return offset, np.where(np.repeat(guide.zero, parts), size, np.clip(amplitude, _FLOOR * size, 4 * size))

    def _train(self, starts: Sequence[State], slabs: list[Slab], steps: int, target: float = math.inf) -> Slab | None:
        """From the best of the `starts`. None if it plainly misses the `target`."""
        model, budget, last = self.trainer.model, self._budget, slabs[-1] if slabs else None
        (low, high), name = starts[0][BOX][self._axis], self._system.coordinates[self._axis]
        budget.place = f"{name} = {low:.6g} of {self._system.box[self._axis, 1]:.6g}, slab {len(slabs) + 1}"
        interval, raced = max(self.steps // (10 if self._is_ode else 6), 1), []
        try:
            for state in starts:
                model.set_state(self._joined(state, last))
                loss = budget.fit(model, self._first - model.steps + interval)
                raced.append((loss, model.state if len(starts) > 1 else {}))
            loss, state = min(raced, key=lambda pair: pair[0])
            model.set_state(state)
            for taken in range(interval, steps, interval):
                before, loss = loss, budget.fit(model, interval)
                is_settled = before < 3 * loss and not target**2 / 100 < loss < (1000 * target) ** 2
                if (self._is_ode and is_settled) or (2 * taken >= steps and loss > (100 * target) ** 2):
                    break
            self._not_finite = False
        except NotFinite:
            self._not_finite = True
            return None
        if loss > _SANE**2 or (budget.ended and target < math.inf and loss > target**2):
            return None
        state = model.state
        if (correction := self.trainer.estimator.correct(state, last.correction if last else None)) is None:
            return None
        expected = self.trainer.estimator.expected(correction)
        zero = is_zero(correction.sizes, correction.own_errors, expected)
        largest = np.max([slab.correction.sizes * ~slab.zero for slab in slabs] or [0 * expected], 0)
        sizes = np.where(zero, expected, np.maximum(correction.sizes, _FLOOR**2 * largest))
        share = (high - low) / np.ptp(self._system.box[self._axis])
        error = relative(np.maximum(passed_on(self._equations, correction), share * correction.own_errors), sizes)
        return Slab(state, correction, error, sizes, zero)

    def _joined(self, state: State, before: Slab | None) -> State:
        """With its start at the end of the slab `before` it."""
        assert self.trainer.marching is not None
        state, guide = dict(state), before.state if before else state
        # Half of the points at the start go where the equations' points have found something sharp.
        inside = guide[POINTS + self._equations.inside.name]
        for region in (region for region in self.trainer.marching.starts if region.part is self._equations.inside.part):
            x, box = state[POINTS + region.name], self._ansatz.at(state).box_of(region)
            moved = np.clip(inside[len(inside) - min(len(x), len(inside)) // 2 :], *box.T)
            state[POINTS + region.name] = np.vstack([x[: len(x) - len(moved)], moved])
        if before is None:
            return state
        with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
            cast = {name: self._ansatz.cast(np.asarray(array)) for name, array in state.items()}
            return state | jax.device_get(self._handover(before.state, cast))

    def _conclude(self, slabs: list[Slab], now: float) -> Attempt | None:
        name, (start, end) = self._system.coordinates[self._axis], self._system.box[self._axis]
        reason: Reason = self._budget.ended or "stalled"
        shortfall = "" if now >= end else f"It has come only as far as {name} = {now:.6g}."
        if shortfall and not self._budget.ended and slabs:
            grown = relative(slabs[-1].sizes, slabs[len(slabs) // 2].sizes) > 100
            cause = "the equation or its derivative is not finite" if self._not_finite else "no slab is short enough"
            reason, shortfall = "blowup", f"The solution cannot go past {name} = {now:.6g}, where {cause}."
            shortfall = f"The solution blows up at {name} = {now:.6g}: it grows without bound." if grown else shortfall
            # Once errors have swamped the solution, later estimates mean nothing. At a true blow-up that is very late.
            errors = [relative(slab.correction.errors, slab.sizes) for slab in slabs]
            sound = next((i for i, error in enumerate(errors) if not error < _SANE), len(slabs))
            if sound < len(slabs) and now - slabs[sound].state[BOX][self._axis, 1] > _SANE * (now - start):
                shortfall = f"The problem magnifies errors until they swamp the solution, before {name} = {now:.6g}."
            del slabs[1 + max((i for i in range(sound) if errors[i] < WRONG / 10), default=0) :]
        if not slabs:
            return None
        estimate = self.trainer.estimator.gather([slab.correction for slab in slabs])
        return Attempt(self.trainer, [slab.state for slab in slabs], estimate, reason, shortfall)
