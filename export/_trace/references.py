"""The check vectors: inputs for each compiled function, with JAX's own answers.

A tolerance has two parts: some rounding errors of the largest answer, and a multiple of how far JAX's own answer
moves when its inputs move by a rounding error. So an ill-conditioned function is not refused for being so.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import itertools
import math
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from pinnion.export.program.inputs import SAMPLE_ROWS
from pinnion.export.program.jaxprs import quick_options
from pinnion.runtime import PinnionError
from pinnion.runtime.format.checks import magnitude, rounding
from pinnion.runtime.format.grids import WINDOW
from pinnion.runtime.format.manifest import REPORT, WORK, Check, Entry, Function, Loop, Stage, to_stored
from pinnion.runtime.format.slots import OPTIMIZER, PARAMS, input_slot, is_under, parse_slot, state_slot, value_slot

from . import samples
from .decisions import Decisions, Reached
from .precision import narrowed_outputs
from .search import Results, Search
from .tracing import TracedProgram

_SENSITIVITIES = 32
_LOOP_STEPS = 2
_SMALL_BYTES = 1 << 20
_USERS_OWN = ("predict", "step")  # the other entry points are made from these
_SUMMED = {"count": np.array(3, np.int32)}  # `apply` divides by it, and a sample's 0 would make every answer NaN
_VALUES = value_slot("")
_GIVEN = (input_slot(""), _VALUES, state_slot(PARAMS))

Slots = dict[str, np.ndarray]
Tolerances = Callable[[], dict[str, float]]  # found only for a vector that is kept


def check_vectors(
    traced: TracedProgram, state: Mapping[str, np.ndarray], examples: Mapping[str, np.ndarray]
) -> tuple[dict[str, Check], Slots]:
    """Each function's check, and the arrays that the checks name."""
    start = {state_slot(name): to_stored(array) for name, array in state.items()}
    answers = _Answers(traced, start)
    with jax.enable_x64(True):
        for name, entry in traced.manifest.entries.items():
            check = answers.grid if entry.tiles else answers.entry
            check(entry, _SUMMED if name == "apply" else examples, warn=name in _USERS_OWN)
    return answers.checks, answers.arrays


