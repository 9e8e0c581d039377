"""A model's state on its device, and the training steps that replace it."""

from __future__ import annotations

import math
import threading
import zlib
from collections.abc import Callable, Mapping

import numpy as np

from pinnion.runtime._devices.device import View
from pinnion.runtime._devices.device_array import download
from pinnion.runtime.format.manifest import REPORT, STEP, Entry, Manifest, Stage, to_stored
from pinnion.runtime.support.errors import PinnionError
from pinnion.runtime.support.ranks import Ranks

from .stages import Batch, Stages
from .workers import Workers


class Session:
    """`state` is replaced whole, in one assignment: an interrupt or another thread never sees half a step."""

    def __init__(self, manifest: Manifest, workers: Workers) -> None:
        self.manifest, self._workers = manifest, workers
        self._device = workers.module.device
        self._slots = [f"state/{name}" for name in manifest.state]
        self._now: tuple[Mapping[str, View], int] = ({}, 0)
        self._fingerprint: int | None = None
        self.changing = threading.RLock()
        self.watchers: list[Callable[[], None]] = []  # called after each change of state

    @property
    def state(self) -> Mapping[str, View]:
        """By slot."""
        return self._now[0]

    @property
    def steps(self) -> int:
        return self._now[1]

    def read(self, *names: str) -> dict[str, np.ndarray]:
        state, arrays = self.state, self.manifest.state
        with self._device.turn:
            return {name: download(self._device, state[f"state/{name}"], arrays[name]) for name in names}

    def write(self, arrays: Mapping[str, np.ndarray]) -> None:
        with self.changing, self._device.turn:
            views = {f"state/{name}": self._device.upload(to_stored(array)) for name, array in arrays.items()}
            self._fingerprint = None
            self.commit({**self.state, **views}, int(arrays.get(STEP, self.steps)) - self.steps)

    def commit(self, slots: Mapping[str, View], steps: int = 0) -> None:
        self._now = ({slot: slots[slot] for slot in self._slots}, self.steps + steps)
        for watcher in self.watchers:
            watcher()

    def fingerprint(self) -> tuple[int, int]:
        """What ranks that train together must share. Steps taken together keep their weights equal."""
        if self._fingerprint is None:
            weights = self.read(*(name for name in self.manifest.state if name.startswith("params/")))
            self._fingerprint = zlib.crc32(b"".join(array.tobytes() for array in weights.values()))
        return self.steps, self._fingerprint

    def train(self, entry: Entry, batch: Batch, ranks: Ranks | None = None, most: int = 1) -> dict[str, float]:
        """Take from one to `most` steps, as many as one call can. Gives the last one's reports."""
        with self.changing, self._device.turn:
            runner, due = Stages(self._workers, entry), self._due(entry, self.steps)
            names = tuple(stage.name for stage in due)
            loop = next((loop for loop in entry.loops if loop.stages == names), None)
            if loop is None or ranks is not None or self._workers.threads > 1:
                asked, slots = 1, runner.run(due, self.state, batch, ranks)
            else:
                asked = next((n for n in range(1, most) if self._due(entry, self.steps + n) != due), most)
                slots = {**self.state, **runner.call(loop, self.state, (asked, 0))}
            *values, good = download(self._device, slots[f"value/{REPORT}"], entry.values[REPORT]).tolist()
            reports = dict(zip(entry.reports, values, strict=True))
            if good < asked:
                if good:
                    self.train(entry, batch, most=int(good))
                raise PinnionError(self._not_finite(reports))
            self.commit(slots, asked)
            if ranks is None:
                self._fingerprint = None
            return reports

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
