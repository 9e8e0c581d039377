"""Compile a problem, train it through the runtime, and judge the result."""

from __future__ import annotations

import bisect
import inspect
import itertools
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

from pinnion.runtime import Model, PinnionError
from pinnion.runtime.support.pace import steps_within
from pinnion.runtime.support.progress import Progress, TrainingProgress
from pinnion.train._problems.regions import System, count

from .program import Formulation
from .solution import FIELDS, ModelBuilder, Reason, Solution

Callback = Callable[[int, dict[str, float]], Any]

CONVERGED = 1e-13  # a dimensionless loss, a little above that at which rounding in J'J makes progress slow
OVERFITTED = 100  # how many times the training loss a held-out loss must be to deserve a warning
_CALL_SECONDS = 0.25


def solve(
    problem: System,
    *,
    steps: int | None = None,
    seconds: float = 60,
    device: str = "cpu",
    threads: int | None = None,
    callback: Callback | None = None,
    every: int = 100,
    **options: Any,
) -> Solution:
    """Compile `train.program(problem, **options)` for `device`, and train it.

    Args:
        steps: take exactly so many. Without it, train until the loss stops improving or `seconds` have passed.
        threads: on the CPU. By default, one for each core that this process may use.
        callback: `callback(step, losses)` runs `every` so many steps and after the last. It stops by returning true.
    """
    every = count(every, "`every`")
    steps = None if steps is None else count(steps, "`steps`", least=0)
    if not (isinstance(seconds, int | float) and seconds > 0):
        raise PinnionError(f"`seconds` must be a positive number, not {seconds!r}.")
    if callback is not None and not callable(callback):
        raise PinnionError(f"`callback` must be a function of (step, losses), not {callback!r:.60}.")
    known = list(inspect.signature(Formulation).parameters)[1:]
    if stray := sorted(set(options) - set(known)):
        raise PinnionError(f"solve has no option {stray[0]!r}. Beside its own, it takes {', '.join(known)}.")
    started = time.perf_counter()
    builder, formulation = ModelBuilder(device, threads), Formulation(problem, **options)
    for line in [*str(problem).splitlines(), *formulation.notes]:
        with Progress(line):
            pass
    model = builder.load(
        formulation.program(formulation.training() | formulation.entry(FIELDS, formulation.fields(), builder.rows))
    )
    compiled = time.perf_counter()
    watch = _Watch(formulation.phases[-1].first, formulation.phases[-1].method._patience)
    with TrainingProgress(steps, seconds=seconds) as progress:
        reason = _train(model, watch, steps, seconds, callback, every, progress)
    times = {"compile_seconds": compiled - started, "seconds": time.perf_counter() - compiled}
    solution = Solution(formulation, builder, model, reason, **times)
    _warn_of_overfitting(solution)
    return solution


class _Watch:
    """Decides when the last optimiser has done what it can. It looks at fixed steps, so a run is repeatable."""

    def __init__(self, first: int, patience: int) -> None:
        self._first, self._patience = first, patience
        self.interval = self._patience // 10
        self._steps: list[int] = []
        self._losses: list[float] = []

    def __call__(self, step: int, loss: float) -> Reason | None:
        if step % self.interval or step <= self._first:
            return None
        if loss < CONVERGED:
            return "converged"
        self._steps.append(step)
        self._losses.append(loss)
        window = max(self._patience // 2, (step - self._first) // 8)
        if step - self._first < 4 * window:
            return None
        edges = [bisect.bisect_right(self._steps, step - n * window) for n in range(4, -1, -1)]
        *before, now = (statistics.median(self._losses[start:end]) for start, end in itertools.pairwise(edges))
        # A loss that has jumped is one whose points have just found something new to fit.
        return "stalled" if 0.95 * max(before) < now < 2 * min(before) else None


def _train(
    model: Model,
    watch: _Watch,
    steps: int | None,
    seconds: float,
    callback: Callback | None,
    every: int,
    progress: Callback,
) -> Reason:
    deadline, most = time.perf_counter() + seconds, 1
    reason: Reason | None = "steps" if steps == 0 else None
    while reason is None:
        started, before = time.perf_counter(), model.steps
        pauses = [every - before % every, watch.interval - before % watch.interval if steps is None else steps - before]
        taken = min(most, *pauses)
        losses = model.fit(taken, every=2**30)
        now = time.perf_counter()
        most = steps_within(_CALL_SECONDS, taken, now - started)
        progress(model.steps, losses)
        if steps is None:
            reason = watch(model.steps, losses["loss"]) or ("seconds" if now >= deadline else None)
        elif model.steps == steps:
            reason = "steps"
        if callback is not None and (reason or model.steps % every == 0) and callback(model.steps, losses):
            reason = reason or "callback"
    return reason


def _warn_of_overfitting(solution: Solution) -> None:
    losses = solution.losses
    for term, found in solution.held_out.items():
        if not found <= OVERFITTED * max(losses["loss"], losses[term], CONVERGED):
            warnings.warn(
                f"The held-out residual of {term} is far above its training residual (mean squares of {found:.1e} and "
                f"{losses[term]:.1e}): the network fits its points, and not what lies between them. Use more "
                "points, or train.Adaptive.",
                stacklevel=3,
            )
