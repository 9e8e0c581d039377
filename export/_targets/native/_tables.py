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
from pinnion.runtime.format.manifest import REPORT, STEP, WORK, Array, Entry, Function, Manifest, Stage, to_stored
from pinnion.runtime.format.slots import TRAINING_ONLY, parse_slot

from ._blob import Blob
from ._interface import Procedure
from ._memory import aligned

Location = tuple[str, int, int]  # its place, its index there, and the caller's array if it has rows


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


class Callee(NamedTuple):
    function: Function
    inputs: list[Location]
    outputs: list[Location]


@dataclass(frozen=True)
class EntryTable:
    call: Procedure
    values: list[Placed]
    parameters: list[int]  # indices in `values`, as is `report`
    report: int | None
    stages: list[tuple[Stage, list[Callee]]]
    writes_state: bool

    @property
    def one_row(self) -> Callee | None:
        """For `predict`, the function for one row. It has a path of its own, since it may take only 30 ns."""
        (stage, (callee, *_)), *later = self.stages
        plain = stage.kind == "map" and not later and all(place != "IN_WORK" for place, _, _ in callee.inputs)
        return callee if self.call.quick and plain and callee.function.rows == 1 else None


@dataclass(frozen=True)
class Tables:
    states: list[Placed]  # in the order of their names' bytes, which is that of a checkpoint's checksum
    first_state: list[int]  # offsets in the blob
    step_index: int
    entries: list[EntryTable]
    state_bytes: int
    value_bytes: int


class Answer(NamedTuple):
    name: str
    type: str
    size: int
    offset: int
    tolerance: float


class Check(NamedTuple):
    function: str
    workers: int
    inputs: list[int]  # offsets in the blob, for each worker in turn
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
    manifest: Manifest, calls: Sequence[Procedure], used: Collection[str], state: Mapping[str, np.ndarray], blob: Blob
) -> Tables:
    """The tables for the functions named in `used`. The first state is added to `blob`."""
    names = sorted(manifest.state, key=str.encode)
    states, state_bytes = _place([(name, manifest.state[name]) for name in names], 0)
    entries = [_entry(manifest.entries[call.label], call, names, used) for call in calls]
    return Tables(
        states=states,
        first_state=[blob.add(to_stored(state[name]).tobytes()) for name in names],
        step_index=names.index(STEP) if STEP in names else -1,
        entries=[table for table, _ in entries],
        state_bytes=state_bytes,
        value_bytes=max(size for _, size in entries),
    )


def checks(cases: Iterable[Case], tables: Tables, blob: Blob) -> list[Check]:
    """The self-test: those of `cases` whose functions the tables use. Their arrays are added to `blob`."""
    storage = {
        callee.function.name: [entry.values[index].offset for _, index, _ in callee.outputs if stage.kind == "map"]
        for entry in tables.entries
        for stage, callees in entry.stages
        for callee in callees
    }
    found = []
    for case in (case for case in cases if case.function.name in storage):
        answers = [
            Answer(parse_slot(slot).name, _type(answer.dtype.name), answer.size, blob.add(answer.tobytes()), tolerance)
            for slot, answer, tolerance in zip(case.function.outputs, case.answers, case.tolerances, strict=True)
        ]
        inputs = [
            blob.add((np.array([worker, case.workers], "i4") if slot == WORK and case.workers > 1 else array).tobytes())
            for worker in range(case.workers)
            for slot, array in zip(case.function.inputs, case.inputs, strict=True)
        ]
        found.append(Check(case.function.name, case.workers, inputs, storage[case.function.name], answers))
    return found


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


def _entry(entry: Entry, call: Procedure, states: list[str], used: Collection[str]) -> tuple[EntryTable, int]:
    """An entry point's table, and the bytes that its values need."""
    functions = [(stage, [f for f in stage.functions if f.name in used]) for stage in entry.stages]

    # A value is known by its name and by whether it is a result, since an output may be named as an input is.
    arrays = {(name, False): array for name, array in entry.inputs.items()}
    arrays |= {(name, True): array for name, array in entry.values.items()}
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

    def callee(stage: Stage, function: Function) -> Callee:
        outputs = [slot(text) for text in function.outputs]
        storage = [("IN_VALUES", index, 0) for _, index, _ in outputs if stage.kind == "map"]
        return Callee(function, [slot(text) for text in function.inputs] + storage, outputs)

    stages = [(stage, [callee(stage, function) for function in group]) for stage, group in functions]
    callees = [callee for _, group in stages for callee in group]
    values, size = _place([(name, array) for (name, _), array in arrays.items()], max(c.function.rows for c in callees))
    parameters = [keys.index(key) for key in carriers]
    report = keys.index((REPORT, True)) if entry.returns == "report" else None
    if report is not None and call.reports:  # the losses are the report without its last number
        whole, count = values[report], len(call.reports)
        losses = replace(whole, name="losses", shape=(count,), count=count, bytes=whole.bytes // whole.count * count)
        parameters[-1] = len(values)
        values.append(losses)
    writes_state = any(place == "IN_STATE" for callee in callees for place, _, _ in callee.outputs)
    return EntryTable(call, values, parameters, report, stages, writes_state), size


def _place(arrays: Iterable[tuple[str, Array]], rows: int) -> tuple[list[Placed], int]:
    """Arrays one after another, each aligned, and the bytes that they take."""
    placed, offset = [], 0
    for name, array in arrays:
        stored = array.stored
        count, pairs = math.prod(stored.shape), array.dtype.startswith("complex")
        placed.append(Placed(name, _type(stored.dtype), array.rows, pairs, stored.shape, count, array.nbytes, offset))
        offset += aligned(array.nbytes * (rows if array.rows else 1))
    return placed, offset


def _type(dtype: str) -> str:
    """A dtype's name in safetensors, which the support code also uses."""
    return f"{dtype[0].upper()}{8 * np.dtype(dtype).itemsize}"
