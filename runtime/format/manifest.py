"""The artifact format: what a manifest holds. `docs/format.md` describes the same for readers.

An entry point is a short list of stages. Each stage is a compiled function (one for each tile size) that reads and
writes *slots*:

    state/NAME   the program's state. What an entry point writes here is kept only if the whole entry point succeeds.
    input/NAME   the entry point's inputs.
    value/NAME   its outputs, and whatever one stage hands to a later one.
    work         two int32 from the host, which say what share of the work this call is (see `Kind`).

Compiled functions, check vectors and checkpoints hold no complex numbers and no booleans: see `Array.stored`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from .slots import TRAINING, parse_slot

FORMAT = 2

MANIFEST = "manifest.json"
STATE = "state.safetensors"
CHECKS = "checks.safetensors"

WORK = "work"
STEP = TRAINING + "step"  # state, int32: the steps taken so far
HISTORY = TRAINING + "history"  # state: see `history.py`
REPORT = "report"  # the value that a training entry point ends with: its `reports`, then how many good steps it took

DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)

Family = Literal["cpu", "gpu", "block", "inline"]
"""What runs one call of a function: a CPU thread, a whole GPU, or one block of a GPU's threads.

Many "block" calls run side by side in one launch, as many CPU threads would: each takes a tile of a "map" stage, or is
a worker of a "split" stage. An "inline" function is only for that target, where the CPU's need `Entry.packing`.
"""

FAMILIES: tuple[Family, ...] = ("cpu", "gpu", "block", "inline")

Kind = Literal["once", "map", "sum", "split"]
"""How the host runs a stage.

once    One call.
map     The rows are cut into tiles, and a short tile is padded with a real row. Every output has a row for each row.
sum     The rows are cut into chunks of at most `Function.rows`, each padded with a real row to a multiple of
        `Function.tile`; work = (real rows in the chunk, index of its first row). Values are summed over chunks, threads
        and ranks, and state is taken from the first chunk. With no `rows` input there is one chunk, of one row.
split   One call for each worker; work = (this worker, all workers). Values are summed, and no state is written.
"""


@dataclass(frozen=True)
class Extent:
    """How the size of an array's axis `dim` follows the size n of a grid's `axis`. It grows by `step` each period."""

    dim: int
    axis: int
    step: int = 1
    offsets: tuple[int, ...] = (0,)  # one for each remainder of n in a period

    def size(self, n: int) -> int:
        periods, remainder = divmod(n, len(self.offsets))
        return self.step * periods + self.offsets[remainder]

    def __str__(self) -> str:
        slope = Fraction(self.step, len(self.offsets))
        text = f"{slope.numerator}*" * (slope.numerator > 1) + f"n{self.axis + 1}"
        if slope.denominator > 1:
            text += f"/{slope.denominator}"
        text += f" {'+-'[self.offsets[0] < 0]} {abs(self.offsets[0])}" * bool(self.offsets[0])
        return "about " * any(size != self.offsets[0] + slope * n for n, size in enumerate(self.offsets)) + text


@dataclass(frozen=True)
class Array:
    """A shape and a dtype. With `rows`, `shape` is that of one row, and a leading axis of any length comes first.

    With `extents` it lies on a grid, and `shape` has a 1 for each size that is chosen at the call.
    """

    shape: tuple[int, ...]
    dtype: str
    rows: bool = False
    extents: tuple[Extent, ...] = ()

    @property
    def stored(self) -> Array:
        """As compiled code and files hold it: complex as reals with a last axis of 2, and bool as uint8."""
        if self.dtype.startswith("complex"):
            return Array((*self.shape, 2), np.finfo(self.dtype).dtype.name, self.rows)
        return Array(self.shape, "uint8", self.rows) if self.dtype == "bool" else self

    @functools.cached_property
    def nbytes(self) -> int:
        """The size of the array, or of one row."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def full_shape(self, rows: int) -> tuple[int, ...]:
        return (rows, *self.shape) if self.rows else self.shape

    def on(self, sizes: Sequence[int]) -> Array:
        """On a grid of these sizes."""
        chosen = {extent.dim: extent.size(sizes[extent.axis]) for extent in self.extents}
        return Array(tuple(chosen.get(dim, size) for dim, size in enumerate(self.shape)), self.dtype, self.rows)

    @property
    def labels(self) -> list[str]:
        """The size of each axis, as text."""
        chosen = {extent.dim: extent for extent in self.extents}
        return ["n"] * self.rows + [str(chosen.get(dim, size)) for dim, size in enumerate(self.shape)]

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(self.labels)}]"


