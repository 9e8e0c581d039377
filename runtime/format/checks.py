"""An artifact's check vectors: inputs, with JAX's own answers."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy

from .artifact import read_file
from .manifest import CHECKS, Entry, Family, Function, Manifest

_ROUNDINGS = {"float16": 8, "float32": 128, "float64": 4096}
_WORKERS = 3


@dataclass(frozen=True)
class Case:
    """One call of one function, in stored form. An answer of NaN or infinity must be met exactly."""

    entry: Entry
    function: Function
    inputs: list[np.ndarray]
    answers: list[np.ndarray]
    tolerances: tuple[float, ...]  # absolute
    workers: int = 1  # a split stage is called as each of so many, and the results are added


def cases(folder: Path, manifest: Manifest, family: Family) -> Iterator[Case]:
    """Every call that checks a family's functions. A tile of few rows is called until it has seen all a vector's."""
    arrays, mapped = safetensors.numpy.load(read_file(folder, manifest, CHECKS)), manifest.mapped()
    for entry, function in manifest.functions(family):
        kinds = [manifest.slot(entry, slot).stored for slot in (*function.inputs, *function.outputs)]
        first, inputs = manifest.checks[function.name], len(function.inputs)
        for check in (first, *first.more):
            held = [arrays[key] for key in (*check.inputs, *check.answers)]
            for start in range(0, len(held[-1]), function.rows) if function.name in mapped else [0]:
                rows = np.arange(start, start + function.rows)
                filled = [
                    array.take(rows, 0, mode="wrap") if kind.rows else array.reshape(kind.shape)
                    for array, kind in zip(held, kinds, strict=True)
                ]
                yield (case := Case(entry, function, filled[:inputs], filled[inputs:], check.tolerances))
        if any(stage.kind == "split" and function in stage.functions for stage in entry.stages):
            yield dataclasses.replace(case, workers=_WORKERS)


def with_more_rows(case: Case, manifest: Manifest) -> Case:
    """For a function that takes any number: two tiles and a short one, shifted so that no two are the same."""
    function = case.function
    index = np.arange(2 * function.rows + function.rows // 2 + 1)
    index = (index + index // function.rows) % function.rows

    def repeated(slots: tuple[str, ...], arrays: list[np.ndarray]) -> list[np.ndarray]:
        return [a[index] if manifest.slot(case.entry, slot).rows else a for slot, a in zip(slots, arrays, strict=True)]

    inputs, answers = repeated(function.inputs, case.inputs), repeated(function.outputs, case.answers)
    return dataclasses.replace(case, inputs=inputs, answers=answers)


def first_of_each(cases: Iterable[Case]) -> list[Case]:
    """Each function's first case, which has the exported weights."""
    return [next(own) for _, own in itertools.groupby(cases, lambda case: case.function)]


def largest_error(result: np.ndarray, answer: np.ndarray) -> float:
    """The largest absolute difference: infinite where only one of the two is NaN or infinite."""
    differs = (result != answer) & ~(np.isnan(result) & np.isnan(answer))
    with np.errstate(all="ignore"):
        errors = np.abs(result[differs].astype(np.float64) - answer[differs])
    return float(np.where(np.isnan(errors), np.inf, np.maximum(errors, answer.dtype.kind != "f")).max(initial=0))


def magnitude(array: np.ndarray) -> float:
    """The largest finite absolute value."""
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def rounding(answer: np.ndarray, is_single: bool = False) -> float:
    """How far rounding alone may move an answer. One that `is_single` has no more than float32's digits."""
    if answer.dtype.kind != "f":
        return 0.0
    limits = np.finfo(min(answer.dtype, np.dtype("f4")) if is_single else answer.dtype)  # a device may flush `tiny`
    return _ROUNDINGS[limits.dtype.name] * float(limits.eps) * magnitude(answer) + float(limits.tiny)
