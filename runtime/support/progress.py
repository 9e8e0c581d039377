"""Progress on stderr: a line that rewrites itself in a terminal, plain lines in a log. PINNION_QUIET=1 silences it."""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import sys
import threading
import time
from collections.abc import Mapping
from typing import Self

_TERMINAL_INTERVAL = 0.2
_LOG_INTERVAL = 10.0


class Progress:
    """A task's latest news and its running time. As a context manager, it keeps ticking while the task is silent."""

    def __init__(self, task: str, *, quiet: bool = False) -> None:
        self._task, self._news = task, ""
        self._quiet = quiet or os.environ.get("PINNION_QUIET", "") not in ("", "0") or sys.stderr is None
        self._terminal = not self._quiet and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._start = time.monotonic()
        self._next = 0.0
        self._shown = ""
        self._done = threading.Event()
        self._lock = threading.Lock()
        self._ticker: threading.Thread | None = None

    def __enter__(self) -> Self:
        if not self._quiet:
            self._show()
            self._next = 0.0  # the first news is shown at once
            self._ticker = threading.Thread(target=self._tick, daemon=True)
            self._ticker.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def update(self, news: str, *, now: bool = False) -> None:
        self._news = news
        if now or time.monotonic() >= self._next:
            self._show()

    def close(self) -> None:
        """Leave the last news on a line of its own."""
        if self._done.is_set():
            return
        self._done.set()
        if self._ticker is not None:
            self._ticker.join()
        if self._terminal or self._shown != self._news:
            self._show(last=True)

    def _tick(self) -> None:
        while not self._done.wait(_TERMINAL_INTERVAL if self._terminal else _LOG_INTERVAL / 2):
            self.update(self._news)

    def _show(self, *, last: bool = False) -> None:
        if self._quiet:
            return
        elapsed = time.monotonic() - self._start
        line = f"[{duration(elapsed)}] {self._task}" + (f": {self._news}" if self._news else "")
        if self._terminal:
            line = "\r\x1b[K" + (line if last else line[: shutil.get_terminal_size().columns - 1])
        with self._lock, contextlib.suppress(OSError):  # a full disk or a closed pipe must not end a run
            self._next = time.monotonic() + (
                _TERMINAL_INTERVAL if self._terminal else min(max(elapsed, 1), _LOG_INTERVAL)
            )
            self._shown = self._news
            print(line, end="" if self._terminal and not last else "\n", file=sys.stderr, flush=True)


class TrainingProgress(Progress):
    """A callback for `fit` that shows the loss of each term, the steps a second and the time left."""

    def __init__(self, steps: int | None, *, first: int = 0, seconds: float | None = None, quiet: bool = False) -> None:
        """For a run of `steps` steps, or of at most `seconds`, by a model that has taken `first` steps already."""
        super().__init__("training", quiet=quiet)
        self._first, self._steps, self._seconds = first, steps, seconds

    def __call__(self, step: int, losses: Mapping[str, float], place: str = "") -> None:
        elapsed = max(time.monotonic() - self._start, 1e-9)
        rate = max(step - self._first, 1) / elapsed
        parts = [f"step {step}", f"{rate:.3g} steps/s" if rate < 1000 else f"{rate:.0f} steps/s"]
        if self._steps is not None:
            parts[0] += f"/{self._first + self._steps}"
            parts.append(f"{duration((self._first + self._steps - step) / rate)} left")
        elif self._seconds is not None and self._seconds < math.inf:
            parts.append(f"at most {duration(self._seconds - elapsed)} left")
        self.update(
            ", ".join([*filter(None, [place]), *parts, *(f"{name} {value:.3g}" for name, value in losses.items())])
        )


def duration(seconds: float) -> str:
    minutes, whole = divmod(round(max(seconds, 0)), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{whole:02}" if minutes >= 60 else f"{minutes}:{whole:02}"
