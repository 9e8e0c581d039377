"""Models on grids whose sizes are chosen at the call.

Cutting whole periods out of a grid changes a local model's answers only near the cut. So the model is compiled for
windows of up to a few sizes, and a host covers any grid with windows that overlap.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from operator import ge
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pinnion.export._trace.samples import sample
from pinnion.export.program.entries import named, row_entries
from pinnion.export.program.jaxprs import quick_options
from pinnion.export.program.stages import Arrays, Entry, Stage, StageCall
from pinnion.runtime import PinnionError
from pinnion.runtime.format import grids
from pinnion.runtime.format import manifest as stored
from pinnion.runtime.format.checks import largest_error, rounding
from pinnion.runtime.format.manifest import Array, Axis, Tile, to_stored

from ._plain import plain
from ._reach import SIZED, NotLocal
from ._sizing import Sizing
from ._tile import Tiled

_TILE_BYTES, _TILE_POINTS = 1 << 23, 1 << 14  # of the largest tile's widest array, without its halo
_BATCH = 16
_ROUNDINGS = 16  # other shapes are other code, with other rounding
_CALL_COST = 1 << 14  # in elements of arrays

Function = Callable[..., Any]
State = Mapping[str, np.ndarray]


def grid_entries(fn: Function, inputs: Mapping[str, Array], derivatives: bool, state: State) -> dict[str, Entry]:
    """`predict` for `fn(state, *inputs)`, and with `derivatives` its `jvp` and `vjp`."""
    if any(array.rows for array in inputs.values()):
        raise PinnionError(
            "export.rows and export.grid do not mix. Declare the rows as an axis of the grid, with None."
        )
    fullest = max(inputs.values(), key=lambda array: len(array.extents))
    inputs, count = {name: _aligned(array, fullest) for name, array in inputs.items()}, len(fullest.extents)
    sizing = Sizing(lambda state, given: named(fn(state, *map(given.get, inputs))), state, inputs, count)
    at_base = {name: array.on([sizing.base] * count) for name, array in inputs.items()}
    whole = row_entries(fn, at_base, derivatives, state)
    entries = {"predict": _entry("predict", whole["predict"], sizing, state)}
    if derivatives:
        local = row_entries(plain(fn, keep_derivatives=True), at_base, True, state)
        # An input that is shared along an axis has a sum along it as its cotangent, which is not local.
        own = [name for name, array in inputs.items() if len(array.extents) == count]
        for name, seeded, wanted in ("jvp", inputs, sizing.outputs), ("vjp", sizing.outputs, own):
            seeds = [array for array in seeded.values() if np.dtype(array.dtype).kind in "fc"]
            given = dict(zip(whole[name].inputs, [*inputs.values(), *seeds], strict=True))
            derived = Sizing(_function(local[name].stages[0], wanted), state, given, count, sizing.axes)
            entries[name] = _entry(name, whole[name], derived, state)
    return entries


def _aligned(array: Array, fullest: Array) -> Array:
    """An input with fewer Nones has the axes that broadcasting would give it, or else the grid's last."""
    axes = {extent.dim - len(fullest.shape): extent.axis for extent in fullest.extents}
    places = [extent.dim - len(array.shape) for extent in array.extents]
    if not axes.keys() >= set(places):
        axes = dict(zip(reversed(places), reversed(axes.values()), strict=False))
    return replace(array, extents=tuple(replace(x, axis=axes[n]) for x, n in zip(array.extents, places, strict=True)))


def _function(stage: Stage, wanted: Collection[str]) -> Function:
    def call(state: Arrays, inputs: Arrays) -> Arrays:
        results, _ = stage.fn(StageCall(state, inputs, {}, jnp.zeros(2, int), 0, "cpu"))
        return {name: result for name, result in results.items() if name in wanted}

    return call


