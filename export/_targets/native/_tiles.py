"""Finds the tile sizes of `predict` that give a row the same bits, so that its batch makes no difference to it.

A compiler may order a sum differently for each tile size, or for the last rows of a tile. Either changes the last bit.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from pinnion.runtime.format import checkpoint
from pinnion.runtime.format.checks import Case
from pinnion.runtime.format.manifest import Entry, Function, Manifest
from pinnion.runtime.format.slots import PARAMS, input_slot, is_under

from ._builder import LibraryBuilder

_ROWS = 512  # each is a chance to differ
_TYPICAL_TILE = 16  # between groups of the same size, the nearer to this is kept
_STATE = "shaken.safetensors"


def that_agree(
    builder: LibraryBuilder, manifest: Manifest, cases: Sequence[Case], state: Mapping[str, np.ndarray]
) -> list[Function]:
    """Of the functions of `predict`, whose `cases` these are, the largest group that agree in every place."""
    random = np.random.default_rng(0)
    shaken = {  # weights that start as zero would hide a difference
        name: (array + 0.01 * random.standard_normal(array.shape)).astype(array.dtype)
        for name, array in state.items()
        if is_under(name, PARAMS) and array.dtype.kind in "fc"
    }
    checkpoint.write(builder.folder / _STATE, manifest, {**state, **shaken})

    entry, largest = cases[-1].entry, cases[-1].function
    rows = max(_ROWS, largest.rows)
    known = dict(zip(largest.inputs, cases[-1].inputs, strict=True))  # inputs that suit the model
    inputs = {}
    for name, kind in entry.inputs.items():
        array = np.resize(known.get(input_slot(name), np.zeros(1, kind.stored.dtype)), kind.stored.full_shape(rows))
        if kind.rows and array.dtype.kind == "f":
            array *= random.uniform(0.9, 1, array.shape)
        inputs[name] = array

    groups = defaultdict(list)
    for function in (case.function for case in cases):
        bits = _predict(builder, entry, inputs, np.arange(rows), function.rows)
        if function.rows == 1 or bits == _predict(builder, entry, inputs, random.permutation(rows), function.rows):
            groups[bits].append(function)
    return max(groups.values(), key=_merit)


def _merit(group: list[Function]) -> tuple[int, float]:
    return len(group), -min(abs(math.log(function.rows / _TYPICAL_TILE)) for function in group)


def _predict(
    builder: LibraryBuilder, entry: Entry, inputs: Mapping[str, np.ndarray], order: np.ndarray, tile: int
) -> bytes:
    """The outputs, when the rows are taken in `order`, one whole tile a call. All NaNs count as the same."""
    calls = np.resize(order, (-(-len(order) // tile), tile))
    given = [(array[rows] if entry.inputs[name].rows else array) for rows in calls for name, array in inputs.items()]
    sizes = [kind.nbytes * (tile if kind.rows else 1) for kind in (*entry.inputs.values(), *entry.outputs.values())]
    written = builder.check(_STATE, tile, *sizes, given=b"".join(array.tobytes() for array in given))
    one_call = np.dtype([("", kind.stored.dtype, kind.stored.full_shape(tile)) for kind in entry.outputs.values()])
    results = np.frombuffer(written, one_call)
    outputs = [np.concatenate(results[field])[np.argsort(order)] for field in one_call.names or ()]
    return b"".join(np.nan_to_num(output).tobytes() for output in outputs)
