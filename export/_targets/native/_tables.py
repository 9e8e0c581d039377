"""The tables from which the support code runs a program. `support/tables.h` has their types in C."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pinnion.runtime import PinnionError
from pinnion.runtime.format.checkpoint import FORMAT
from pinnion.runtime.format.checks import Case
from pinnion.runtime.format.manifest import (
    REPORT,
    STEP,
    WORK,
    Array,
    Axis,
    Entry,
    Function,
    Manifest,
    Stage,
    Tile,
    to_stored,
)
from pinnion.runtime.format.slots import TRAINING_ONLY, parse_slot

from ._blob import Blob
from ._interface import Procedure, procedure
from ._memory import aligned

Location = tuple[str, int, int]  # its place, its index there, and the caller's array if it has rows
Sample = tuple[int, int, int]  # its offset in the blob, the bytes that are there, and the bytes that they repeat to

_STAGED_BYTES, _MOST_STAGED_ROWS = 1 << 24, 1 << 16  # of rows that a GPU converts, or has from the host, at a time
_LEAST_PINNED_BYTES = 1 << 20
_MOST_PERIODS = 256  # that are tried


@dataclass(frozen=True)
class Placed:
    """An array in its stored form, at an offset."""

    name: str
    type: str
    rows: bool
    pairs: bool
    shape: tuple[int, ...]
    count: int
    bytes: int
    offset: int
    gpu_offset: int = 0


@dataclass(frozen=True)
class Code:
    """The functions that a library has for the CPU, or for one GPU target. `support/tables.h` explains their kinds."""

    symbol: str  # each one's name in C, with {} for its own
    cases: Sequence[Case]
    lenient: Collection[str] = ()
    in_place: Collection[str] = ()
    any_rows: Collection[str] = ()

    @property
    def names(self) -> set[str]:
        return {case.function.name for case in self.cases}


class Callee(NamedTuple):
    function: Function
    inputs: list[Location]
    outputs: list[Location]


Stages = list[tuple[Stage, list[Callee]]]


@dataclass(frozen=True)
class EntryTable:
    call: Procedure
    values: list[Placed]
    parameters: list[int]  # indices in `values`, as is `report`
    report: int | None
    stages: list[Stages]  # the CPU's, and then each GPU target's
    packing: Callee | None
    writes_state: bool
    value_bytes: int
    gpu_value_bytes: int
    gpu_rows: int
    axes: Sequence[Axis]
    tiles: list[tuple[Tile, EntryTable]]

    @property
    def staged_bytes(self) -> int:
        """What a GPU's call may need of pinned memory."""
        arrays = [self.values[index] for index in (*self.parameters, *[self.report or 0] * (self.report is not None))]
        return sum(aligned(array.bytes * (self.gpu_rows if array.rows else 1)) for array in arrays)

    @property
    def one_row(self) -> Callee | None:
        """For `predict`, the function for one row. It has a path of its own, since it may take only 30 ns."""
        if self.tiles:
            return None
        (stage, (callee, *_)), *later = self.stages[0]
        plain = stage.kind == "map" and not later and all(place != "IN_WORK" for place, _, _ in callee.inputs)
        return callee if self.call.quick and plain and callee.function.rows == 1 else None


@dataclass(frozen=True)
class Tables:
    states: list[Placed]  # in the order of their names' bytes, which is that of a checkpoint's checksum
    first_state: list[int]  # offsets in the blob
    step_index: int
    entries: list[EntryTable]
    state_bytes: int

    @property
    def staged(self) -> list[EntryTable]:
        """Those that have stages: each entry point, or its tiles."""
        return [each for entry in self.entries for each in [table for _, table in entry.tiles] or [entry]]

    @property
    def pinned_bytes(self) -> int:
        states = (aligned(array.bytes) for array in self.states)
        return max(_LEAST_PINNED_BYTES, *states, *(entry.staged_bytes for entry in self.staged))


class Answer(NamedTuple):
    name: str
    type: str
    data: Sample
    tolerance: float


class Check(NamedTuple):
    function: str
    workers: int
    inputs: list[Sample]  # for each worker in turn
    work: list[int]
    storage: list[int]  # for a function that is given a buffer for each result: offsets in a handle's values
    answers: list[Answer]