def _entry(name: str, whole: Entry, sizing: Sizing, state: State) -> Entry:
    tiles, stages = [], []
    for periods in _tile_sizes(sizing):
        room = sizing.largest(periods)
        inputs = {
            key: Array(tuple(room[sizing.trace.inputs[key]].tolist()), a.dtype) for key, a in sizing.inputs.items()
        }
        inputs[grids.WINDOW] = Array((len(periods), 2), "int32")
        cost = _CALL_COST + sum(math.prod(room[shape].tolist()) for shape in sizing.trace.made)

        def run(call: StageCall, periods: Sequence[int] = periods) -> tuple[Arrays, Arrays]:
            return Tiled(sizing, periods, call.inputs[grids.WINDOW])(call.state, call.inputs), {}

        tiles.append(Tile(periods, cost, stored.Entry(inputs, {}, (), {}, "dict")))
        sizes = (count * axis.period for count, axis in zip(periods, sizing.axes, strict=True))
        stages.append(Stage(f"{name}_{'x'.join(map(str, sizes))}", run))
    returns: Any = "array" if name == "vjp" and len(sizing.outputs) == 1 else whole.returns
    grid = stored.Entry(sizing.inputs, sizing.outputs, (), {}, returns, axes=sizing.axes, tiles=tuple(tiles))
    _compare(_function(whole.stages[0], sizing.outputs), grid, stages, state)
    return Entry(sizing.inputs, stages, returns, list(sizing.outputs), grid=grid)


def _tile_sizes(sizing: Sizing) -> list[tuple[int, ...]]:
    """In periods. Tiles are wide along the axes that have a halo; one is also long along another, such as a batch."""
    axes, trace = sizing.axes, sizing.trace
    wide = [n for n, axis in enumerate(axes) if axis.lead + axis.trail + axis.period > 1] or [*range(len(axes))][-2:]
    itemsize = max(np.dtype(array.dtype).itemsize for array in sizing.outputs.values())
    widest = itemsize * max(math.prod(trace.numbers[shape].tolist()) for shape in trace.made) / sizing.base ** len(axes)
    side = min(_TILE_BYTES / widest, _TILE_POINTS) ** (1 / len(wide))

    def periods(number: int, axis: Axis, share: float) -> int:
        halo = axis.lead + axis.trail
        largest = max(round(side / axis.period) + halo, 2 * halo, axis.fewest) if number in wide else axis.fewest
        return max(math.ceil(largest * (share if number in wide else 1)), max(axis.least) // axis.period)

    shares = (1 / 256, 1 / 32, 1 / 4, 1) if len(wide) == 1 else (1 / 4, 1 / 2, 3 / 4, 1)
    found = [tuple(periods(n, axis, share) for n, axis in enumerate(axes)) for share in shares]
    for other in [n for n in range(len(axes)) if n not in wide][-1:]:
        found.append(tuple(count * (_BATCH if n == other else 1) for n, count in enumerate(found[0])))
    return list(dict.fromkeys(found))


def _compare(whole: Function, grid: stored.Entry, tiles: Sequence[Stage], state: State) -> None:
    """Tiles against the whole array, on a grid of several. The check vectors see only the tiles."""
    axes, random = grid.axes, np.random.default_rng(0)
    state = {  # zeros would hide a difference
        name: x + (x == 0) * random.uniform(0, 0.1, x.shape).astype(x.dtype) if x.dtype.kind == "f" else x
        for name, x in state.items()
    }
    fewest = [axis.fewest for axis in axes]
    tile, stage = next(pair for pair in zip(grid.tiles, tiles, strict=True) if all(map(ge, pair[0].periods, fewest)))
    sizes = [(count + 1) * a.period + max(a.least) % a.period for count, a in zip(tile.periods, axes, strict=True)]
    inputs = {name: sample(array.on(sizes), 0, seed) for seed, (name, array) in enumerate(grid.inputs.items())}
    outputs = {name: np.empty(array.on(sizes).shape, array.dtype) for name, array in grid.outputs.items()}
    tiled, whole = (jax.jit(f, compiler_options=quick_options()) for f in (_function(stage, outputs), whole))
    for window in grids.plan(replace(grid, tiles=(tile,)), sizes)[1]:
        window.deliver(grid, jax.device_get(tiled(state, window.inputs(grid, tile, inputs))), outputs)
    for name, answer in whole(state, inputs).items():
        result, answer = to_stored(outputs[name]), to_stored(np.asarray(answer))
        if result.shape != answer.shape or largest_error(result, answer) > _ROUNDINGS * rounding(answer):
            raise NotLocal(f"'{name}'", f"{SIZED}, since at {' by '.join(map(str, sizes))} its tiles give other values")
