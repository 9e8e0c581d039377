"""A model's state on its device, and the training steps that replace it."""

from __future__ import annotations

import functools
import math
import threading
import time
from collections.abc import Callable, Mapping

import numpy as np

from pinnion.runtime._devices.device_array import download
from pinnion.runtime._devices.interface import ALIGNMENT, Memory
from pinnion.runtime.format.manifest import HISTORY, REPORT, STEP, Array, Entry, Manifest, Stage, to_stored
from pinnion.runtime.format.slots import OPTIMIZER, PARAMS, RANDOM, is_under, state_slot, value_slot
from pinnion.runtime.support.errors import NotFinite
from pinnion.runtime.support.ranks import Facts, Ranks, digest

from .stages import Batch, Stages
from .workers import Workers

CALL_SECONDS = 0.2  # the steps of one call take about this long at most, so that signals are heard
MOST_STEPS_A_CALL = 1024

_REPORT = value_slot(REPORT)


class Session:
    """`state` is replaced whole, in one assignment: an interrupt or another thread never sees half a step."""

    def __init__(self, manifest: Manifest, workers: Workers) -> None:
        self.manifest, self._workers = manifest, workers
        self._device = workers.module.device
        self._slots = [state_slot(name) for name in manifest.state]
        self._now: tuple[Mapping[str, Memory], int] = ({}, 0)
        self._fingerprint: dict[str, object] | None = None
        self.changing = threading.RLock()
        self.watchers: list[Callable[[], None]] = []  # called after each change of state

    @property
    def state(self) -> Mapping[str, Memory]:
        """By slot."""
        return self._now[0]

    @property
    def steps(self) -> int:
        return self._now[1]

    def read(self, *names: str) -> dict[str, np.ndarray]:
        state, arrays = self.state, self.manifest.state
        with self._device.lock:
            return {name: download(self._device, state[state_slot(name)], arrays[name]) for name in names}

    def write(self, arrays: Mapping[str, np.ndarray]) -> None:
        with self.changing, self._device.lock:
            written = {state_slot(name): self._device.upload(to_stored(array)) for name, array in arrays.items()}
            self._fingerprint = None
            self.commit({**self.state, **written}, int(arrays.get(STEP, self.steps)) - self.steps)

    def commit(self, slots: Mapping[str, Memory], steps: int = 0) -> None:
        self._now = ({slot: slots[slot] for slot in self._slots}, self.steps + steps)
        for watcher in self.watchers:
            watcher()

    def fingerprint(self) -> Facts:
        """What ranks that train together must share. Steps taken together keep it equal, so they keep its digests."""
        if self._fingerprint is None:
            self._fingerprint = {words: digest(self.read(*names).values()) for words, names in self._shared.items()}
            self._fingerprint["digests from another step"] = self.steps
        return {
            "another program (equations, model, loss or optimiser)": self._program,
            "another step count": self.steps,
            **self._fingerprint,
        }

    def fresh_fingerprint(self) -> Facts:
        self._fingerprint = None
        return self.fingerprint()

    @functools.cached_property
    def _shared(self) -> dict[str, list[str]]:
        """The names of the state that ranks must share, by the words for a difference."""
        step = self.manifest.entries["step"]
        written = {slot for stage in step.stages for function in stage.functions for slot in function.outputs}
        weights, training, constants = [], [], []
        for name in self.manifest.state:
            if is_under(name, PARAMS):
                weights.append(name)
            elif is_under(name, OPTIMIZER) or not (step.inputs or name == HISTORY):
                training.append(name)
            # With inputs, each rank's statistics and random streams follow its own rows.
            elif state_slot(name) not in written and not name.startswith(RANDOM):
                constants.append(name)
        return {
            "other weights": weights,
            "other points, observations or optimiser state": training,
            "other constant buffers": constants,
        }

    @functools.cached_property
    def _program(self) -> bytes:
        """A digest of a step's stages and their StableHLO, which is the same for every target."""
        stages = self.manifest.entries["step"].stages
        code = [self.manifest.checksums[function.file] for stage in stages for function in stage.functions]
        return digest([np.array(repr((stages, code)))])

    def train(self, entry: Entry, batch: Batch, ranks: Ranks | None = None, most: int = 1) -> dict[str, float]:
        """Take from one to `most` steps, as many as one call can. Gives the last one's reports."""
        with self.changing, self._device.lock:
            runner = Stages(self._workers, entry)
            if self._device.queues and ranks is None and most > 1:
                asked, slots, (*values, good) = self._queue(runner, entry, batch, most)
            else:
                asked, slots = self._call(runner, entry, batch, ranks, most)
                *values, good = download(self._device, slots[_REPORT], entry.values[REPORT]).tolist()
            reports = dict(zip(entry.reports, values, strict=True))
            if good < asked:
                last = self.steps + int(good)
                while self.steps < last:
                    self.train(entry, batch, most=last - self.steps)
                raise NotFinite(self._not_finite(reports))
            self.commit(slots, asked)
            if ranks is None:
                self._fingerprint = None
            return reports

    def _call(
        self, runner: Stages, entry: Entry, batch: Batch, ranks: Ranks | None, most: int
    ) -> tuple[int, Mapping[str, Memory]]:
        """One step, or on a CPU thread several in a compiled loop. Gives their number, and the slots after them."""
        due = self._due(entry, self.steps)
        names = tuple(stage.name for stage in due)
        loop = next((loop for loop in entry.loops if loop.stages == names), None)
        if loop is None or not self._device.is_cpu or ranks is not None or max(map(runner.threads, due)) > 1:
            return 1, runner.run(due, self.state, batch, ranks)
        asked = next((n for n in range(1, most) if self._due(entry, self.steps + n) != due), most)
        function = next(function for function in loop.functions if "cpu" in function.families)
        return asked, {**self.state, **runner.call(function, self.state, (asked, 0))}

    def _queue(
        self, runner: Stages, entry: Entry, batch: Batch, most: int
    ) -> tuple[int, Mapping[str, Memory], list[float]]:
        """Queue steps, each with a place of its own for its report, and then read all the reports in one wait.

        Gives their number, the state after them, and the report of the first that is not finite, or else of the last.
        """
        device, report = self._device, entry.values[REPORT]
        stride = -(-report.nbytes // ALIGNMENT) * ALIGNMENT
        row = Array((stride // np.dtype(report.dtype).itemsize,), report.dtype, rows=True)
        memory = device.allocate(row, max(most, MOST_STEPS_A_CALL))  # always one size, so always one block
        state, first, asked, end = self.state, self.steps, 0, time.perf_counter() + CALL_SECONDS
        while asked < most and (not asked or time.perf_counter() < end):
            into = {_REPORT: device.part(memory, asked * stride)}
            slots = runner.run(self._due(entry, first + asked), state, batch, None, into)
            state, asked = {slot: slots[slot] for slot in self._slots}, asked + 1
            del slots  # so that the next step reuses the memory of this one's values
        reports = device.peek(memory, row.full_shape(asked), row.dtype)[:, : report.shape[0]]
        good = int(np.cumprod(reports[:, -1] == 1).sum())
        return asked, state, [*reports[min(good, asked - 1), :-1].tolist(), good]

    @staticmethod
    def _due(entry: Entry, step: int) -> list[Stage]:
        return [stage for stage in entry.stages if stage.due(step)]

    def _not_finite(self, reports: Mapping[str, float]) -> str:
        bad = [f"'{name}' is {value}" for name, value in reports.items() if not math.isfinite(value)]
        cause = ", ".join(bad) or "the gradient or the updated weights hold NaN or infinity"
        return (
            f"Step {self.steps + 1} is not finite: {cause}. The state is kept as it was after step {self.steps}. "
            "Lower the learning rate, and check the inputs for NaN and the model for a log, root or division at zero."
        )
