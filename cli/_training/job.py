"""The processes of one `pinnion train`: a single one, or the ranks of an MPI job."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from pinnion.cli._failures import describe
from pinnion.runtime import PinnionError
from pinnion.runtime.support.processor import allowed_cores
from pinnion.runtime.support.ranks import Ranks

T = TypeVar("T")

_PATIENCE = 5.0  # seconds that a failed rank waits for the others to fail too


class Processes:
    def __init__(self, mpi: bool) -> None:
        self.comm: Any = None
        self.rank, self.size = 0, 1
        if mpi:
            self.comm = world = _world()
            self.rank, self.size, self._failures = world.Get_rank(), world.Get_size(), world.Dup()

    def everywhere(self, task: Callable[[], T]) -> list[T]:
        """Each rank's result. If the task fails on one, this raises on all."""
        return [task()] if self.comm is None else Ranks(self.comm).gather(task)

    def on_first(self, task: Callable[[], object]) -> None:
        """Run a task on rank 0, while the others wait."""

        def run() -> None:
            if self.rank == 0:
                task()

        self.everywhere(run)

    def cores(self) -> int:
        """This rank's share of the cores that it may use, which the launcher may have given to other ranks too."""
        place = socket.gethostname(), os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        return max(1, allowed_cores() // self.everywhere(lambda: place).count(place))

    @contextlib.contextmanager
    def ending_together(self, in_full: bool) -> Iterator[None]:
        """An error that all ranks have is reported once, by rank 0. Any other ends the job, which would hang."""
        try:
            yield
        except Exception as error:
            if self.size == 1:
                raise
            everyone, deadline = self._failures.Ibarrier(), time.monotonic() + _PATIENCE
            while not everyone.Test():
                if time.monotonic() > deadline:
                    print(f"rank {self.rank}: {describe(error, in_full)}", file=sys.stderr, flush=True)
                    self.comm.Abort(1)
                time.sleep(0.01)
            if self.rank == 0:
                raise
            raise SystemExit(1) from None  # MPI's finalisation waits for rank 0, so its message is not cut off


def _world() -> Any:
    try:
        from mpi4py import MPI
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise PinnionError(f"mpi4py cannot start: {cause}. Load your site's MPI module, or install Open MPI.") from None
    return MPI.COMM_WORLD
