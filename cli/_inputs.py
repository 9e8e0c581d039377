"""From the columns of a data file to the inputs of an entry point."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pinnion.runtime import PinnionError
from pinnion.runtime.data.columns import Table, listed, matches
from pinnion.runtime.data.tables import open_table
from pinnion.runtime.format.manifest import Array, Manifest

if TYPE_CHECKING:
    from pinnion.export.program.stages import Program


def read_inputs(
    path: Path, manifest: Manifest | Program, entry: str, columns: Sequence[str] | None
) -> dict[str, np.ndarray]:
    """Each input of the entry point, in its dtype. The first axis is as long as the file makes it."""
    inputs = manifest.entries[entry].inputs
    labels = {name: column_names(name, row_shape(array)) for name, array in inputs.items()}
    coordinates = list(manifest.metadata.get("coordinates", ()))
    if [len(names) for names in labels.values()] == [len(coordinates)]:
        labels = dict.fromkeys(inputs, coordinates)
    table = open_table(path, columns or [label for names in labels.values() for label in names])
    outputs = [*(manifest.entries["predict"].outputs or ()), *manifest.metadata.get("fields", ())]
    if columns is None:
        table.refuse_titles([*inputs, *coordinates], outputs)
    (name, first), *others = inputs.items()
    if not others and table.names is None and any(extent.dim for extent in first.extents):  # a grid of numbers
        labels = {name: column_names(name, [len(_chosen(table, columns)) if columns else table.width])}
    arrays = _select(table, labels, columns, table.series([*inputs, *coordinates], outputs))
    return {name: _conform(arrays[name], array, f"{path}: '{name}'") for name, array in inputs.items()}


def row_shape(array: Array) -> tuple[int, ...]:
    """What one line of a table holds. For a fixed input, the lines are its first axis."""
    return array.shape if array.rows else array.shape[1:]


def column_names(name: str, shape: Sequence[int], first: int = 0) -> list[str]:
    width = math.prod(shape)
    return [name] if width == 1 else [f"{name}{index + first}" for index in range(width)]


def _select(
    table: Table, labels: Mapping[str, Sequence[str]], columns: Sequence[str] | None, series: list[int]
) -> dict[str, np.ndarray]:
    """`series` are the columns that may stand for a lone input, though they have other names."""
    if columns is None and table.array is not None and len(labels) == 1 and (table.names is None or series):
        return dict.fromkeys(labels, table.array())
    needed = [label for names in labels.values() for label in names]
    if columns is not None:
        indices = _chosen(table, columns)
    elif table.names is None:
        indices = list(range(table.width))
    else:
        found = {name: _named(table, name, names, needed) for name, names in labels.items()}
        if all(found.values()):
            return {name: _stack(table, found[name]) for name in labels}
        indices = series
        if len(labels) > 1 or len(indices) != len(needed):
            raise _mismatch(table, needed, len(labels))
    if len(indices) == len(labels) and any(table.read(index).ndim != 1 for index in indices):
        return {name: table.read(index) for name, index in zip(labels, indices, strict=True)}
    if len(indices) != len(needed):
        source = "--columns gives" if columns else f"{table.path} has"
        raise PinnionError(
            f"{source} {len(indices)} column(s), but the model takes {len(needed)}: {listed(needed)}. "
            "Give one row to a line, and choose among more columns with --columns."
        )
    remaining = iter(indices)
    return {name: _stack(table, [next(remaining) for _ in names]) for name, names in labels.items()}


def _chosen(table: Table, columns: Sequence[str]) -> list[int]:
    indices: list[int] = []
    for item in columns:
        if numbers := re.fullmatch(r"(\d+)(?:-(\d+))?", item):
            first, last = int(numbers[1]), int(numbers[2] or numbers[1])
            if not 1 <= first <= last <= table.width:
                raise PinnionError(f"--columns has {item}, but the columns of {table.path} are 1 to {table.width}.")
            indices += range(first - 1, last)
        elif table.names is None:
            raise PinnionError(
                f"--columns has '{item}', but {table.path} names no columns. Give their numbers, from 1."
            )
        else:
            indices += table.find([item])
    return indices


def _named(table: Table, name: str, labels: Sequence[str], needed: Sequence[str]) -> list[int]:
    """An input's columns by its labels, x0 to x2 or x1 to x3, or its one array in a .npz file. Empty if absent."""
    choices = [labels]
    if list(labels) == column_names(name, [len(labels)]) and len(labels) > 1:
        *from_one, beyond = column_names(name, [len(labels) + 1], first=1)
        if beyond not in needed and all(matches(table.names or (), [*from_one, beyond]).values()):
            return []  # the file's is wider than the model's
        choices.append(from_one)
    present = [choice for choice in choices if all(matches(table.names or (), choice).values())]
    if not present and table.header_line is None and matches(table.names or (), [name])[name]:
        present = [[name]]
    return table.find(present[0]) if len(present) == 1 else []


def _mismatch(table: Table, needed: Sequence[str], inputs: int) -> PinnionError:
    names = list(table.numeric_names.values())
    example = ",".join(names[: len(needed)]) if len(needed) <= 6 else f"1-{len(needed)}"
    remedy = f"say which to take, in the model's order, as in --columns {shlex.quote(example)}"
    return PinnionError(
        f"{table.place} has {listed(names)}, but the model takes {listed(needed)}. "
        f"Rename them, or {remedy if len(names) >= min(len(needed), inputs + 1) else 'add what is missing'}."
    )


def _stack(table: Table, indices: Sequence[int]) -> np.ndarray:
    columns = [table.read(index) for index in indices]
    if len(columns) == 1:
        return columns[0]
    if len(named := dict.fromkeys(filter(None, (table.axes[index] for index in indices if table.axes)))) > 1:
        axes = " and ".join(f"({', '.join(names)})" for names in named)
        raise PinnionError(f"{table.path} holds variables along {axes}, which make no rows. Save a list of points.")
    if len({column.shape for column in columns}) > 1 or columns[0].shape[1:] not in ((), (1,)):
        shapes = ", ".join(str(column.shape) for column in columns[:6])
        raise PinnionError(f"{table.path} holds arrays of shapes {shapes}. Give each one number for each row.")
    return np.column_stack(columns)


def _conform(values: np.ndarray, array: Array, place: str) -> np.ndarray:
    row = row_shape(array)
    if array.extents:  # the model checks its sizes
        values = values[(None,) * (len(array.shape) - values.ndim)]
    elif not array.rows and values.shape in (array.shape, (1,) * (not array.shape)):
        values = values.reshape(array.shape)
    elif values.ndim and values.shape[1:] in (row, (math.prod(row),), () if math.prod(row) == 1 else row):
        values = values.reshape(len(values), *row)
    elif array.rows and values.shape == row:
        values = values[None]
    else:
        raise PinnionError(f"{place} has shape {values.shape}, but the model takes {array}. Put each row first.")
    kind = np.dtype(array.dtype).kind
    if values.dtype.kind == "c" and kind != "c":
        raise PinnionError(f"{place} is complex, but the model takes {array}. Give real numbers.")
    with np.errstate(all="ignore"):
        converted = values.astype(array.dtype, copy=False)
    if (lost := ~np.isfinite(converted) if kind in "fc" else converted != values).any():
        where = np.argwhere(np.atleast_1d(lost))[0]
        value = np.atleast_1d(values)[tuple(where)]
        raise PinnionError(f"{place} has {value} in row {where[0] + 1}, which {array.dtype} cannot hold. Correct it.")
    return converted
