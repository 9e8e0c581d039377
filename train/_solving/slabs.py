"""One program from the slabs of a march: their states are stacked, and each point picks its own."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pinnion.export.program.stages import LOSSES, Arrays, Entry, Program, Stage, StageCall
from pinnion.runtime.format.manifest import HISTORY, STEP
from pinnion.runtime.format.slots import RANDOM
from pinnion.train._networks.ansatz import BOX, PARAMETERS
from pinnion.train._optimisers.methods import SUMS
from pinnion.train._optimisers.objective import POOLS, WEIGHTS
from pinnion.train._problems.derivatives import Index
from pinnion.train._problems.initial import InitialValue
from pinnion.train._problems.regions import JetRegion

from .program import Formulation, Programs, RowFunction

_SHARED = (RANDOM, PARAMETERS, POOLS, WEIGHTS, STEP, HISTORY)
_AT, _TOTAL = "slab", "total"  # values within a step: whose turn it is, and the sum of the losses so far


class Slabs(Programs):
    def __init__(self, one: Formulation, marching: InitialValue, slabs: Sequence[Mapping[str, np.ndarray]]) -> None:
        self._one, self._marching, self._count = one, marching, len(slabs)
        self.problem, self.dtype = one.problem, one.dtype
        self._stacked = [name for name in one.state if not name.startswith(_SHARED)]
        self.state = {name: slabs[-1][name] for name in one.state}
        self.state |= {name: np.stack([slab[name] for slab in slabs]) for name in self._stacked}
        for name in filter(lambda name: name.endswith("/damping"), self._stacked):
            # With less, rounding decides whether J'J can be factorised, and the build's check of that is a toss-up.
            self.state[name] = np.maximum(self.state[name], 1e4 * np.finfo(self.dtype).eps)
        self._domain = self.problem.box.copy()
        self._is_whole = slabs[-1][BOX][marching.axis, 1] == self._domain[marching.axis, 1].astype(self.dtype)
        if not self._is_whole:
            self._domain[marching.axis, 1] = slabs[-1][BOX][marching.axis, 1]

    def unstacked(self, state: Mapping[str, np.ndarray]) -> list[dict[str, np.ndarray]]:
        return [{**state, **{name: state[name][at] for name in self._stacked}} for at in range(self._count)]

    def fields(self, index: Index = ()) -> RowFunction:
        return self._by_time(self._one.fields(index))

    def residual(self) -> RowFunction | None:
        return (one := self._one.residual()) and self._by_time(one)

    def unscaled(self, region: JetRegion) -> RowFunction:
        return self._by_time(self._one.unscaled(region))

    def training(self) -> dict[str, Entry]:
        """A step is one of each slab in turn. Each starts from where the slab before it now ends."""
        step = self._one.training()["step"]

        def begin(call: StageCall) -> tuple[Arrays, Arrays]:
            return {_AT: jnp.asarray(-1, np.int32), _TOTAL: jnp.zeros(len(step.reports), self.dtype)}, {}

        def hand_over(call: StageCall) -> tuple[Arrays, Arrays]:
            at = call.values[_AT] + 1
            own = self._slab(call.state, at)
            changes = self._one.handover(self._marching, self._slab(call.state, jnp.maximum(at - 1, 0)), own)
            changes = {name: jnp.where(at > 0, new, own[name]) for name, new in changes.items()}
            return {_AT: at}, self._put(call.state, at, changes)

        def in_turn(stage: Stage) -> Stage:
            def fn(call: StageCall) -> tuple[Arrays, Arrays]:
                state, at = call.state, call.values[_AT]
                call.state = own = self._slab(state, at)
                values, changes = stage.fn(call)
                call.state = state
                if LOSSES in values:  # what is not finite is left out, and shows in the loss
                    sound = jnp.all(jnp.array([jnp.isfinite(new).all() for new in changes.values()]))
                    changes = {name: jnp.where(sound, new, own[name]) for name, new in changes.items()}
                    values = {_TOTAL: call.values[_TOTAL] + jnp.where(sound, values[LOSSES], np.nan)}
                return values, self._put(state, at, changes)

            return dataclasses.replace(stage, fn=fn)

        def losses(call: StageCall) -> tuple[Arrays, Arrays]:
            state = call.state

            def of_slab(at: jax.Array) -> jax.Array:
                call.state = self._slab(state, at)
                return self._one.losses(call, shared=False)

            found = jax.lax.map(of_slab, np.arange(self._count, dtype=np.int32)).mean(0)
            call.state, call.workers = state, 1
            return {SUMS: found}, {}

        turn = [Stage("hand_over", hand_over), *map(in_turn, step.stages)]
        report = Stage("report", lambda call: ({LOSSES: call.values[_TOTAL] / self._count}, {}))
        return {
            "step": dataclasses.replace(step, stages=[Stage("begin", begin), *turn * self._count, report], loops=()),
            "losses": Entry({}, [Stage("losses", losses)], outputs=[SUMS]),
        }

    def program(self, entries: Mapping[str, Entry], state: Mapping[str, np.ndarray] | None = None) -> Program:
        one = self._one.program(entries, self.state if state is None else state)
        x = self.problem.values().sample(np.random.default_rng(0), 256, self._domain)[0].astype(self.dtype)
        metadata = {**one.metadata, "domain": self._domain.tolist(), "slabs": self._count}
        return dataclasses.replace(one, metadata=metadata, examples={"x": x})

    def _slab(self, state: Arrays, at: jax.Array) -> Arrays:
        def pick(array: jax.Array) -> jax.Array:
            return jax.lax.dynamic_index_in_dim(array, at, keepdims=False, allow_negative_indices=False)

        return {name: pick(array) if name in self._stacked else array for name, array in state.items()}

    def _put(self, state: Arrays, at: jax.Array, changes: Arrays) -> Arrays:
        def put(name: str) -> jax.Array:
            mine = np.arange(self._count, dtype=np.int32) == at
            return jnp.where(mine.reshape(-1, *[1] * changes[name].ndim), changes[name], state[name])

        return {name: put(name) if name in self._stacked else new for name, new in changes.items()}

    def _by_time(self, one: RowFunction) -> RowFunction:
        axis = self._marching.axis

        def at_point(state: Arrays, x: jax.Array) -> Any:
            at = jnp.sum(x[axis] > state[BOX][:-1, axis, 1], dtype=np.int32)
            found = jax.tree.map(lambda leaf: leaf[0], one(self._slab(state, at), x[None]))
            if self._is_whole:
                return found
            unsolved = jnp.where(x[axis] > state[BOX][-1, axis, 1], np.nan, 1).astype(x.dtype)
            return jax.tree.map(lambda leaf: leaf * unsolved, found)

        return jax.vmap(at_point, (None, 0))