def to_stored(array: np.ndarray) -> np.ndarray:
    """A contiguous array in the form of `Array.stored`; a view where that is possible."""
    array = np.asarray(array, order="C")
    if array.dtype.kind == "c":
        return array[..., None].view(array.real.dtype)
    return array.view(np.uint8) if array.dtype.kind == "b" else array


def from_stored(array: np.ndarray, dtype: str) -> np.ndarray:
    """The inverse of `to_stored`, as a view."""
    return array.view(dtype)[..., 0] if dtype.startswith("complex") else array.view(dtype)


@dataclass(frozen=True)
class Function:
    """One StableHLO function, whose arguments and results are these slots in order.

    In an IREE module, a function of a "map" stage also takes a buffer for each result, and writes the result there.
    """

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    families: tuple[Family, ...]  # the kinds of device that it is compiled for
    rows: int = 0  # the leading axis of its `rows` values
    tile: int = 0  # how many of those rows it works on at a time
    workers: int = 0  # in a "split" stage: how many workers it can keep busy, if that is known

    @property
    def file(self) -> str:
        return f"stablehlo/{self.name}.mlirbc"


@dataclass(frozen=True)
class Stage:
    """One piece of an entry point, run in the steps `first`, `first + every`, ... that come before `until`."""

    name: str
    kind: Kind
    functions: tuple[Function, ...]  # smallest first
    first: int = 0
    until: int | None = None
    every: int = 1

    def due(self, step: int) -> bool:
        return self.first <= step < (math.inf if self.until is None else self.until) and (
            (step - self.first) % self.every == 0
        )


@dataclass(frozen=True)
class Loop:
    """Several steps in one call, for steps in which exactly `stages` are due; work = (steps, 0).

    It stops at a step that is not finite. The host then drops its results and asks for only the good steps.
    """

    stages: tuple[str, ...]
    functions: tuple[Function, ...]


@dataclass(frozen=True)
class Axis:
    """An axis of a grid. A model repeats itself along it after a *period*, which is the product of its strides.

    A window of the grid starts at a whole period, and its size has the grid's own remainder. The model gives it the
    whole grid's answers, but for `lead` periods at its start and `trail` at its end, unless those are the grid's.
    """

    least: tuple[int, ...]  # for each remainder, the smallest size that the model takes, or 0 if it takes none
    lead: int
    trail: int
    fewest: int  # the periods that a window needs, unless it is the whole axis
    wraps: bool  # each end's answers depend on the other end, so one window holds both

    @property
    def period(self) -> int:
        return len(self.least)


@dataclass(frozen=True)
class Tile:
    """The model on a window of at most `periods` along each axis, which lies at the start of `entry`'s arrays.

    Its last input has, for each axis, how many periods the window is short of that, and then its remainder.
    """

    periods: tuple[int, ...]
    cost: int  # of a call, in proportion to that of the other tiles
    entry: Entry


