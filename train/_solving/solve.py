"""Compile a problem, train it through the runtime, and judge the result."""

from __future__ import annotations

import dataclasses
import inspect
import time
import warnings
from numbers import Real
from typing import Any

import numpy as np

from pinnion.runtime import PinnionError
from pinnion.runtime.support.errors import NotFinite
from pinnion.runtime.support.progress import Progress
from pinnion.train._arguments import count
from pinnion.train._problems.initial import InitialValue, find_time, initial_value
from pinnion.train._problems.regions import System

from .attempt import LOST, WRONG, Attempt, ModelBuilder, Trainer, better, train
from .budget import Budget, Callback
from .carrying import carried
from .correcting import corrected
from .program import Formulation
from .remedies import Remedies
from .setting import Setting
from .solution import Solution
from .sweeps import Sweeps


def solve(
    problem: System,
    *,
    steps: int | None = None,
    seconds: float = 60,
    tolerance: float | None = None,
    march: Any = None,
    start: Solution | None = None,
    device: str = "cpu",
    threads: int | None = None,
    callback: Callback | None = None,
    every: int = 100,
    **options: Any,
) -> Solution:
    """Compile `train.program(problem, **options)` for `device`, train it, and estimate its error.

    Where one network falls short, it marches in time or tries other remedies. It warns of an answer that may be wrong.

    Args:
        steps: take so many, or at most so many if it marches. Without it, train until the error is small, nothing helps
            or `seconds` have passed.
        tolerance: the relative L2 error to aim for. By default it aims for 1e-6, and warns above 1e-3.
        march: a coordinate along which to solve in slabs. None chooses, and False forbids.
        start: the solution of a similar problem, to set out from.
        threads: the most to use on the CPU. By default, one for each core that this process may use.
        callback: `callback(step, losses)` runs `every` so many steps and after the last. It stops by returning true.
    """
    every = count(every, "`every`")
    steps = None if steps is None else count(steps, "`steps`", least=0)
    if not (isinstance(seconds, Real) and float(seconds) > 0):
        raise PinnionError(f"`seconds` must be a positive number, not {seconds!r}.")
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 < float(tolerance) < 1):
        raise PinnionError(f"`tolerance` must be a relative error between 0 and 1, such as 1e-8, not {tolerance!r}.")
    if callback is not None and not callable(callback):
        raise PinnionError(f"`callback` must be a function of (step, losses), not {callback!r:.60}.")
    known = list(inspect.signature(Formulation).parameters)[1:-1]
    if stray := sorted(set(options) - set(known)):
        raise PinnionError(f"solve has no option {stray[0]!r}. Beside its own, it takes {', '.join(known)}.")
    started, budget = time.perf_counter(), Budget(steps, float(seconds), callback, every)
    setting = Setting(problem, options, ModelBuilder(device, threads), budget, tolerance)
    marching = _marching(setting.plain, march)
    if start is not None:
        _check_start(start, setting.plain, "network" in options, marching)
    for line in [*str(problem).splitlines(), *setting.plain.notes]:
        with Progress(line):
            pass
    attempt = _attempts(setting, marching, None if start is None else start._now())
    budget.finish()
    solution = Solution(attempt, budget, tolerance or WRONG, time.perf_counter() - started)
    if not solution.success:
        warnings.warn(solution._doubt() + solution._remedies(), stacklevel=2)
    return solution


def _attempts(setting: Setting, march: InitialValue | bool | None, start: Attempt | None) -> Attempt:
    """The best of them. One network comes first, unless the user or `start` has chosen slabs."""
    problem = setting.problem
    timed = march if isinstance(march, InitialValue) else None
    timed = find_time(problem) if march is None and not setting.plain.given else timed
    if timed and (march or (start and start.trainer.marching)):
        if (found := Sweeps(setting, timed).solve(start)) is None:
            if setting.budget.ended:
                raise PinnionError("Training ended before the first slab was solved. Give it more time or steps.")
            raise PinnionError("No first slab could be solved. Check the problem and its initial conditions.")
        return found
    trainer = Trainer(setting.formulation(problem, start) if start else setting.plain, setting.builder)
    state = carried(trainer, start.trainer.formulation.ansatz, start.slabs[0], problem.box) if start else None
    try:
        best = setting.attempt(trainer, state or trainer.untrained, sooner=timed is not None)
    except NotFinite:  # short slabs may keep clear of where the equation has no value
        if not (timed and setting.is_free and (found := Sweeps(setting, timed).solve(None))):
            raise
        return found
    if (polished := corrected(setting, best)) is not best and polished.error < setting.aim:
        return polished
    mended = _mended(setting, best, timed)
    last = mended if mended is best else corrected(setting, mended)
    is_first_better = polished is not best and polished.error < last.error
    return dataclasses.replace(polished, reason=last.reason) if is_first_better else last


def _mended(setting: Setting, best: Attempt, timed: InitialValue | None) -> Attempt:
    """After any remedies, and trained to its end."""
    remedies = Remedies(setting)
    if setting.falls_short(best) and (found := remedies.at_corners(best)):
        best = better(best, found)
    elif setting.falls_short(best) and timed and (found := Sweeps(setting, timed).solve(None)):
        best = found if found.error < best.error or best.error > LOST else best
    elif setting.falls_short(best):
        best = remedies.mend(best)
    return best if best.reason else train(best.trainer, best.slabs[0], setting.budget, setting.aim)


def _marching(formulation: Formulation, march: Any) -> InitialValue | bool | None:
    problem, march = formulation.problem, bool(march) if isinstance(march, np.bool_) else march
    if march is None or march is False:
        return march
    if march is not True and str(march) not in problem.coordinates:
        raise PinnionError(
            f"`march` must be None, False or one of {', '.join(problem.coordinates)}, not {march!r:.60}."
        )
    found = find_time(problem) if march is True else None
    found = found or initial_value(problem, -1 if march is True else problem.coordinates.index(str(march)))
    if formulation.given:
        raise PinnionError(
            "A problem cannot march on points of your own. Give `points` a sampler, or leave `march` out."
        )
    return found


def _check_start(start: Any, formulation: Formulation, has_network: bool, marching: Any) -> None:
    if not isinstance(start, Solution):
        raise PinnionError(f"`start` must be a solution that train.solve gave, not {start!r:.60}.")
    trainer = start._attempt.trainer
    old, new = trainer.formulation.ansatz, formulation.ansatz

    def kind(system: System) -> str:
        fields = f"an ODE of {len(system.axes)} variables" if system.held else ", ".join(system.fields)
        return f"{fields} in ({', '.join(system.coordinates)}){', complex' * system.is_complex}"

    if kind(old.system) != kind(new.system) or old.system.axes != new.system.axes:
        raise PinnionError(f"`start` has {kind(old.system)}, but this problem has {kind(new.system)}. They must agree.")
    if old.scaling != new.scaling:
        raise PinnionError(f"`start` was trained with scaling={old.scaling}. Pass the same here.")
    if trainer.marching and (marching is False or formulation.given or not (marching or find_time(new.system))):
        raise PinnionError("`start` is in slabs, but this problem is not to march. Solve that one with march=False.")
    if has_network and not new.network.can_inherit(old.network):
        raise PinnionError("`start` has another network. Leave `network` out, or give the same one or a wider MLP.")
