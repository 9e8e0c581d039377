"""Marching over the whole span again and again, until the error is small enough."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pinnion.train._geometry.points import Adaptive, Sobol
from pinnion.train._networks.ansatz import BOX, Ansatz
from pinnion.train._networks.networks import MLP
from pinnion.train._problems.initial import InitialValue
from pinnion.train._problems.periodic import periodic_conditions

from .attempt import Attempt, Trainer
from .budget import Reason
from .marching import SINES, March, Piece, Slab
from .setting import Setting

# For periodic slabs. A unit of the first layer that is sharp at one place on the circle is sharp at another too. Two
# layers cancel that only at their points, and later slabs inherit what lies between.
_DEEP = MLP(14, 4)
# Of initial conditions in a slab, since all that follows inherits their error. With more, a PDE's slab fits a kink in
# them at the expense of its equation.
_ODE_START_WEIGHT, _PDE_START_WEIGHT = 100, 10
_FIRST_TARGET = 1e-4  # for a slab of a PDE, so that the end is reached before the budget is spent on accuracy
_MOST_IDLE = 4  # sweeps in a row that gain little


class Sweeps:
    def __init__(self, setting: Setting, timed: InitialValue) -> None:
        self._setting, self._budget, self._timed = setting, setting.budget, timed
        self._is_ode = len(setting.problem.box) == 1

    def solve(self, start: Attempt | None) -> Attempt | None:
        """None if not even the first slab could be solved."""
        self._budget.trying(f"slabs of {self._setting.problem.coordinates[self._timed.axis]}")
        start = start if start and start.trainer.marching else None
        march = self._march(start and start.trainer.formulation.network)
        return self._afresh(march) if self._is_ode else self._refining(march, start)

    def _afresh(self, march: March) -> Attempt | None:
        """An ODE's slabs are cheap. If their errors grow too much on the way, it starts again with shorter ones."""
        aim, best = self._setting.aim, None
        target, most = aim / 30, math.inf
        while (found := march.sweep(target, most=most)[0]) and (best is None or found.error < best.error):
            gained, best = best is None or found.error < best.error / 3, found
            if not gained or best.shortfall or best.error < aim / 2 or self._budget.used > 0.3:
                break
            target *= max(aim / 10 / best.error, 0.03)
            most = 3 * len(best.slabs)  # so many more would mean that rounding sets their length
        return best and self._ended(best, "stalled")

    def _refining(self, march: March, start: Attempt | None) -> Attempt | None:
        budget, aim, axis = self._budget, self._setting.aim, self._timed.axis
        low, high = self._setting.plain.ansatz.cast(self._setting.problem.box[axis])
        pieces = []
        if start and start.slabs[0][BOX][axis, 0] == low:
            source, ends = start.trainer.formulation.ansatz, [(s, s[BOX][axis]) for s in start.slabs]
            pieces = [Piece(source, s, a, min(b, high), march.steps) for s, (a, b) in ends if a < high]
        (best, slabs), idle = march.sweep(max(aim / 3, _FIRST_TARGET), pieces), 0
        steps = march.steps
        while best and not best.shortfall and best.error > aim / 2 and idle < _MOST_IDLE:
            formulation, steps = march.trainer.formulation, steps * 3 // 2
            if idle > 2 and budget.used < 0.3 and (wider := self._setting.wider(formulation.network)):
                budget.trying(f"a network of width {wider.width}")
                march, steps = self._march(wider), march.steps
            if not (pieces := self._refinement(formulation.ansatz, slabs, steps)):
                break
            found, slabs = march.sweep(math.inf, pieces)
            if found is None or found.shortfall:
                break
            idle = 0 if found.error < best.error / 1.5 else idle + 1
            best = min(found, best, key=lambda attempt: attempt.error)
        return best and self._ended(best, "stalled" if idle == _MOST_IDLE else "steps" if budget.steps else "seconds")

    def _ended(self, best: Attempt, otherwise: Reason) -> Attempt:
        reason = "converged" if best.error <= self._setting.aim else self._budget.ended or otherwise
        return best if best.shortfall else dataclasses.replace(best, reason=reason)

    def _march(self, network: Any) -> March:
        """Periodic conditions are met by the network itself, if that is ours to choose."""
        setting, system = self._setting, self._timed.system
        periodic = {} if "network" in setting.options else periodic_conditions(system)
        is_deep = bool(periodic) and setting.is_gauss_newton
        default = dataclasses.replace(_DEEP if is_deep else MLP(), periodic=list(periodic))
        default = SINES if self._is_ode and setting.is_gauss_newton else default
        network = setting.options.get("network", network or default)
        if periodic and list(getattr(network, "periodic", ())) == list(periodic):
            system = system.without([region for regions in periodic.values() for region in regions])
        weight = _ODE_START_WEIGHT if self._is_ode else _PDE_START_WEIGHT
        weights = {term: weight for region in self._timed.starts for term in region.terms}
        points: Sobol | Adaptive | None = None
        if network is SINES:
            points = Sobol(3 * SINES.width)
        elif setting.is_gauss_newton:
            points = setting.points(network)
            points = dataclasses.replace(points, boundary=points.n // 4) if is_deep else points
        formulation = setting.formulation(system, network=network, weights=weights, points=points)
        return March(Trainer(formulation, setting.builder, self._timed), self._budget)

    def _refinement(self, source: Ansatz, slabs: Sequence[Slab], steps: int) -> list[Piece]:
        """Every slab trains on, and the worst are halved, as far as the budget reaches."""
        budget, worst = self._budget, max(slab.error for slab in slabs)
        left = 0.9 * budget.taken * (1 - budget.used) / max(budget.used, 1e-9)
        for halved in (worst / 3, worst, math.inf):
            pieces = []
            for slab in slabs:
                start, end = slab.state[BOX][self._timed.axis]
                ends = np.linspace(start, end, 2 + (slab.error >= halved))
                own = steps if slab.error > worst / 30 else steps // 2
                pieces += [Piece(source, slab.state, low, high, own) for low, high in itertools.pairwise(ends)]
            share = left / sum(piece.steps for piece in pieces)
            if share > (0.3 if halved == math.inf else 0.7):
                return [piece._replace(steps=int(piece.steps * (share if share < 2 else 1))) for piece in pieces]
        return []
