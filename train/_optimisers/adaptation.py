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
from pinnion.train._problems.regions import Region

from .objective import GPU_TILE, KEY, POINTS, WEIGHTS, Group, Objective, Tile

SMOOTHING = 0.9  # how much of a term's weight outlasts one balancing


def draw(regions: Sequence[Region], every: int) -> list[Stage]:
    """Fresh uniform points for each of `regions`."""

    def fn(call: StageCall) -> tuple[Arrays, Arrays]:
        state, names = call.state, [POINTS + region.name for region in regions]
        return {}, {
            name: points.scatter(state[KEY], [state[STEP], stream, 0], region.box, state[name])
            for stream, (name, region) in enumerate(zip(names, regions, strict=True))
        }

    return [Stage("draw", fn, first=every * (every > 1), every=every)]


def adapt(objective: Objective, region: Region, every: int) -> list[Stage]:
    """Move about half of a region's points to where its residual is large."""

    def fn(call: StageCall) -> tuple[Arrays, Arrays]:
        state = call.state
        x = state[POINTS + region.name]
        # Whole tiles of the step's own size, so that the network's kernels are the ones already compiled.
        rows = min(objective.rows(objective.group_of(region), "cpu"), max(2 * len(x) // 3, 1))
        tiles = max(round(len(x) / (2 * rows)), 1)
        at_once = call.family == "gpu" and tiles * rows * (points.CANDIDATES + 1) <= GPU_TILE
        squares = functools.partial(objective.squares, state, region)

        def move(tile: tuple[Any, jax.Array]) -> jax.Array:
            return points.move_to_residual(state[KEY], [state[STEP], tile[0]], region.box, tile[1], squares, at_once)

        moving = np.arange(tiles, dtype=np.int32), x[-tiles * rows :].reshape(tiles, rows, -1)
        moved = jax.vmap(move)(moving) if call.family == "gpu" else jax.lax.map(move, moving)
        return {}, {POINTS + region.name: jnp.concatenate([x[: -tiles * rows], moved.reshape(tiles * rows, -1)])}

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
