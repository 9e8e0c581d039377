"""Levenberg-Marquardt, with corrections for the curvature of the residuals.

The damped step solves (J'J + damping) step = -J'r. What limits its length is that r is not linear along it, so the same
factorisation is used again to correct it: step -= (J'J + damping)^-1 (J' r(weights + step) + damping * step), with J
unchanged. The first correction is geodesic acceleration, and each further one follows the valley to a higher order, for
the price of one gradient. The best attempt is taken, and how soon one was good enough sets the next damping.
"""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve

from pinnion.export.program.stages import LOSSES, Arrays, Stage, StageCall
from pinnion.runtime import PinnionError
from pinnion.runtime.support.memory import as_text
from pinnion.train._arguments import keep_count

from .methods import SUMS, Method, Plan
from .objective import Group, Objective, Tile

FIRST_DAMPING = 1.0  # as a multiple of the mean of the diagonal of J'J
_JUMP = 100  # no step raises the loss, so one that has grown so many times is that of a changed problem


@dataclass(frozen=True, kw_only=True)
class GaussNewton(Method):
    """The default optimiser: far more accurate than Adam, for networks of up to a few thousand weights.

    It holds a few square matrices, whose side is the number of weights, or of residuals if that is smaller.

    Args:
        corrections: how many times a step is corrected for curvature. 0 is plain Levenberg-Marquardt.
        memory: the most bytes that it may need. By default, half of this machine's memory.
    """

    corrections: int = 3
    memory: float | None = None

    _pooled = True
    _tile = 384
    _patience = 100
    _adapt_every = 10

    def __post_init__(self) -> None:
        keep_count(self, "corrections", "`corrections`", least=0)

    def _least_numbers(self, weights: int, residuals: int) -> int:
        return 2 * residuals * (weights + residuals) if residuals < weights else 4 * weights**2

    def _plan(self, objective: Objective, prefix: str) -> Plan:
        weights = objective.ansatz.size
        residuals = sum(sum(group.sizes) * group.width for group in objective.groups)
        if residuals < weights:
            numbers = 3 * residuals * weights + 4 * residuals**2
        else:
            numbers = 6 * weights**2 + 3 * weights * max(objective.rows(g, "cpu") * g.width for g in objective.groups)
        need = numbers * objective.ansatz.dtype.itemsize
        limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2 if self.memory is None else self.memory
        note = f"Gauss-Newton needs about {as_text(need)} of memory for {weights:,} weights and {residuals:,} residuals"
        if need > limit:
            raise PinnionError(
                f"{note}, but may use {as_text(limit)}. {self._to_save_memory}. "
                "If the machine that will train it has more, say so: train.GaussNewton(memory=...)."
            )
        step = _Step(objective, prefix + "damping", self.corrections + 1)
        stages = [Stage("solve", step.over_residuals)] if residuals < weights else step.over_weights()
        return Plan({step.damping: np.asarray(FIRST_DAMPING, objective.ansatz.dtype)}, stages, note=note)


class _Search(NamedTuple):
    """The values that pass between the stages of one step, once J'J is factorised."""

    shift: jax.Array  # what the damping adds to the diagonal
    factor: jax.Array  # Cholesky's, of the damped J'J
    step: jax.Array  # the latest attempt
    moved_slope: jax.Array  # J' r(weights + step)
    attempt: jax.Array  # the losses at weights + step
    steps: jax.Array  # every attempt so far, the latest last
    found: jax.Array  # the total loss of each one before the latest

    @staticmethod
    def of(call: StageCall) -> _Search:
        return _Search(*(call.values[name] for name in _Search._fields))

    def changed_from(self, before: _Search) -> Arrays:
        return {name: new for name, new, old in zip(self._fields, self, before, strict=True) if new is not old}


