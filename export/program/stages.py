"""Programs: pure JAX functions over named state and named inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from pinnion.runtime.format import manifest
from pinnion.runtime.format.history import BITS
from pinnion.runtime.format.manifest import HISTORY, STEP, Array, Family, Kind

Arrays = Mapping[str, jax.Array]


@dataclass
class StageCall:
    """What a stage's function is given. Only what it uses becomes an argument of the compiled function."""

    state: Arrays  # with the changes of earlier stages
    inputs: Arrays  # the entry point's
    values: Arrays  # those that earlier stages gave
    work: jax.Array  # two int32; see `Kind`
    tile: int  # in a "sum" stage over rows: how many rows to work on at a time
    _family: Family
    asked_family: bool = False  # a stage that never asks is traced once for all devices
    workers: int = 1  # a "split" stage says here how many workers it can keep busy

    @property
    def family(self) -> Family:
        """Each wants tiles of another size. The results must not depend on this beyond rounding."""
        self.asked_family = True
        return self._family

    @property
    def last_loss(self) -> jax.Array:
        """What the step before this one reported first, or NaN."""
        row = history_row(self.state[STEP])
        return jax.lax.dynamic_index_in_dim(self.state[HISTORY], row, keepdims=False, allow_negative_indices=False)[0]


def history_row(step: jax.Array) -> jax.Array:
    """As `runtime.format.history.row_of`."""
    shift = jnp.sum(step >= 2 ** np.arange(BITS + 1, 31, dtype=np.int32), dtype=np.int32)
    return (shift << BITS) + (step >> shift)


@dataclass(frozen=True)
class Stage:
    """One compiled piece of an entry point. `fn` returns new values, and the state that it changes.

    A stage's name is an identifier, and one name means one stage throughout a program. It runs in the steps `first`,
    `first + every`, ... before `until`. A value has one shape throughout an entry point.
    """

    name: str
    fn: Callable[[StageCall], tuple[Arrays, Arrays]]
    kind: Kind = "once"
    first: int = 0
    until: int | None = None
    every: int = 1


@dataclass(frozen=True)
class Entry:
    """An entry point: stages, run in order.

    `returns` is "report" for a training step. There, a stage that gives the value `LOSSES` (a real vector, one number
    for each name in `reports`) ends the step, and exactly one such "once" stage is due in each step, last. The build
    adds the step count, the history and the test for NaN to that stage; `call.state[STEP]` can be read by any stage.
    `loops` names the runs of stages that are also compiled together, to take several steps in one call.
    """

    inputs: Mapping[str, Array]
    stages: Sequence[Stage]
    returns: Literal["array", "dict", "tuple", "report"] = "array"
    outputs: Sequence[str] | None = None  # None: the values of the last stage
    reports: Sequence[str] = ()
    loops: Sequence[Sequence[str]] = ()
    grid: manifest.Entry | None = None  # on a grid, all but the tiles' code, which is one of `stages` for each


LOSSES = "losses"


@dataclass(frozen=True)
class Program:
    """What `export.build` compiles. Made by `export.inference`, `export.training` or `train.program`.

    State whose name starts with "params/" is the trained weights, which a training step must leave finite.
    "optimizer/", "training/" and "random/" are for state that only training needs.
    """

    state: Mapping[str, np.ndarray]
    entries: Mapping[str, Entry]
    identity: str = ""
    metadata: Mapping[str, Any] = field(default_factory=dict)  # JSON, copied to the manifest
    examples: Mapping[str, np.ndarray] = field(default_factory=dict)  # of some inputs, for the check vectors

    def __repr__(self) -> str:
        return f"<Program with the entry points {', '.join(self.entries)}>"

    @property
    def x64(self) -> bool:
        """Whether it is traced with 64-bit types. A float32 program is not, so that none creep in."""
        return is_wide(self.state, *(entry.inputs for entry in self.entries.values()))


def is_wide(*groups: Mapping[str, Array] | Mapping[str, np.ndarray]) -> bool:
    """Whether any of these arrays needs JAX's 64-bit types."""
    dtypes = {np.dtype(array.dtype).name for group in groups for array in group.values()}
    return not dtypes.isdisjoint(("float64", "complex128", "int64", "uint64"))
