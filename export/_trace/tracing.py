"""From a program's Python functions to one jaxpr for each compiled function, and the manifest that describes them."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.interpreters.partial_eval import dce_jaxpr

from pinnion.export._compile import tuning
from pinnion.export.program.inputs import SAMPLE_ROWS
from pinnion.export.program.jaxprs import nested
from pinnion.export.program.stages import Entry, Program, Stage, StageCall
from pinnion.export.program.user_code import blamed
from pinnion.runtime import PinnionError
from pinnion.runtime.format import manifest as stored
from pinnion.runtime.format.manifest import DTYPES, WORK, Array, Family, Function, Manifest
from pinnion.runtime.format.slots import Slot, Space, state_slot, value_slot
from pinnion.runtime.support.memory import STATE_COPIES, as_text, require_memory

from .bookkeeping import looped

_COST_ROWS = 7919  # a larger prime, to make sure that it is the rows which are large and not the weights
_LARGE_SAMPLE_ROWS = 3  # of a check vector, when each row is as large as an image
_SMALLER = "Make the model or its inputs smaller, or build where there is more memory"


@dataclass(frozen=True)
class Traced:
    """A function whose arguments and results are in stored form."""

    function: Function
    jaxpr: ClosedJaxpr
    values: dict[str, Array]  # those that it gives, by slot name

    def pruned(self) -> Traced:
        """Without dead code, and without the inputs that only that reads."""
        jaxpr, used = dce_jaxpr(self.jaxpr.jaxpr, [True] * len(self.function.outputs))
        inputs = tuple(slot for slot, is_used in zip(self.function.inputs, used, strict=True) if is_used)
        function = dataclasses.replace(self.function, inputs=inputs)
        return Traced(function, ClosedJaxpr(jaxpr, self.jaxpr.consts), self.values)


@dataclass(frozen=True)
class TracedProgram:
    manifest: Manifest
    functions: dict[str, Traced]
    references: dict[str, Traced]  # by stage: what JAX runs to answer the check vectors


def trace(program: Program, name: str, families: Collection[Family]) -> TracedProgram:
    size = sum(array.nbytes for array in program.state.values())
    require_memory((STATE_COPIES - 1) * size, f"Building a program with {as_text(size)} of state", _SMALLER)
    state = {key: Array(array.shape, array.dtype.name) for key, array in program.state.items()}
    tracer = _Tracer(state, families, tuning.Settings.of(program.metadata))
    with jax.enable_x64(program.x64):
        entries = {key: tracer.entry(entry) for key, entry in program.entries.items()}
    manifest = Manifest(name, state, entries, identity=program.identity, metadata=dict(program.metadata))
    return TracedProgram(manifest, tracer.functions, tracer.references)


class _Tracer:
    def __init__(self, state: Mapping[str, Array], families: Collection[Family], settings: tuning.Settings) -> None:
        self._state, self._families, self._settings = state, families, settings
        self._stages: dict[str, tuple[Function, ...]] = {}
        self._looped: set[str] = set()  # the stages that a compiled loop also runs
        self.functions: dict[str, Traced] = {}
        self.references: dict[str, Traced] = {}

    def entry(self, entry: Entry) -> stored.Entry:
        if entry.grid:
            pairs = zip(entry.grid.tiles, entry.stages, strict=True)
            tiles = [dataclasses.replace(t, entry=self.entry(Entry(t.entry.inputs, [stage]))) for t, stage in pairs]
            return dataclasses.replace(entry.grid, tiles=tuple(tiles))
        inputs, given, stages, loops = dict(entry.inputs), dict[str, Array](), [], []
        self._looped.update(*entry.loops)
        with blamed(inputs):
            for stage in entry.stages:
                if stage.name not in self._stages:
                    self._stages[stage.name] = self._functions(stage, inputs, given, self._families)
                given |= self.references[stage.name].values
                stages.append(
                    stored.Stage(
                        stage.name, stage.kind, self._stages[stage.name], stage.first, stage.until, stage.every
                    )
                )
            for names in map(tuple, entry.loops):
                loops.append(stored.Loop(names, self._functions(looped(entry, names), inputs, {}, ["cpu"])))
        outputs = self.references[entry.stages[-1].name].values if entry.outputs is None else entry.outputs
        return stored.Entry(
            inputs,
            {name: given[name] for name in outputs},
            tuple(stages),
            given,
            entry.returns,
            tuple(entry.reports),
            tuple(loops),
        )

    def _functions(
        self, stage: Stage, inputs: Mapping[str, Array], given: Mapping[str, Array], families: Collection[Family]
    ) -> tuple[Function, ...]:
        def variant(name: str, users: tuple[Family, ...], rows: int = 0, tile: int = 0) -> tuple[Traced, bool]:
            function = Function(name, (), (), users, rows, tile)
            return _trace(stage, function, self._state, inputs, given, stage.name in self._looped)

        if stage.kind in ("map", "sum") and any(array.rows for array in inputs.values()):
            reference = variant(stage.name, ("cpu",), SAMPLE_ROWS, SAMPLE_ROWS)[0]
            sizes: dict[tuple[int, int], tuple[Family, ...]] = {}
            cost = tuning.row_cost(reference.jaxpr, SAMPLE_ROWS)
            if cost.is_large:
                cost = tuning.row_cost(variant(stage.name, ("cpu",), _COST_ROWS, _COST_ROWS)[0].jaxpr, _COST_ROWS)
                if cost.is_large:
                    reference = variant(stage.name, ("cpu",), _LARGE_SAMPLE_ROWS, _LARGE_SAMPLE_ROWS)[0]
            for family in families:
                for size in tuning.tiles(stage.kind, family, cost, self._settings):
                    sizes[size] = (*sizes.get(size, ()), family)
            variants = [
                variant(f"{stage.name}_{rows}" + f"_by_{tile}" * (tile < rows), sizes[rows, tile], rows, tile)[0]
                for rows, tile in sorted(sizes)
            ]
            for rows, _ in tuning.tiles(stage.kind, "block", cost, self._settings) if "gpu" in families else ():
                variants.append(variant(f"{stage.name}_block_{rows}", ("block",), rows, rows)[0])
            if stage.kind == "sum":  # it can answer for any number of rows up to its own
                reference = [traced for traced in variants if "cpu" in traced.function.families][-1]
        else:
            reference, by_family = variant(stage.name, tuple(families))
            variants = [reference]
            if by_family and "gpu" in families:
                reference = dataclasses.replace(
                    reference, function=dataclasses.replace(reference.function, families=("cpu",))
                )
                variants = [reference, variant(f"{stage.name}_gpu", ("gpu",))[0]]
                if (
                    stage.kind == "split"
                    and sum(a.nbytes for a in reference.values.values()) <= tuning.BLOCK_SUMS_BYTES
                ):
                    variants.append(variant(f"{stage.name}_block", ("block",))[0])
        for traced in reference, *(traced for traced in variants if "cpu" in traced.function.families):
            require_memory(_least_bytes(traced.jaxpr), f"One call of '{stage.name}'", _SMALLER)
        self.references[stage.name] = reference
        self.functions |= {traced.function.name: traced for traced in variants}
        return tuple(traced.function for traced in variants)


def _least_bytes(jaxpr: ClosedJaxpr) -> int:
    """Its arguments, and its results or its largest product. Any other array may be fused away."""

    def size(variables: Iterable[Any]) -> int:
        return sum(variable.aval.size * variable.aval.dtype.itemsize for variable in variables)

    equations = (equation for inner, _ in nested(jaxpr) for equation in inner.eqns)
    products = [e.outvars for e in equations if e.primitive.name in ("dot_general", "conv_general_dilated")]
    return size(jaxpr.jaxpr.invars) + max(map(size, [jaxpr.jaxpr.outvars, *products]))


def _trace(
    stage: Stage,
    function: Function,
    state: Mapping[str, Array],
    inputs: Mapping[str, Array],
    given: Mapping[str, Array],
    is_looped: bool,
) -> tuple[Traced, bool]:
    """One variant of a stage, and whether it asked which kind of device it is for."""
    spaces: dict[Space, Mapping[str, Array]] = {"state": state, "input": inputs, "value": given}
    slots = {str(Slot(space, name)): array for space, arrays in spaces.items() for name, array in arrays.items()}
    slots[WORK] = Array((2,), "int32")
    outputs: list[str] = []
    values: dict[str, Array] = {}
    by_family, workers = False, 0

    def flat(*arguments: jax.Array) -> list[jax.Array]:
        nonlocal by_family, workers
        held = {slot: _from_stored(a, array.dtype) for (slot, array), a in zip(slots.items(), arguments, strict=True)}
        named = {space: {name: held[str(Slot(space, name))] for name in arrays} for space, arrays in spaces.items()}
        call = StageCall(
            named["state"], named["input"], named["value"], held[WORK], function.tile, function.families[0]
        )
        new_values, changes = stage.fn(call)
        by_family, workers = call.asked_family, call.workers
        results = {value_slot(name): jnp.asarray(value) for name, value in new_values.items()}
        for name, value in zip(new_values, results.values(), strict=True):
            if value.dtype.name not in DTYPES:
                raise PinnionError(
                    f"The output '{name}' holds {value.dtype}. Convert it to one of {', '.join(DTYPES)}."
                )
            values[name] = Array(value.shape[stage.kind == "map" :], value.dtype.name, stage.kind == "map")
        for name, value in changes.items():
            if jnp.shape(value) != state[name].shape:
                raise PinnionError(
                    f"A step changes the shape of '{name}' from {state[name].shape}. State keeps its shape."
                )
            if value is not named["state"][name]:
                results[state_slot(name)] = jnp.asarray(value, state[name].dtype)
        outputs[:] = results
        return [_to_stored(result) for result in results.values()]

    shapes = [
        jax.ShapeDtypeStruct(array.stored.full_shape(function.rows), array.stored.dtype) for array in slots.values()
    ]
    closed = jax.make_jaxpr(flat)(*shapes)
    traced = Traced(dataclasses.replace(function, inputs=tuple(slots), outputs=tuple(outputs)), closed, values).pruned()
    if stage.kind == "split":
        workers = workers if "block" in function.families else tuning.threads(traced.jaxpr, workers, is_looped)
        traced = dataclasses.replace(traced, function=dataclasses.replace(traced.function, workers=workers))
    return traced, by_family


def _from_stored(array: jax.Array, dtype: str) -> jax.Array:
    if np.dtype(dtype).kind == "c":
        return jax.lax.complex(array[..., 0], array[..., 1])
    return array != 0 if dtype == "bool" else array


def _to_stored(array: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(array):
        return jnp.stack([array.real, array.imag], -1)
    return array.astype(np.uint8) if array.dtype == bool else array
