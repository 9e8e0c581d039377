"""Stages that run before some steps: new points, and new weights for the terms."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pinnion.export.program.stages import Arrays, Stage, StageCall
from pinnion.runtime.format.manifest import STEP
from pinnion.train._geometry import points
from pinnion.train._networks.ansatz import Ansatz
from pinnion.train._problems.regions import Region

from .objective import (
    GPU_TILE,
    KEY,
    POINTS,
    POOLS,
    WEIGHTS,
    Group,
    Objective,
    State,
    Tile,
    as_state,
    data_of,
    packed,
    unpacked,
)

SMOOTHING = 0.9  # how much of a term's weight outlasts one balancing


def draw(ansatz: Ansatz, regions: Sequence[Region], every: int) -> list[Stage]:
    """Fresh points for each of `regions`."""

    def fn(call: StageCall) -> tuple[Arrays, Arrays]:
        state, changes = call.state, dict[str, jax.Array]()
        for stream, region in enumerate(regions):
            streams, box = [state[STEP], stream, 0], ansatz.at(state).box_of(region)
            x = points.scatter(state[KEY], streams, box, state[POINTS + region.name])
            rows = _in_part(state, streams, region, x) if region.part else x
            changes |= as_state(region, *unpacked(rows, x.shape[1]))
        return {}, changes

    return [Stage("draw", fn, first=every * (every > 1), every=every)]


def _in_part(state: State, streams: Sequence[Any], region: Region, x: jax.Array) -> jax.Array:
    """Rows of the region's pool, which keep those coordinates of `x` that its part leaves free."""
    assert region.part
    rows = points.from_pool(state[KEY], [*streams, 1], state[POOLS + region.name], len(x))
    is_free = np.isin(np.arange(rows.shape[1]), np.setdiff1d(np.arange(x.shape[1]), region.part.tied))
    return jnp.where(is_free, packed(x, {}), rows) if is_free.any() else rows


def adapt(objective: Objective, regions: Sequence[Region], every: int) -> list[Stage]:
    """Move about half of each region's points to where its residual is large."""

    def of_group(call: StageCall, group: Group) -> Arrays:
        state, ansatz, size = call.state, objective.ansatz.at(call.state), len(objective.ansatz.box)
        xs, has_parts = [state[POINTS + r.name] for r in group.regions], any(r.part for r in group.regions)
        if has_parts:
            xs = [packed(x, data_of(state, r) if r.part else {}) for x, r in zip(xs, group.regions, strict=True)]
        counts = [len(x) // 2 * (region in regions) for region, x in zip(group.regions, xs, strict=True)]
        if not (total := sum(counts)):
            return {}
        # Whole tiles of the step's own size, so that the network's kernels are the ones already compiled.
        rows = objective.rows(group, "cpu")
        tiles = -(-total // rows)
        at_once = call.family == "gpu" and tiles * rows * (points.CANDIDATES + 1) <= GPU_TILE
        starts, boxes = np.cumsum([0, *counts], dtype=np.int32), jnp.stack([*map(ansatz.box_of, group.regions)])

        def move(tile: tuple[Any, jax.Array]) -> jax.Array:
            row = tile[0] * rows + jnp.arange(rows, dtype=jnp.int32)[:, None]
            belongs = (row >= starts[:-1]) & (row < starts[1:])
            box = jnp.where(belongs[:, :, None, None], boxes, 0).sum(1)

            def fresh(streams: Sequence[Any]) -> jax.Array:
                x = points.scatter(state[KEY], streams, box, tile[1][:, :size])
                found = packed(x, {}) if has_parts else x
                for at, region in enumerate(group.regions):
                    if region.part and counts[at]:
                        found = jnp.where(belongs[:, at, None], _in_part(state, streams, region, x), found)
                return found

            squares = functools.partial(group.squares, state, belongs=belongs)
            return points.move_to_residual(state[KEY], [state[STEP], tile[0]], fresh, tile[1], squares, at_once)

        pool = jnp.concatenate([x[-n:] for x, n in zip(xs, counts, strict=True) if n])
        moving = (
            np.arange(tiles, dtype=np.int32),
            jnp.pad(pool, ((0, tiles * rows - total), (0, 0))).reshape(tiles, rows, -1),
        )
        moved = (jax.vmap(move)(moving) if call.family == "gpu" else jax.lax.map(move, moving)).reshape(
            tiles * rows, -1
        )
        changes = dict[str, jax.Array]()
        for region, x, n, start in zip(group.regions, xs, counts, starts, strict=False):
            if n:
                changes |= as_state(region, *unpacked(jnp.concatenate([x[:-n], moved[start : start + n]]), size))
        return changes

    def fn(call: StageCall) -> tuple[Arrays, Arrays]:
        return {}, {name: x for group in objective.groups for name, x in of_group(call, group).items()}

    return [Stage("adapt", fn, first=every, every=every)]


def balance(objective: Objective, every: int) -> list[Stage]:
    """Move each term's weight towards the mean of the terms' gradient norms over its own."""
    ansatz = objective.ansatz

    def measure(call: StageCall) -> tuple[Arrays, Arrays]:
        def of_tile(group: Group, tile: Tile) -> jax.Array:
            def losses(variables: dict[str, jax.Array]) -> jax.Array:
                return group.losses(call.state, tile, group.residuals(call.state, variables, tile))

            pullback = jax.vjp(losses, ansatz.variables(call.state))[1]
            units = np.eye(1 + len(objective.terms), dtype=ansatz.dtype)[1:]
            return jax.lax.map(lambda unit: ansatz.flatten(pullback(unit)[0]), units)

        return {"term_gradients": objective.total(call, of_tile)}, {}

    def reweigh(call: StageCall) -> tuple[Arrays, Arrays]:
        norms = jnp.linalg.norm(call.values["term_gradients"], axis=1)
        # A term that is already met has no gradient, and must not get an endless weight for that.
        target = jnp.where(norms > 0, jnp.minimum(norms.mean() / norms, 1e4), 1)
        names = [WEIGHTS + term for term in objective.terms]
        return {}, {name: SMOOTHING * call.state[name] + (1 - SMOOTHING) * target[i] for i, name in enumerate(names)}

    return [Stage("measure", measure, "split", every=every), Stage("reweigh", reweigh, every=every)]
