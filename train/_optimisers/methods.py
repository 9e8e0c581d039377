"""What an optimiser must give to be part of a training step, and Optax's transformations as one."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from pinnion.export.program.stages import LOSSES, Arrays, Stage, StageCall
from pinnion.export.program.trees import NamedTree
from pinnion.runtime.format.slots import OPTIMIZER

from .objective import Objective

SUMS = "sums"  # value: the loss, and then each term's
RATE = OPTIMIZER + "rate"  # state: a factor on the updates of Optax optimisers


@dataclass(frozen=True)
class Plan:
    """One step of an optimiser. Its last stage gives `LOSSES`, for the weights that the step began with.

    If its first stage is split, that one gives the same numbers as `SUMS`.
    """

    state: dict[str, np.ndarray]
    stages: Sequence[Stage]
    loops: bool = False  # whether a step is so short that several should share a call
    note: str = ""  # what the user should know before it starts


class Method(abc.ABC):
    """An optimiser."""

    _stochastic = False  # whether it is meant for points that change at every step
    _pooled = False  # see `Objective`
    _tile = 128  # the most points in a tile on a CPU
    _patience = 2000  # how many steps without progress end `solve`
    _adapt_every = 100
    _to_save_memory = "Use a smaller network, or Adam: optimizer=optax.adam(1e-3)"

    def _least_numbers(self, weights: int, residuals: int) -> int:
        """A floor on how many numbers a build holds for it, beyond the weights and the points."""
        return 0

    @abc.abstractmethod
    def _plan(self, objective: Objective, prefix: str) -> Plan:
        """`prefix` begins the names of its state."""


@dataclass(frozen=True)
class Optax(Method):
    transformation: Any

    _stochastic = True

    def _plan(self, objective: Objective, prefix: str) -> Plan:
        import optax  # slow to import

        ansatz = objective.ansatz
        with jax.enable_x64(ansatz.dtype == np.float64):
            own = NamedTree(jax.jit(self.transformation.init)(ansatz.variables(ansatz.state)), prefix.rstrip("/"))

        def gradient(call: StageCall) -> tuple[Arrays, Arrays]:
            losses, slopes = objective.value_and_gradient(call, ansatz.variables(call.state))
            return {SUMS: losses} | {f"gradient/{name}": slope for name, slope in slopes.items()}, {}

        def update(call: StageCall) -> tuple[Arrays, Arrays]:
            variables, losses = ansatz.variables(call.state), call.values[SUMS]
            slopes = {name: call.values[f"gradient/{name}"] for name in variables}
            changes, moved = optax.with_extra_args_support(self.transformation).update(
                slopes,
                own.unflatten(call.state),
                variables,
                value=losses[0],
                grad=slopes,
                value_fn=lambda variables: objective.value(call, variables, shared=False)[0],
            )
            variables = {name: (v + call.state[RATE] * changes[name]).astype(v.dtype) for name, v in variables.items()}
            return {LOSSES: losses}, ansatz.stored(variables) | own.flatten(moved)

        stages = [Stage("gradient", gradient, "split"), Stage("update", update)]
        return Plan(own.initial | {RATE: np.ones((), ansatz.dtype)}, stages, loops=True)
