"""Threads that share the tiles of one call. None is started until a call has work for it."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from pinnion.runtime._devices.interface import Context, Module

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

T = TypeVar("T")


class Workers:
    def __init__(self, module: Module, threads: int) -> None:
        self.module, self.threads = module, threads
        self._pool: ThreadPoolExecutor | None = None
        self._pid = 0

    def share(self, parts: int, job: Callable[[Context, int], T]) -> list[T]:
        """`job(context, part)` for each part, side by side. The calling thread takes the first."""
        if parts == 1:
            return [self._run(job, 0)]
        from concurrent.futures import ThreadPoolExecutor, wait  # slow to import, and most hosts use one thread

        if self._pool is None or self._pid != os.getpid():  # a fork leaves the threads behind
            self._pool, self._pid = ThreadPoolExecutor(self.threads - 1, "pinnion"), os.getpid()
        others = [self._pool.submit(self._run, job, part) for part in range(1, parts)]
        try:
            return [self._run(job, 0), *(other.result() for other in others)]
        except BaseException:
            wait(others)
            raise

    def _run(self, job: Callable[[Context, int], T], part: int) -> T:
        context = self.module.acquire()
        try:
            return job(context, part)
        finally:
            self.module.release(context)
