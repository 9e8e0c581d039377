"""The clock, the step count and the history, which all the attempts of one `solve` share."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal

import numpy as np

from pinnion.runtime import Model
from pinnion.runtime.format.history import ROWS, row_of
from pinnion.runtime.format.manifest import HISTORY, STEP
from pinnion.runtime.support.pace import steps_within
from pinnion.runtime.support.progress import Progress, TrainingProgress

Callback = Callable[[int, dict[str, float]], Any]
Reason = Literal["converged", "stalled", "seconds", "steps", "callback", "blowup"]

_CALL_SECONDS = 0.25


class Budget:
    """So many `steps`, or else so many `seconds` of training. Compiling does not count."""

    def __init__(self, steps: int | None, seconds: float, callback: Callback | None, every: int) -> None:
        self.steps, self._allowed, self._callback, self._every = steps, seconds, callback, every
        self.taken = 0
        self.ended: Reason | None = "steps" if steps == 0 else None
        self.tried: list[str] = []
        self.place = ""  # how far a march has come
        self._spent, self._since = 0.0, math.inf
        self._losses: dict[str, float] = {}
        self._rows: dict[int, np.ndarray] = {}
        self._progress: TrainingProgress | None = None

    @property
    def seconds(self) -> float:
        return self._spent + max(time.perf_counter() - self._since, 0)

    @property
    def used(self) -> float:
        """From 0 to 1."""
        return self.seconds / self._allowed if self.steps is None else self.taken / max(self.steps, 1)

    def trying(self, remedy: str) -> None:
        self.tried.append(remedy)
        with Progress(f"trying {remedy}"):
            pass

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        left = None if self.steps is None else self.steps - self.taken
        self._since, self.place = time.perf_counter(), ""
        try:
            with TrainingProgress(left, first=self.taken, seconds=self._allowed - self._spent) as self._progress:
                yield
        finally:
            self._spent, self._since = self.seconds, math.inf

    def fit(self, model: Model, steps: float) -> float:
        """Takes `steps`, unless the budget ends first. Gives the loss before the last one."""
        assert self._progress is not None
        most, first, last = 1, model.steps, model.steps + steps
        try:
            while model.steps < last and not self.ended:
                started, left = time.perf_counter(), math.inf if self.steps is None else self.steps - self.taken
                taken = int(min(most, last - model.steps, left, self._every - self.taken % self._every))
                self._losses = model.fit(taken, every=2**30)
                self.taken += taken
                most = steps_within(_CALL_SECONDS, taken, time.perf_counter() - started)
                self._progress(self.taken, self._losses, self.place)
                if self.used >= 1:
                    self.ended = "seconds" if self.steps is None else "steps"
                if self._callback and not self.taken % self._every and self._callback(self.taken, self._losses):
                    self.ended = self.ended or "callback"
        finally:
            history = model.history
            ours = history.pop("step") - model.steps + self.taken
            for at in np.flatnonzero(ours > max(self.taken - (model.steps - first), 0)):
                self._rows[row_of(int(ours[at]))] = np.array([column[at] for column in history.values()])
        return self._losses.get("loss", math.inf)

    def finish(self) -> None:
        if self._callback and self.taken % self._every:
            self._callback(self.taken, self._losses)

    def record(self, reports: int, dtype: np.dtype) -> dict[str, np.ndarray]:
        """The count and the history of all the steps, as state."""
        history = np.full((ROWS, reports), np.nan, dtype)
        for row, losses in self._rows.items():
            history[row] = losses
        return {STEP: np.asarray(self.taken, np.int32), HISTORY: history}
