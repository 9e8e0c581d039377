"""How a `cuda` or `hip` target runs its functions: as launches of pinnion's kernels, which the host only has to queue.

Such a target has four files: IREE's module, with the functions that are left to IREE (empty if none is);
then the kernels, as PTX or as a code object; their constants; and `Kernels`, as JSON. Format 1 has only the first.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

ADD_THREADS = 256


def add_kernel(dtype: str) -> str:
    """The kernel that sums over chunks, for float32, float64 and int32: `total[i] += term[i]` for i < work[0].

    It takes `total` and `term`, and has a thread for each element, in blocks of `ADD_THREADS`.
    """
    return f"add_{dtype}"


@dataclass(frozen=True)
class Launch:
    """A kernel's parameters are one address for each of `buffers`, and then the two int32 of `work`."""

    kernel: str
    blocks: int
    threads: int
    shared: int  # bytes of dynamic shared memory
    buffers: tuple[int, ...]  # places in the list: the function's inputs, its outputs, the scratch, the constants


@dataclass(frozen=True)
class Repeat:
    """`test`, then `body`, for as long as `test` leaves a 1 in the scratch at the byte `condition`.

    Where `turns` is known, `body` runs that often, and nothing is read back.
    """

    test: tuple[Launch | Repeat, ...]
    condition: int
    body: tuple[Launch | Repeat, ...]
    turns: int | None


@dataclass(frozen=True)
class Schedule:
    """One function. It writes every output whole, and no input. The slot `work` is passed by value, and has no address,
    though it keeps its place in the list of inputs.

    A "block" function of a "map" stage takes any number of rows, unpadded, as work = (rows, 0). Its last launch has
    a block for each `Function.rows` of them, but at most `Launch.blocks`. Its rows need only the alignment of their
    elements, and every other array needs that of 16 bytes.
    """

    steps: tuple[Launch | Repeat, ...]
    scratch: int  # bytes, which hold nothing from one call to the next

    def launches(self) -> Iterator[Launch]:
        """Each launch once, however often it is repeated."""
        for step in self.steps:
            yield from [step] if isinstance(step, Launch) else Schedule(step.test + step.body, 0).launches()


@dataclass(frozen=True)
class Kernels:
    """Every function of a target. A stage uses its "block" functions if these name them, and else its "gpu" ones."""

    schedules: dict[str, Schedule]
    left_to_iree: dict[str, str]  # with the reason