@dataclass(frozen=True)
class Checkpoint:
    """The parts of a checkpoint that are the same each time."""

    header_offset: int  # in the blob
    header_bytes: int
    crc_position: int
    order: list[int]  # of the arrays in the file
    bytes: int
    format: int = FORMAT
    training_only: tuple[str, ...] = TRAINING_ONLY


def lay_out(
    manifest: Manifest, calls: Sequence[Procedure], codes: Sequence[Code], state: Mapping[str, np.ndarray], blob: Blob
) -> Tables:
    """The tables for the CPU's code and then each GPU's. The first state is added to `blob`."""
    names = sorted(manifest.state, key=str.encode)
    states, state_bytes = _place([(name, manifest.state[name]) for name in names], 0)
    kept = sum(aligned(array.nbytes) for entry in manifest.staged for array in _packed(entry).values())
    entries = [_entry(manifest.entries[call.label], call, names, codes, kept) for call in calls]
    return Tables(
        states=states,
        first_state=[blob.add(to_stored(state[name]).tobytes()) for name in names],
        step_index=names.index(STEP) if STEP in names else -1,
        entries=entries,
        state_bytes=state_bytes,
    )


def checks(code: Code, target: int, tables: Tables, blob: Blob) -> list[Check]:
    """The self-test of the CPU, which is `target` 0, or of a GPU. Its arrays are added to `blob`."""
    storage: dict[str, list[int]] = {
        callee.function.name: [
            entry.values[index].offset for _, index, _ in callee.inputs[len(callee.function.inputs) :]
        ]
        for entry in tables.staged
        for _, callees in entry.stages[target]
        for callee in callees
    } | {entry.packing.function.name: [] for entry in tables.staged if entry.packing}

    def sample(array: np.ndarray) -> Sample:
        start = array[: _period(array)] if target and array.ndim else array
        return blob.add(start.tobytes()), start.nbytes, array.nbytes

    found = []
    for case in (case for case in code.cases if case.function.name in storage):
        function, name = case.function, case.function.name
        answers = [
            Answer(parse_slot(slot).name, _type(answer.dtype.name), sample(answer), tolerance)
            for slot, answer, tolerance in zip(function.outputs, case.answers, case.tolerances, strict=True)
        ]
        given = dict(zip(function.inputs, case.inputs, strict=True))
        alone = [len(case.answers[0]), 0] if name in code.any_rows else given.get(WORK, (0, 1))
        works = np.array(
            [[worker, case.workers] for worker in range(case.workers)] if case.workers > 1 else [alone], "i4"
        )
        inputs = [sample(work if slot == WORK else array) for work in works for slot, array in given.items()]
        found.append(Check(name, case.workers, inputs, works.ravel().tolist(), storage[name], answers))
    return found


def _period(array: np.ndarray) -> int:
    """The fewest first rows that, repeated, give all the rest."""
    rows = np.frombuffer(array.tobytes(), np.uint8).reshape(len(array), array[:1].nbytes)
    alike = np.flatnonzero((rows == rows[:1]).all(1))[1:_MOST_PERIODS]
    return next((int(count) for count in alike if np.array_equal(rows[count:], rows[:-count])), len(rows))


def checkpoint(states: Sequence[Placed], identity: str, blob: Blob) -> Checkpoint:
    """Add a checkpoint's header to `blob`. Wider types come first in the file, so that each array is aligned."""
    order = sorted(range(len(states)), key=lambda i: -int(states[i].type[1:]))
    fields: dict[str, object] = {"__metadata__": {"crc32": "00000000", "format": str(FORMAT), "identity": identity}}
    size = 0
    for array in (states[i] for i in order):
        fields[array.name] = {"dtype": array.type, "shape": array.shape, "data_offsets": [size, size + array.bytes]}
        size += array.bytes
    text = json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return Checkpoint(blob.add(header), len(header), header.index(b"00000000"), order, len(header) + size)


def _packed(entry: Entry) -> dict[str, Array]:
    names = [parse_slot(slot).name for slot in entry.packing.functions[0].outputs] if entry.packing else []
    return {name: entry.values[name] for name in names}