@dataclass(frozen=True)
class Entry:
    """An entry point. An output named "y/x" is `result["y"]["x"]` in Python. One on a grid has tiles, not stages."""

    inputs: dict[str, Array]
    outputs: dict[str, Array]
    stages: tuple[Stage, ...]
    values: dict[str, Array]  # every `value/` slot: the outputs, and those between stages
    returns: Literal["array", "dict", "tuple", "report"]  # "report" marks a training step
    reports: tuple[str, ...] = ()  # the names of the losses and metrics in `REPORT`
    loops: tuple[Loop, ...] = ()
    axes: tuple[Axis, ...] = ()
    tiles: tuple[Tile, ...] = ()
    packing: Stage | None = None  # from the state to values that the CPU's functions read, and that last as long as it

    @property
    def all_stages(self) -> list[Stage]:
        return [self.packing, *self.stages] if self.packing else list(self.stages)

    @property
    def staged(self) -> list[Entry]:
        """What has the stages: itself, or its tiles."""
        return [tile.entry for tile in self.tiles] or [self]

    @property
    def trains(self) -> bool:
        """Whether it is a training step, or the half of one that sums over a batch. Others leave the state alone."""
        return self.returns == "report" or any(stage.kind == "sum" for stage in self.stages)


@dataclass(frozen=True)
class Check:
    """A function's check vector, as names of arrays in `CHECKS`. Rows are repeated to fill the function's tile."""

    inputs: tuple[str, ...]
    answers: tuple[str, ...]  # JAX's
    tolerances: tuple[float, ...]  # the largest absolute error allowed in each answer
    more: tuple[Check, ...] = ()  # the function's other vectors


@dataclass(frozen=True)
class Coverage:
    """How much of a function for a CPU runs on pinnion's kernels."""

    function: str
    own: int  # dispatches
    left_to_iree: tuple[str, ...]  # for each of the others, the reason


@dataclass(frozen=True)
class BuiltTarget:
    """What one target gave."""

    name: str  # in full: "cpu:znver3", "cuda:sm_80", "hip:gfx90a", "vulkan", "native:x86-64-v3", "inline"
    files: tuple[str, ...]  # for a target that the runtime loads, first the IREE module; see also `launches`
    machine: str = ""  # for CPU code, the architecture: "x86_64", "aarch64"
    features: tuple[str, ...] = ()  # for CPU code, the features that it needs, by LLVM's names
    flags: tuple[str, ...] = ()  # the compiler flags that were chosen for it
    checked: bool = False  # whether its build ran the check vectors on it
    coverage: tuple[Coverage, ...] = ()  # for CPU code that has pinnion's kernels
    why_iree: str = ""  # why it has none of pinnion's kernels

    @property
    def backend(self) -> str:
        return self.name.partition(":")[0]


@dataclass(frozen=True)
class Manifest:
    name: str
    state: dict[str, Array]
    entries: dict[str, Entry]
    checks: dict[str, Check] = field(default_factory=dict)  # by function
    targets: tuple[BuiltTarget, ...] = ()
    checksums: dict[str, str] = field(default_factory=dict)  # SHA-256 of each file but `MANIFEST` and `STATE`
    exported_state: str = ""  # SHA-256 of `STATE` as it was exported, to tell whether it has been changed since
    versions: dict[str, str] = field(default_factory=dict)
    identity: str = ""  # tells apart programs whose state has the same shapes, such as PINNs of two equations
    metadata: dict[str, Any] = field(default_factory=dict)
    format: int = FORMAT

    @property
    def staged(self) -> list[Entry]:
        return [each for entry in self.entries.values() for each in entry.staged]

    def functions(self, family: Family) -> list[tuple[Entry, Function]]:
        """The functions in a module for `family`, each once, with an entry point that calls it."""
        found: dict[str, tuple[Entry, Function]] = {}
        for entry in self.staged:
            groups: list[Stage | Loop] = [*entry.all_stages, *entry.loops]
            for group in groups:
                for function in group.functions:
                    if family in function.families:
                        found.setdefault(function.name, (entry, function))
        return list(found.values())

    def mapped(self) -> dict[str, Function]:
        """The functions of the "map" stages, by name."""
        stages = [stage for entry in self.entries.values() for stage in entry.stages if stage.kind == "map"]
        return {function.name: function for stage in stages for function in stage.functions}

    def slot(self, entry: Entry, slot: str) -> Array:
        """The shape and dtype of a slot of `entry`."""
        space, name = parse_slot(slot)
        if slot == WORK:
            return Array((2,), "int32")
        return {"state": self.state, "input": entry.inputs, "value": entry.values}[space][name]
