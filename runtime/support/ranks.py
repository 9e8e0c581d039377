"""Data-parallel training over an mpi4py communicator. Every failure is shared, so that no rank waits for another."""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from .errors import PinnionError

T = TypeVar("T")

_PIECE = 1 << 27  # numbers in one all-reduce. MPI counts them, and in places their bytes, in 32 bits

Facts = Mapping[str, object]
"""What ranks must share, by the words for a difference, such as "other weights". Bytes are digests, and not shown."""

_LAUNCHED = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")  # mpirun's first: it may run inside a step


class Ranks:
    def __init__(self, comm: Any) -> None:
        if not (hasattr(comm, "allgather") and hasattr(comm, "Allreduce")):
            raise PinnionError(f"comm must be an mpi4py communicator such as MPI.COMM_WORLD, not {comm!r}.")
        if getattr(comm, "size", 0) == 1 and getattr(comm, "name", "") == "MPI_COMM_WORLD":
            _require_launched_alone()
        self._comm = comm
        self.rank: int = comm.Get_rank()
        self.workers = (0, 0)  # the threads of the ranks before this one, and of all ranks; set by `join`

    def join(self, describe: Callable[[], tuple[int, int, Facts]], afresh: Callable[[], Facts]) -> tuple[int, int]:
        """Begin training. `describe` gives this rank's rows, its threads, and what must be the same on every rank.

        Gives the rows of the ranks before this one, and of all ranks.
        """
        rows, threads, facts = zip(*self.gather(describe), strict=True)
        self.compare(facts, afresh)
        self.workers = (sum(threads[: self.rank]), sum(threads))
        return sum(rows[: self.rank]), sum(rows)

    def compare(self, facts: Sequence[Facts], afresh: Callable[[], Facts]) -> None:
        """Refuse ranks whose facts differ. Some may be out of date, so each rank first finds its own `afresh`."""
        if any(theirs != facts[0] for theirs in facts):
            require_same(self.gather(lambda: {**facts[self.rank], **afresh()}))

    def gather(self, job: Callable[[], T]) -> list[T]:
        """Every rank's result of `job`. If it raises on any rank, this raises on all."""
        try:
            result = job()
        except BaseException as error:
            self._comm.allgather((None, f"{type(error).__name__}: {error}"))
            raise
        results = self._comm.allgather((result, None))
        for rank, (_, failure) in enumerate(results):
            if failure is not None:
                raise PinnionError(f"Rank {rank} failed, so all ranks stop. {failure}")
        return [result for result, _ in results]

    def sum(
        self, job: Callable[[], Sequence[np.ndarray]], like: Sequence[tuple[tuple[int, ...], str]]
    ) -> list[np.ndarray]:
        """The sums over ranks of the arrays that `job` gives, in one reduction whose last number counts failures."""
        edges = np.cumsum([0, *(np.prod(shape, dtype=int) for shape, _ in like)])
        local = np.zeros(edges[-1] + 1)
        failure: BaseException | None = None
        try:
            for start, array in zip(edges, job(), strict=False):
                local[start : start + array.size] = array.reshape(-1)
        except BaseException as error:
            failure, local[-1] = error, 1
        total = np.empty_like(local)
        for start in range(0, len(local), _PIECE):
            self._comm.Allreduce(local[start : start + _PIECE], total[start : start + _PIECE])
        if total[-1]:
            self.gather(lambda: _raise(failure))
        with np.errstate(over="ignore"):  # an overflow is reported by the step, with the term's name
            return [
                total[start:stop].reshape(shape).astype(dtype, copy=False)
                for start, stop, (shape, dtype) in zip(edges, edges[1:], like, strict=False)
            ]


def digest(arrays: Iterable[np.ndarray]) -> bytes:
    crc = 0
    for array in arrays:
        crc = zlib.crc32(np.ascontiguousarray(array).data, crc)
    return crc.to_bytes(4)


def require_same(facts: Sequence[Facts]) -> None:
    """Given every rank's facts, raise the same error on each if they differ."""
    for rank, theirs in enumerate(facts):
        for difference, first in facts[0].items():
            if (found := theirs.get(difference)) != first:
                values = "" if isinstance(first, bytes) else f" ({found}, not {first})"
                raise PinnionError(
                    f"Rank {rank} has {difference} than rank 0{values}. "
                    "Give every rank the same artifact, checkpoint and options."
                )


def _require_launched_alone() -> None:
    """A launcher that cannot talk to the MPI library starts each task as a world of its own."""
    name = next((name for name in _LAUNCHED if os.environ.get(name, "").isdecimal()), None)
    if name and int(os.environ[name]) > 1:
        raise PinnionError(
            f"{os.environ[name]} tasks were started ({name}), but MPI has joined none of them, so each would train "
            "alone. Use `srun --mpi=pmix` (see `srun --mpi=list`), or the mpirun of the library that mpi4py uses. "
            "For separate runs, leave out --mpi or comm."
        )


def _raise(failure: BaseException | None) -> None:
    if failure is not None:
        raise failure
