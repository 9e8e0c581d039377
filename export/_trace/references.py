"""The check vectors: inputs for each compiled function, with JAX's own answers.

A tolerance has two parts: some rounding errors of the largest answer, and a multiple of how far JAX's own answer
moves when its inputs move by a rounding error. So an ill-conditioned function is not refused for being so.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from pinnion.runtime.format.checks import magnitude
from pinnion.runtime.format.manifest import REPORT, WORK, Array, Check, Entry, Function, Loop, Stage, to_stored
from pinnion.runtime.format.slots import input_slot, state_slot, value_slot

from .tracing import SAMPLE_ROWS, TracedProgram

_ROUNDINGS = {"float16": 8, "float32": 128, "float64": 4096}
_SENSITIVITIES = 32
_LOOP_STEPS = 2
_QUICK = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_use_fusion_emitters": False,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 1,
}

Slots = dict[str, np.ndarray]


@functools.cache
def quick_options() -> dict[str, Any]:
    """XLA's options for a function that runs only a few times: it compiles five times sooner. Not every XLA has all."""
    nothing = jax.jit(lambda x: x).lower(0)

    def known(options: dict[str, Any]) -> bool:
        try:
            nothing.compile(options)
        except jax.errors.JaxRuntimeError:
            return False
        return True

    return _QUICK if known(_QUICK) else {name: value for name, value in _QUICK.items() if known({name: value})}


def sample(array: Array, rows: int, seed: int = 0, *, signed: bool = False) -> np.ndarray:
    """Values that most models accept: reals between 0 and 1, and integers 0 or 1. `signed` widens the odd rows."""
    random, shape = np.random.default_rng(seed), array.full_shape(rows)
    if np.dtype(array.dtype).kind not in "fc":
        return np.asarray(random.integers(0, 2, shape), array.dtype)
    parts = random.uniform(0.05, 0.95, (2, *shape))
    if signed and array.rows:
        parts[:, 1::2] = random.normal(size=parts[:, 1::2].shape)
    return np.asarray(parts[0] + 1j * parts[1] if np.dtype(array.dtype).kind == "c" else parts[0], array.dtype)


def check_vectors(traced: TracedProgram, state: Mapping[str, np.ndarray]) -> tuple[dict[str, Check], Slots]:
    """Each function's check, and the arrays that the checks name."""
    answers = _Answers(traced)
    start = {state_slot(name): to_stored(array) for name, array in state.items()}
    with jax.enable_x64(True):
        for entry in traced.manifest.entries.values():
            answers.entry(entry, start)
    return answers.checks, answers.arrays


class _Answers:
    def __init__(self, traced: TracedProgram) -> None:
        self._traced = traced
        self._compiled: dict[str, Any] = {}
        self._random = np.random.default_rng(0)
        self.checks: dict[str, Check] = {}
        self.arrays: Slots = {}

    def entry(self, entry: Entry, state: Slots) -> None:
        signed = entry.stages[0].kind == "map"  # in a sum, one row outside the model's domain would hide all the others
        slots = state | {
            input_slot(name): to_stored(sample(array, SAMPLE_ROWS, seed, signed=signed))
            for seed, (name, array) in enumerate(entry.inputs.items())
        }
        for stage in entry.stages:
            known: dict[int, tuple[Slots, dict[str, float]]] = {}
            for function in stage.functions:
                slots[WORK] = self._work(stage, function)
                if (count := int(slots[WORK][0])) not in known:
                    known[count] = self._answer(entry, [stage], slots)
                self._record(function, slots, *known[count])
            slots |= known[count][0]
        for loop in entry.loops:
            self._loop(entry, loop, state)

    def _loop(self, entry: Entry, loop: Loop, state: Slots) -> None:
        stages, slots = (
            [stage for stage in entry.stages if stage.name in loop.stages],
            {**state, WORK: np.array([0, 1], np.int32)},
        )
        steps = _LOOP_STEPS if self._run(entry, stages, slots)[value_slot(REPORT)][-1] else 1
        answers, tolerances = self._answer(entry, stages * steps, slots)
        answers[value_slot(REPORT)][-1] += steps - 1
        for function in loop.functions:
            self._record(function, {**state, WORK: np.array([_LOOP_STEPS, 0], np.int32)}, answers, tolerances)

    def _work(self, stage: Stage, function: Function) -> np.ndarray:
        if stage.kind != "sum":
            return np.array([0, 1], np.int32)
        reference = self._traced.references[stage.name].function
        rows = min(
            function.rows - 3, reference.rows - 3, 2 * reference.tile + 3
        )  # several tiles, and one that is short
        return np.array([max(rows, 1), 0], np.int32)

    def _run(self, entry: Entry, stages: Sequence[Stage], slots: Slots) -> Slots:
        results: Slots = {}
        for stage in stages:
            reference = self._traced.references[stage.name]
            function, held = reference.function, slots | results
            shapes = [
                self._traced.manifest.slot(entry, slot).stored.full_shape(function.rows) for slot in function.inputs
            ]
            arguments = [np.resize(held[slot], shape) for slot, shape in zip(function.inputs, shapes, strict=True)]
            if stage.name not in self._compiled:
                lowered = jax.jit(jaxpr_as_fun(reference.jaxpr)).trace(*arguments).lower()
                self._compiled[stage.name] = lowered.compile(quick_options())
            results |= zip(function.outputs, map(np.array, self._compiled[stage.name](*arguments)), strict=True)
        return results

    def _answer(self, entry: Entry, stages: Sequence[Stage], slots: Slots) -> tuple[Slots, dict[str, float]]:
        answers = self._run(entry, stages, slots)
        tolerances = {slot: rounding(answer) for slot, answer in answers.items()}
        for _ in range(2):
            moved = self._run(entry, stages, {slot: self._nudged(array) for slot, array in slots.items()})
            for slot, answer in answers.items():
                if answer.dtype.kind == "f":
                    with np.errstate(all="ignore"):
                        tolerances[slot] += _SENSITIVITIES / 2 * magnitude(np.asarray(moved[slot] - answer))
        return answers, tolerances

    def _nudged(self, array: np.ndarray) -> np.ndarray:
        """Moved by a rounding error. Whole numbers stay, since a program may use them as counts or compare them."""
        if array.dtype.kind != "f":
            return array
        towards = np.where(self._random.random(array.shape) < 0.5, np.inf, -np.inf).astype(array.dtype)
        with np.errstate(all="ignore"):
            return np.where(array == np.rint(array), array, np.nextafter(array, towards))

    def _record(self, function: Function, slots: Slots, answers: Slots, tolerances: Mapping[str, float]) -> None:
        if function.name not in self.checks:
            self.checks[function.name] = Check(
                tuple(self._keep(slots[slot]) for slot in function.inputs),
                tuple(self._keep(answers[slot]) for slot in function.outputs),
                tuple(tolerances[slot] for slot in function.outputs),
            )

    def _keep(self, array: np.ndarray) -> str:
        """Store an array once, under a name made from its content."""
        name = hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes()).hexdigest()[:16]
        self.arrays[name] = array
        return name


def rounding(answer: np.ndarray) -> float:
    """How far rounding alone may move an answer."""
    if answer.dtype.kind != "f":
        return 0.0
    limits = np.finfo(answer.dtype)  # below `tiny`, a device may flush to zero
    return _ROUNDINGS[answer.dtype.name] * float(limits.eps) * magnitude(answer) + float(limits.tiny)
