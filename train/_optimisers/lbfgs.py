"""Limited-memory BFGS."""

from __future__ import annotations

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from pinnion.export.program.stages import LOSSES, Arrays, Stage, StageCall
from pinnion.runtime.support.memory import STATE_COPIES
from pinnion.train._arguments import keep_count

from .methods import SUMS, Method, Plan
from .objective import Objective


@dataclass(frozen=True)
class LBFGS(Method):
    """L-BFGS over the last `history` steps. For networks too large for `GaussNewton`, usually after Adam.

    Each step tries one length. If the loss does not fall enough the weights stay, and the next step tries a shorter
    one. So a step has no loop of its own, and all its work is shared among threads and ranks.
    """

    history: int = 50

    _patience = 500
    _to_save_memory = "Use a shorter history, or a smaller network"

    def __post_init__(self) -> None:
        keep_count(self, "history", "The history of L-BFGS")

    def _least_numbers(self, weights: int, residuals: int) -> int:
        return STATE_COPIES * 2 * self.history * weights

    def _plan(self, objective: Objective, prefix: str) -> Plan:
        ansatz = objective.ansatz
        size, dtype = ansatz.size, ansatz.dtype
        first = {
            "moves": np.zeros((self.history, size), dtype),  # newest first
            "changes": np.zeros((self.history, size), dtype),  # of the gradient, over each move
            "move": np.zeros(size, dtype),  # the last step's, whose change is not yet known
            "slope": np.zeros(size, dtype),
            "loss": np.zeros((), dtype),  # where the last step ended
            "length": np.ones((), dtype),
        }

        def gradient(call: StageCall) -> tuple[Arrays, Arrays]:
            losses, slopes = objective.value_and_gradient(call, ansatz.variables(call.state))
            return {SUMS: losses, "slope": ansatz.flatten(slopes)}, {}

        def propose(call: StageCall) -> tuple[Arrays, Arrays]:
            own, slope = {name: call.state[prefix + name] for name in first}, call.values["slope"]
            newest = {"moves": own["move"], "changes": slope - own["slope"]}
            # If the points or the terms' weights have changed, so has the loss, and the pair says nothing of it.
            same = jnp.abs(call.values[SUMS][0] - own["loss"]) <= 1e-3 * own["loss"]
            curved = same & (jnp.sum(newest["moves"] * newest["changes"]) > 0)
            kept = {k: jnp.where(curved, jnp.concatenate([v[None], own[k][:-1]]), own[k]) for k, v in newest.items()}
            step = -own["length"] * _inverse_hessian_times(slope, kept["moves"], kept["changes"])
            return {"step": step}, {prefix + name: value for name, value in (kept | {"slope": slope}).items()}

        def attempt(call: StageCall) -> tuple[Arrays, Arrays]:
            flat = ansatz.flatten(ansatz.variables(call.state)) + call.values["step"]
            return {"attempt": objective.value(call, ansatz.unflatten(flat))}, {}

        def accept(call: StageCall) -> tuple[Arrays, Arrays]:
            step, losses = call.values["step"], call.values[SUMS]
            expected, found = jnp.sum(step * call.values["slope"]), call.values["attempt"][0] - losses[0]
            good = found <= 1e-4 * expected
            # The least of the parabola through what is known. It lengthens steps too, until they find curvature.
            best = jnp.nan_to_num(-expected / (2 * jnp.maximum(found - expected, -0.01 * expected)), nan=0.1)
            length = call.state[prefix + "length"]
            length = jnp.where(good, jnp.where(best > 10, 4 * length, 1), length * jnp.clip(best, 0.1, 0.5))
            move = jnp.where(good, step, 0)
            variables = ansatz.unflatten(ansatz.flatten(ansatz.variables(call.state)) + move)
            own = {"move": move, "loss": losses[0] + jnp.where(good, found, 0)}
            own |= {"length": jnp.where(length > 1e-12, length, 1)}
            return {LOSSES: losses}, ansatz.stored(variables) | {prefix + name: value for name, value in own.items()}

        stages = [
            Stage("gradient", gradient, "split"),
            Stage("propose", propose),
            Stage("attempt", attempt, "split"),
            Stage("accept", accept),
        ]
        return Plan({prefix + name: value for name, value in first.items()}, stages)


def _inverse_hessian_times(slope: jax.Array, moves: jax.Array, changes: jax.Array) -> jax.Array:
    """The two-loop recursion. Pairs that are still zero have no effect."""
    curvature = jnp.sum(moves * changes, 1)
    inverse = jnp.where(curvature > 0, 1 / curvature, 0)

    def backward(q: jax.Array, pair: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        move, change, inverse = pair
        alpha = inverse * jnp.sum(move * q)
        return q - alpha * change, alpha

    def forward(r: jax.Array, pair: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        move, change, inverse, alpha = pair
        return r + (alpha - inverse * jnp.sum(change * r)) * move, None

    q, alphas = jax.lax.scan(backward, slope, (moves, changes, inverse))
    scale = jnp.where(curvature[0] > 0, curvature[0] / jnp.sum(changes[0] ** 2), 1 / (1 + jnp.linalg.norm(slope)))
    return jax.lax.scan(forward, scale * q, (moves, changes, inverse, alphas), reverse=True)[0]