@dataclass(frozen=True)
class _Step:
    objective: Objective
    damping: str  # its name in the state
    attempts: int

    def over_weights(self) -> list[Stage]:
        """With J'J, which is a sum over tiles, so that workers share all but the factorisation."""
        again = [Stage("correct", self._correct), Stage("attempt", self._attempt, "split")]
        first = [Stage("linearise", self._linearise, "split"), Stage("factor", self._factor)]
        return [*first, *again * self.attempts, Stage("accept", self._accept)]

    def _linearise(self, call: StageCall) -> tuple[Arrays, Arrays]:
        objective, state = self.objective, call.state

        def of_tile(group: Group, tile: Tile) -> dict[str, jax.Array]:
            found, weighted, jacobian = self._rows(call, group, tile)
            losses = group.losses(state, tile, found)
            return {SUMS: losses, "slope": weighted @ jacobian, "normal": jacobian.T @ jacobian}

        return objective.total(call, of_tile), {}

    def _rows(self, call: StageCall, group: Group, tile: Tile) -> tuple[jax.Array, jax.Array, jax.Array]:
        """A tile's residuals; and the same weighted and flat, with their Jacobian."""
        found, jacobian = group.linearise(call.state, self.objective.ansatz.variables(call.state), tile)
        return found, _weighted(tile, found), jacobian.reshape(found.size, -1)

    def _factor(self, call: StageCall) -> tuple[Arrays, Arrays]:
        normal, slope = call.values["normal"], call.values["slope"]
        shift, factor = self._factorise(call, normal, call.values[SUMS][0])
        steps, found = jnp.zeros((self.attempts, len(slope)), slope.dtype), jnp.zeros(self.attempts, slope.dtype)
        return _Search(shift, factor, jnp.zeros_like(slope), slope, call.values[SUMS], steps, found)._asdict(), {}

    def _damping(self, call: StageCall, loss: jax.Array) -> jax.Array:
        """It starts again when the problem changes; lower for a small change, which a host may make at every step."""
        damping = call.state[self.damping]
        again = jnp.minimum(jnp.maximum(damping, loss**2), FIRST_DAMPING)
        return jnp.where(loss > _JUMP * call.last_loss, again, damping)

    def _factorise(self, call: StageCall, gram: jax.Array, loss: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The damping, and the Cholesky factor of the damped matrix."""
        identity = jnp.eye(len(gram), dtype=gram.dtype)
        shift = self._damping(call, loss) * jnp.sum(gram * identity) / self.objective.ansatz.size
        return shift, jax.lax.linalg.cholesky(gram + shift * identity, symmetrize_input=False)

    def _correct(self, call: StageCall) -> tuple[Arrays, Arrays]:
        last = _Search.of(call)
        step = last.step - cho_solve((last.factor, True), last.moved_slope + last.shift * last.step)
        steps, found = _append(last.steps, step), _append(last.found, last.attempt[0])
        return last._replace(step=step, steps=steps, found=found).changed_from(last), {}

    def _attempt(self, call: StageCall) -> tuple[Arrays, Arrays]:
        objective, ansatz, state = self.objective, self.objective.ansatz, call.state
        variables, last = ansatz.variables(state), _Search.of(call)
        moved = self._moved(call, last.step)

        def of_tile(group: Group, tile: Tile) -> tuple[jax.Array, Arrays]:
            found = group.residuals(state, moved, tile)
            _, pullback = jax.vjp(lambda variables: group.residuals(state, variables, tile), variables)
            return group.losses(state, tile, found), pullback(tile.weight * found)[0]

        losses, slopes = objective.total(call, of_tile)
        moved_slope = ansatz.flatten(jax.tree.map(jnp.conj, slopes))
        return last._replace(attempt=losses, moved_slope=moved_slope).changed_from(last), {}

    def _accept(self, call: StageCall) -> tuple[Arrays, Arrays]:
        last = _Search.of(call)
        found = _append(last.found, last.attempt[0])
        return self._choose(call, call.values[SUMS], call.values["slope"], last.shift, last.steps, found)

    def over_residuals(self, call: StageCall) -> tuple[Arrays, Arrays]:
        """The same step through JJ', for fewer residuals than weights. It needs all of J, so one worker does it."""
        objective, state = self.objective, call.state
        whole = [(group, group.tiles(state, sum(group.sizes))[1](np.int32(0))) for group in objective.groups]
        found, weighted, jacobians = zip(*(self._rows(call, *pair) for pair in whole), strict=True)
        losses = jnp.asarray(sum(g.losses(state, tile, own) for (g, tile), own in zip(whole, found, strict=True)))
        residuals, jacobian = jnp.concatenate(weighted), jnp.concatenate(jacobians)
        shift, factor = self._factorise(call, jacobian @ jacobian.T, losses[0])

        def attempt(target: jax.Array, _: None) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
            step = -cho_solve((factor, True), target) @ jacobian
            moved = self._moved(call, step)
            now = jnp.concatenate([_weighted(tile, group.residuals(state, moved, tile)) for group, tile in whole])
            return now - jacobian @ step, (step, jnp.sum(now**2))

        steps, tried = jax.lax.scan(attempt, residuals, length=self.attempts)[1]
        return self._choose(call, losses, residuals @ jacobian, shift, steps, tried)

    def _moved(self, call: StageCall, step: jax.Array) -> dict[str, jax.Array]:
        ansatz = self.objective.ansatz
        return ansatz.unflatten(ansatz.flatten(ansatz.variables(call.state)) + step)

    def _choose(
        self, call: StageCall, losses: jax.Array, slope: jax.Array, shift: jax.Array, steps: jax.Array, found: jax.Array
    ) -> tuple[Arrays, Arrays]:
        """Take the best of the `steps`, whose losses are `found`. NaN, from a failed factorisation, is a refusal."""
        promised = jnp.sum(steps[0] * (shift * steps[0] - slope))
        # The damping falls fast if the first attempt gave half of what was promised, and rises if none did.
        factors = np.geomspace(0.25, 1.0, self.attempts).tolist() if self.attempts > 1 else [0.4]
        least, step, factor = losses[0], jnp.zeros_like(slope), jnp.asarray(1.5, slope.dtype)
        for at in reversed(range(self.attempts)):
            factor = jnp.where(losses[0] - found[at] > promised / 2, factors[at], factor)
            step, least = jnp.where(found[at] < least, steps[at], step), jnp.where(found[at] < least, found[at], least)
        step = jnp.where(jnp.isfinite(slope), step, jnp.nan)  # no damping cures this, so let the runtime report it
        damping = self._damping(call, losses[0]) * jnp.where(least < losses[0], factor, 4)
        damping = jnp.clip(damping, 4 * jnp.finfo(slope.dtype).eps, 1e6)
        return {LOSSES: losses}, self.objective.ansatz.stored(self._moved(call, step)) | {self.damping: damping}


def _weighted(tile: Tile, residuals: jax.Array) -> jax.Array:
    return (jnp.sqrt(tile.weight) * residuals).T.ravel()


def _append(records: jax.Array, newest: jax.Array) -> jax.Array:
    return jnp.concatenate([records[1:], newest[None]])
