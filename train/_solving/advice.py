"""Why a solution cannot be trusted, and what to do about it."""

from __future__ import annotations

import math

from pinnion.train._estimating.built_in import expects_physical_coordinates

from .attempt import Attempt

_LARGE_LOSS, _OVERFITTED = 1e-4, 100


def doubt(attempt: Attempt, limit: float) -> str:
    """Empty if its error is within `limit`."""
    error = attempt.estimate.error
    if attempt.shortfall:
        remedy = {"blowup": "Check the equation, or end the domain sooner", "seconds": "Raise `seconds`"}
        return (
            f"{attempt.shortfall} What was solved is kept, with an error of about {error:.0e}, and beyond it the "
            f"values are NaN. {remedy.get(attempt.reason or '', 'Give it more steps')}."
        )
    if error <= limit:
        return ""
    size = "cannot be estimated" if math.isinf(error) else f"is about {error:.0e}, which is over {limit:.0e}"
    return f"The solution may be wrong: its error {size}. {_cause(attempt)}"


def _cause(attempt: Attempt) -> str:
    estimate, trainer = attempt.estimate, attempt.trainer
    losses, ansatz = trainer.losses(attempt.slabs), trainer.formulation.ansatz
    loss = losses.pop("loss")
    if ansatz.scaling and expects_physical_coordinates(ansatz):
        return (
            "The network seems to hold conditions at physical coordinates, but it is given them scaled to [-1, 1]. "
            "Pass scaling=False, or hold the conditions with the problem's `ansatz`."
        )
    if estimate.trivial:
        return (
            "It is the trivial solution: zero meets every equation and condition. If you want another, add a "
            "condition that fixes its size, such as a value or a slope at one point."
        )
    if estimate.undetermined and estimate.bare:
        return (
            f"The boundary around ({', '.join(f'{each:.3g}' for each in estimate.bare)}) has too few conditions, so "
            "other solutions fit just as well. Add one with train.On: a wall with none is not taken for insulated."
        )
    if estimate.undetermined and loss < _LARGE_LOSS:
        return (
            "A condition seems to be missing: other solutions nearby fit just as well. Add boundary or initial "
            "conditions, fix a pressure or a potential at one point, or give observations that tell unknowns apart."
        )
    if estimate.scatter > estimate.error / 2:
        return (
            "The observations' misfit leaves that much open. If they are noisy, add more, or accept it with "
            "`tolerance`. If they are exact, check the equations and the guesses of the unknowns."
        )
    fresh = trainer.held_out(attempt.slabs)
    term = max(fresh, key=fresh.__getitem__, default=None)
    if term and not fresh[term] <= _OVERFITTED * max(loss, losses[term], 1e-13):
        return (
            f"The held-out residual of {term} is far above its training residual (mean squares of {fresh[term]:.0e} "
            f"and {losses[term]:.0e}): the network fits its points, and not what lies between them. Use more points, "
            "gathered by train.Adaptive, or smooth any jump or spike in the data."
        )
    if attempt.reason in ("seconds", "steps", "callback"):
        more = {"seconds": "Raise `seconds`", "steps": "Raise `steps`, or leave it out"}
        return f"Training was stopped at a loss of {loss:.0e}. {more.get(attempt.reason, 'Let it go on')}."
    if loss > _LARGE_LOSS:
        return (
            f"Training stalled at a large loss, {loss:.0e}, most of it in {max(losses, key=losses.__getitem__)}. Check "
            "that the terms agree with each other. If they do, solve an easier problem first, and pass it as `start`."
        )
    if math.isinf(estimate.error) and trainer.estimator.equations.inside in trainer.formulation.given:
        return "The network fits your points, but they are too few to show what lies between them. Give more."
    if trainer.marching:
        return "The problem magnifies errors over this span, as chaos does. Shorten the span, or raise `tolerance`."
    return (
        f"The loss is {loss:.0e}, but the problem magnifies residuals or has detail that the network misses. Try a "
        "larger network, a smaller domain, `march`, or an easier problem's solution as `start`."
    )