def _entry(entry: Entry, call: Procedure, states: list[str], codes: Sequence[Code], kept: int) -> EntryTable:
    """A handle's values start with the `kept` bytes of packed weights, which no other entry point may write over."""
    # A value is known by its name and by whether it is a result, since an output may be named as an input is.
    arrays = {(name, False): array for name, array in entry.inputs.items()}
    packed = _packed(entry)
    arrays |= {(name, True): array for name, array in (entry.values or entry.outputs).items() if name not in packed}
    named = [(name, array) for (name, _), array in arrays.items()]
    arrays |= {(name, True): array for name, array in packed.items()}  # last in `keys`, as in `values`
    keys = list(arrays)
    carriers = {(parameter.value, parameter.output): i for i, parameter in enumerate(call.parameters)}

    def slot(text: str) -> Location:
        space, name = parse_slot(text)
        key = (name, space == "value")
        if text == WORK:
            return "IN_WORK", 0, 0
        if space == "state":
            return "IN_STATE", states.index(name), 0
        if not arrays[key].rows:
            return "IN_VALUES", keys.index(key), 0
        if key not in carriers:
            raise PinnionError(
                f"The native target allocates no memory for rows, so it cannot hand '{name}' from one stage of "
                f"'{call.label}' to another. Make it an output, or join the stages."
            )
        return "IN_ROWS", keys.index(key), carriers[key]

    def callee(stage: Stage, function: Function, code: Code) -> Callee:
        outputs = [slot(text) for text in function.outputs]
        takes_storage = stage.kind == "map" and function.name not in code.in_place
        storage = [("IN_VALUES", index, 0) for _, index, _ in outputs if takes_storage]
        return Callee(function, [slot(text) for text in function.inputs] + storage, outputs)

    stages = [
        [(stage, [callee(stage, f, code) for f in stage.functions if f.name in code.names]) for stage in entry.stages]
        for code in codes
    ]
    callees, *on_gpus = ([callee for _, group in own for callee in group] for own in stages)
    row_bytes = max(1, sum(array.nbytes for array in arrays.values() if array.rows))
    gpu_rows = max(
        (
            max(
                c.function.rows, min(_STAGED_BYTES // row_bytes, _MOST_STAGED_ROWS) * (c.function.name in code.any_rows)
            )
            for code, own in zip(codes[1:], on_gpus, strict=True)
            for c in own
        ),
        default=0,
    )
    values, size = _place(named, max((c.function.rows for c in callees), default=0), kept)
    on_a_gpu, gpu_size = _place(named, gpu_rows)
    values = [replace(value, gpu_offset=other.offset) for value, other in zip(values, on_a_gpu, strict=True)]
    values += _place(packed.items(), 0)[0]
    parameters = [keys.index(key) for key in carriers]
    report = keys.index((REPORT, True)) if entry.returns == "report" else None
    if report is not None and call.reports:  # the losses are the report without its last number
        whole, count = values[report], len(call.reports)
        losses = replace(whole, name="losses", shape=(count,), count=count, bytes=whole.bytes // whole.count * count)
        parameters[-1] = len(values)
        values.append(losses)
    writes_state = any(place == "IN_STATE" for callee in callees for place, _, _ in callee.outputs)
    tiles = [(t, _entry(t.entry, procedure(call.name, call.label, t.entry), states, codes, kept)) for t in entry.tiles]
    packing = callee(entry.packing, entry.packing.functions[0], codes[0]) if entry.packing else None
    return EntryTable(
        call, values, parameters, report, stages, packing, writes_state, size, gpu_size, gpu_rows, entry.axes, tiles
    )


def _place(arrays: Iterable[tuple[str, Array]], rows: int, start: int = 0) -> tuple[list[Placed], int]:
    """Arrays one after another, each aligned, and where they end."""
    placed, offset = [], start
    for name, array in arrays:
        stored = array.stored
        count, pairs = math.prod(stored.shape), array.dtype.startswith("complex")
        placed.append(Placed(name, _type(stored.dtype), array.rows, pairs, stored.shape, count, array.nbytes, offset))
        offset += aligned(array.nbytes * (rows if array.rows else 1))
    return placed, offset


def _type(dtype: str) -> str:
    """A dtype's name in safetensors, which the support code also uses."""
    return f"{dtype[0].upper()}{8 * np.dtype(dtype).itemsize}"
