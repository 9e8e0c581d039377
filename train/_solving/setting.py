"""What every attempt of one `solve` has in common."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from pinnion.train._geometry.points import Adaptive
from pinnion.train._networks.kinds import count_weights
from pinnion.train._networks.networks import MLP
from pinnion.train._optimisers.gauss_newton import GaussNewton
from pinnion.train._problems.regions import System

from .attempt import AIM, LOST, WRONG, Attempt, ModelBuilder, State, Trainer, train
from .budget import Budget
from .program import Formulation

_MOST_WEIGHTS = 2500


class Setting:
    """No attempt overrides one of the `options`, which the user gave."""

    def __init__(
        self,
        problem: System,
        options: Mapping[str, Any],
        builder: ModelBuilder,
        budget: Budget,
        tolerance: float | None,
    ) -> None:
        self.problem, self.builder, self.budget, self.aim = problem, builder, budget, tolerance or AIM
        self.has_tolerance = tolerance is not None
        self.options = {name: value for name, value in options.items() if value is not None or name == "dtype"}
        self.plain = Formulation(problem, **options)
        self.is_gauss_newton = isinstance(self.plain.phases[-1].method, GaussNewton)
        self.is_free = budget.steps is None and self.is_gauss_newton
        # The error that is worth another attempt. In one coordinate those are cheap.
        rounding = 1e3 * np.finfo(self.plain.dtype).eps ** 0.9
        self._far = tolerance or max(AIM * (1 if len(problem.box) == 1 else 10), rounding)

    def falls_short(self, attempt: Attempt) -> bool:
        """And whether another attempt could help, as it cannot with noisy observations or too few conditions."""
        if attempt.estimate.lacks_conditions:
            return False
        is_noise = attempt.estimate.scatter > attempt.error / 2 and attempt.error < LOST
        return self.is_free and not self.budget.ended and attempt.error > self._far and not is_noise

    def attempt(self, trainer: Trainer, state: State, sooner: bool = False) -> Attempt:
        """`sooner` gives up early, for a problem that can march. A network of the user's choice gets longer."""
        if "network" in self.options:
            patience = [(steps, max(WRONG, self._far)) for steps in (200, 400, 800)]
        else:
            patience = [(50, LOST), (100, WRONG)] * sooner + [(steps, self._far) for steps in (200, 400, 800)]
        return train(trainer, state, self.budget, self.aim, patience * self.is_free)

    def formulation(self, problem: System, like: Attempt | None = None, **changes: Any) -> Formulation:
        """With its box and scales as state; and with the network of the attempt that it is `like`."""
        network = {"network": like.trainer.formulation.network} if like else {}
        weights = {"weights": {**changes.get("weights", {}), **self.options.get("weights", {})}}
        options: dict[str, Any] = network | changes | self.options | weights
        return Formulation(problem, **options, framed=True)

    def wider(self, network: Any) -> MLP | None:
        if "network" in self.options or not isinstance(network, MLP):
            return None
        wider = dataclasses.replace(network, width=network.width + 8)
        return wider if count_weights(wider, self.problem) <= _MOST_WEIGHTS else None

    def points(self, network: Any, least: int = 0) -> Adaptive:
        n = max(self.plain.default_points(count_weights(network, self.problem)).n, least)
        return Adaptive(n, boundary=n // 6)
