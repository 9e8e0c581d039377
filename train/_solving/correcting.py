"""The last digits, which training gains slowly: Newton's method, for a sum of waves that is added to the network."""

from __future__ import annotations

import dataclasses

import numpy as np

from pinnion.train._estimating.bases import Splines, Waves
from pinnion.train._estimating.correction import in_basis
from pinnion.train._estimating.equations import ErrorEquations
from pinnion.train._networks.ansatz import WAVES

from .attempt import WRONG, Attempt, State, Trainer
from .setting import Setting

_SIZES = {1: (100, 200, 400), 2: (1000, 2000)}  # how many waves to try, for so many coordinates
_MOST_COLUMNS = 4000
_EXPLAINED, _USELESS = 1e-4, 0.1  # shares of the residual that are left
_NEWTON_STEPS = 3


def corrected(setting: Setting, best: Attempt) -> Attempt:
    """`best` itself, unless a correction is due and helps. Splines must judge it, as waves would be blind."""
    is_wanted = setting.has_tolerance and setting.is_free and setting.budget.ended != "callback"
    if not (is_wanted and setting.aim < best.error < WRONG):
        return best
    old, equations, state = best.trainer.formulation, best.trainer.estimator.equations, best.slabs[0]
    is_plain = not (best.trainer.marching or old.given or old.problem.unknowns or equations.held != [*old.problem.held])
    if not (is_plain and old.dtype == np.float64):
        return best
    if not isinstance(equations.first_basis(state), Splines) or not (first := _waves(equations, state)):
        return best
    setting.budget.trying("a correction")
    basis, coefficients = first
    waves = dict(zip(WAVES, (basis.frequencies, basis.phases, coefficients), strict=True))
    trainer = Trainer(old.with_waves(waves), setting.builder)
    for _ in range(_NEWTON_STEPS):
        state = state | waves | {WAVES[2]: coefficients}
        found = Attempt(trainer, [state], trainer.estimator([state]), best.reason)
        if not found.error < best.error / 2:
            break
        if (best := found).error < setting.aim:
            return dataclasses.replace(best, reason="converged")
        coefficients = coefficients + _step(trainer.estimator.equations, state, basis)[0]
    return best


def _waves(equations: ErrorEquations, state: State) -> tuple[Waves, np.ndarray] | None:
    """As few as explain the residual, with their coefficients."""
    box, found, least = equations.box(state), None, _USELESS
    for size in _SIZES[len(box)]:
        if size * equations.system.outputs > _MOST_COLUMNS or least < _EXPLAINED:
            break
        basis = Waves.over(box, size, equations.ansatz.network.periodic)
        basis.frequencies[0], basis.phases[0] = 0, np.pi / 2  # a constant
        coefficients, left = _step(equations, state, basis)
        if left < least:
            found, least = (basis, coefficients), left
    return found


def _step(equations: ErrorEquations, state: State, basis: Waves) -> tuple[np.ndarray, float]:
    """The coefficients, (waves, outputs), and the share of the residual that they leave."""
    try:
        with np.errstate(all="ignore"):
            found = in_basis(equations, state, basis)[0]
    except (FloatingPointError, np.linalg.LinAlgError):
        return np.zeros((basis.size, equations.system.outputs)), np.inf
    coefficients = found.coefficients.reshape(-1, basis.size).T * equations.ansatz.at(state).scales.amplitude
    if equations.system.held:  # the start stays exact
        coefficients[0] -= np.sin(basis.frequencies @ equations.box(state)[:, 0] + basis.phases) @ coefficients
    return coefficients, found.left