class _Answers:
    def __init__(self, traced: TracedProgram, state: Slots) -> None:
        self._traced, self._state = traced, state
        self._compiled: dict[str, Any] = {}
        self._decisions: dict[str, Decisions] = {}  # by stage, of those whose inputs are searched for
        self._narrowed = functools.cache(lambda stage: narrowed_outputs(traced.references[stage]))
        self._random = np.random.default_rng(0)
        self._lost: dict[str, int] = {}  # by function, how many answers of its first vector are not finite
        self._warned: set[str] = set()
        self.checks: dict[str, Check] = {}
        self.arrays: Slots = {}

    def grid(self, entry: Entry, examples: Mapping[str, np.ndarray], warn: bool) -> None:
        """Tiles differ only in size. So the smallest has the search, and each other one vector, at other weights."""
        self._state[input_slot(WINDOW)] = np.ones((len(entry.axes), 2), np.int32)  # it ends within the tile
        first, *others = entry.staged
        found = self.entry(first, examples, warn)[0]
        for tile in others:
            given = {
                slot: samples.fitted(x, self._traced.manifest.slot(tile, slot).stored) for slot, x in found.items()
            }
            self._stages(tile, _perturbed(self._state) | given)

    def entry(self, entry: Entry, examples: Mapping[str, np.ndarray], warn: bool) -> list[Slots]:
        """A vector at the exported weights, and then some at others, as an optimiser's second step would meet them."""
        if all(stage.functions[0].name in self.checks for stage in entry.stages):
            return []
        may_not_end = any(self._follow(stage, _GIVEN).may_not_end for stage in entry.stages)
        other = self._state if may_not_end else _perturbed(self._state)
        inputs = self._search(entry, other, examples, may_not_end, warn) if entry.inputs else [{}]
        after = self._stages(entry, self._state | inputs[0])
        moments = {slot: array for slot, array in after.items() if is_under(slot, state_slot(OPTIMIZER))}
        if not may_not_end and all(np.isfinite(array).all() for array in moments.values()):
            other = other | moments
        same = all(other[slot] is array for slot, array in self._state.items())
        for given in inputs[same:]:
            self._stages(entry, other | given)
        for loop, state in itertools.product(entry.loops, [self._state, other][: 2 - same]):
            self._loop(entry, loop, state)
        return inputs

    def _follow(self, stage: Stage, moved: tuple[str, ...]) -> Decisions:
        reference = self._traced.references[stage.name]
        slots = reference.function.inputs
        return Decisions(reference.jaxpr, [is_under(slot, moved) and slot != input_slot(WINDOW) for slot in slots])

    def _search(
        self, entry: Entry, state: Slots, examples: Mapping[str, np.ndarray], may_not_end: bool, warn: bool
    ) -> list[Slots]:
        """Inputs for the entry point. One that `may_not_end` gets only the user's, or the usual sample."""
        stage = entry.stages[0]
        decisions = self._decisions[stage.name] = self._follow(stage, (input_slot(""),))
        function = self._traced.references[stage.name].function
        values = (s for s in itertools.compress(function.outputs, decisions.moved_results) if s.startswith(_VALUES))
        arrays = {slot: self._traced.manifest.slot(entry, slot).stored for slot in values}
        columns = {
            slot: array.shape[-1] if warn and len(array.full_shape(1)) > 1 and WINDOW not in entry.inputs else 1
            for slot, array in arrays.items()
            if all(array.shape)
        }
        state = state | {WORK: self._work(stage)}

        def stored(inputs: samples.Inputs) -> Slots:
            return {input_slot(name): to_stored(array) for name, array in inputs.items()}

        search = Search(
            decisions,
            columns,
            lambda inputs, ulps: self._call(entry, stage, state | stored(inputs), ulps),
            lambda inputs, answers: self._tolerances(entry, [stage], state | stored(inputs), answers),
            may_not_end,
        )
        # In a sum, one row outside the model's domain would hide all the others.
        is_map = stage.kind == "map"
        searched = {name: array for name, array in entry.inputs.items() if name != WINDOW}
        given = samples.starts(searched, examples, function.rows if is_map else SAMPLE_ROWS, signed=is_map)
        flops = functools.cache(lambda: (self._compiled[stage.name].cost_analysis() or {}).get("flops", 0))
        kept = search.inputs(given, flops)
        if warn:
            self._warn(search)
        return [stored(inputs) for inputs in kept]

    def _warn(self, search: Search) -> None:
        faults = [f"give '{parse_slot(slot).name}' a finite value that varies" for slot in sorted(search.constant)]
        faults += [f"reach both sides of the choice{line}" for line in search.lines]
        if new := [fault for fault in faults if fault not in self._warned]:
            self._warned.update(new)
            warnings.warn(
                f"The check vectors could miss a wrong answer: no inputs were found that {'; or that '.join(new)}. "
                "If real inputs do, give some as `examples` (on the command line, --examples FILE).",
                stacklevel=9,
            )

    def _stages(self, entry: Entry, slots: Slots) -> Slots:
        """Records a vector for each function, and gives the slots after the last stage.

        A stage that recurs, as it does for each slab of a march, has vectors only for its first two turns and its last.
        """
        turns, last = Counter[str](), {stage.name: at for at, stage in enumerate(entry.all_stages)}
        for at, stage in enumerate(entry.all_stages):
            turns[stage.name] += 1
            if turns[stage.name] > 2 and at < last[stage.name]:
                slots = slots | self._run(entry, [stage], slots | {WORK: self._work(stage)})
                continue
            known: dict[int, tuple[Slots, Tolerances]] = {}
            for function in stage.functions:
                slots[WORK] = self._work(stage, function)
                if (count := int(slots[WORK][0])) not in known:
                    known[count] = self._answer(entry, [stage], slots)
                self._record(function, slots, *known[count])
            slots = slots | known[count][0]
        return slots

    def _loop(self, entry: Entry, loop: Loop, state: Slots) -> None:
        stages, slots = (
            [stage for stage in entry.stages if stage.name in loop.stages],
            {**state, WORK: np.array([0, 1], np.int32)},
        )
        steps = _LOOP_STEPS if self._run(entry, stages, slots)[value_slot(REPORT)][-1] else 1
        answers, tolerances = self._answer(entry, stages * steps, slots)
        answers[value_slot(REPORT)] = report = answers[value_slot(REPORT)].copy()
        report[-1] += steps - 1
        for function in loop.functions:
            self._record(function, {**state, WORK: np.array([_LOOP_STEPS, 0], np.int32)}, answers, tolerances)

    def _work(self, stage: Stage, function: Function | None = None) -> np.ndarray:
        if stage.kind != "sum":
            return np.array([0, 1], np.int32)
        reference = self._traced.references[stage.name].function
        rows = min((function or reference).rows, reference.rows, 2 * reference.tile + 6) - 3  # tiles, and a short one
        return np.array([max(rows, 1), 0], np.int32)

    def _run(self, entry: Entry, stages: Sequence[Stage], slots: Slots) -> Slots:
        results: Slots = {}
        for stage in stages:
            results |= self._call(entry, stage, slots | results)[0]
        return results

    def _call(self, entry: Entry, stage: Stage, slots: Slots, ulps: float = 0) -> tuple[Slots, Reached]:
        reference = self._traced.references[stage.name]
        function, decisions = reference.function, self._decisions.get(stage.name)
        shapes = [self._traced.manifest.slot(entry, slot).stored.full_shape(function.rows) for slot in function.inputs]
        arguments = [
            slots[slot] if slots[slot].shape == shape else np.resize(slots[slot], shape)
            for slot, shape in zip(function.inputs, shapes, strict=True)
        ]
        arguments.insert(0, np.array(ulps, "float64"))
        try:
            if stage.name not in self._compiled:
                run: Any = decisions or (lambda _, *arguments: (jaxpr_as_fun(reference.jaxpr)(*arguments), {}))
                self._compiled[stage.name] = jax.jit(run).trace(*arguments).lower().compile(quick_options())
            results, reached = jax.tree.map(np.array, jax.block_until_ready(self._compiled[stage.name](*arguments)))
        except (jax.errors.JaxRuntimeError, MemoryError) as error:
            raise PinnionError(
                f"JAX could not run '{stage.name}' for its check vectors: {str(error).partition(chr(10))[0][:200]}\n"
                "The usual cause is too little memory. Make the model or its inputs smaller."
            ) from error
        return dict(zip(function.outputs, results, strict=True)), reached

    def _answer(self, entry: Entry, stages: Sequence[Stage], slots: Slots) -> tuple[Slots, Tolerances]:
        answers = self._run(entry, stages, slots)
        return answers, functools.cache(functools.partial(self._tolerances, entry, stages, dict(slots), dict(answers)))

    def _tolerances(self, entry: Entry, stages: Sequence[Stage], slots: Slots, answers: Results) -> dict[str, float]:
        single = {slot for stage in stages for slot in self._narrowed(stage.name)}
        tolerances = {slot: rounding(answer, slot in single) for slot, answer in answers.items()}
        used = {slot for stage in stages for slot in self._traced.references[stage.name].function.inputs}
        for _ in range(2):
            moved = self._run(entry, stages, {slot: self._nudged(slots[slot]) for slot in slots if slot in used})
            for slot, answer in answers.items():
                if answer.dtype.kind == "f":
                    with np.errstate(all="ignore"):
                        tolerances[slot] += _SENSITIVITIES / 2 * magnitude(np.asarray(moved[slot] - answer))
        return tolerances

    def _nudged(self, array: np.ndarray) -> np.ndarray:
        """Moved by a rounding error. Small whole numbers stay, since a program may count or compare them."""
        if array.dtype.kind != "f":
            return array
        size, info = abs(array), np.finfo(array.dtype)
        moves = (size < info.max) & ((array != np.rint(array)) | (size >= 1 / (16 * info.eps)))
        steps = 2 * self._random.integers(2, size=array.shape, dtype=np.int8) - 1
        return np.asarray(array.view(f"i{array.itemsize}") + steps * moves, f"i{array.itemsize}").view(array.dtype)

    def _record(self, function: Function, slots: Slots, answers: Slots, tolerances: Tolerances) -> None:
        """A later vector is left out if it overflows, or reads sums that outweigh the state, such as JᵀJ."""
        first = self.checks.get(function.name)
        lost = sum(int(np.count_nonzero(~np.isfinite(answers[slot]))) for slot in function.outputs)
        sums = sum(slots[slot].nbytes for slot in function.inputs if slot.startswith(_VALUES))
        heavy = sums > max(_SMALL_BYTES, sum(array.nbytes for array in self._state.values()))
        if lost > self._lost.setdefault(function.name, lost) or (first and heavy):
            return
        check = Check(
            tuple(self._keep(slots[slot]) for slot in function.inputs),
            tuple(self._keep(answers[slot]) for slot in function.outputs),
            tuple(tolerances()[slot] for slot in function.outputs),
        )
        if first is None:
            self.checks[function.name] = check
        elif all(check.inputs != known.inputs for known in (first, *first.more)):
            self.checks[function.name] = dataclasses.replace(first, more=(*first.more, check))

    def _keep(self, array: np.ndarray) -> str:
        """Store an array once, under a name made from its content."""
        name = hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes()).hexdigest()[:16]
        self.arrays[name] = array
        return name


def _perturbed(state: Slots) -> Slots:
    """Each weight moved by some per cent, keeping its sign. Zeros, which hide what they multiply, become positive."""
    random, state = np.random.default_rng(0), dict(state)
    for slot, array in state.items():
        if is_under(slot, state_slot(PARAMS)) and array.dtype.kind == "f":
            noise = random.uniform(-0.1, 0.1, array.shape)
            zeros = abs(noise) / math.sqrt(math.prod(array.shape[:-1]) or 1)
            state[slot] = np.where(array == 0, zeros, array * (1 + noise)).astype(array.dtype)
    return state
