"""Entry points on a grid. The host cuts it into windows, and gives each to a tile."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from pinnion.runtime._devices.interface import Context, Memory
from pinnion.runtime.format import grids
from pinnion.runtime.format.manifest import Entry, from_stored
from pinnion.runtime.format.slots import input_slot, value_slot

from . import arguments, transfer
from .workers import Workers


def run(
    workers: Workers, entry: Entry, state: Mapping[str, Memory], inputs: Mapping[str, Any], out: Any
) -> dict[str, np.ndarray]:
    """The outputs, by name: new arrays, or those of `out`."""
    device, sizes = workers.module.device, grids.sizes_of(entry, inputs)
    wanted = grids.sized(entry, sizes)
    if out is None:
        outputs = {name: np.empty(array.shape, array.dtype) for name, array in wanted.outputs.items()}
    else:
        outputs = arguments.destinations(wanted, out, 0)
        shared = {name for name in inputs for output in outputs.values() if np.may_share_memory(inputs[name], output)}
        inputs = {name: array.copy() if name in shared else array for name, array in inputs.items()}
    tile, windows = grids.plan(entry, sizes)
    (function,), threads = workers.module.functions(tile.entry.stages[0]), min(workers.threads, len(windows))

    def share(context: Context, part: int) -> None:
        for window in windows[part::threads]:
            given = window.inputs(entry, tile, inputs)
            slots = {input_slot(name): transfer.whole(device, given[name], a) for name, a in tile.entry.inputs.items()}
            held = context.call(function, {**state, **slots}, (0, 1))
            results = {
                name: from_stored(device.peek(held[value_slot(name)], a.stored.shape, a.stored.dtype), a.dtype)
                for name, a in tile.entry.outputs.items()
            }
            window.deliver(entry, results, outputs)

    workers.share(threads, share)
    return outputs
