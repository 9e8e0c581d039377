"""An artifact's check vectors: inputs, with JAX's own answers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy

from .artifact import read_file
from .manifest import CHECKS, Entry, Family, Function, Manifest


@dataclass(frozen=True)
class Case:
    """One call of one function, in stored form. An answer of NaN or infinity must be met exactly."""

    entry: Entry
    function: Function
    inputs: list[np.ndarray]
    answers: list[np.ndarray]
    tolerances: tuple[float, ...]  # absolute


def cases(folder: Path, manifest: Manifest, family: Family) -> Iterator[Case]:
    arrays = safetensors.numpy.load(read_file(folder, manifest, CHECKS))
    for entry, function in manifest.functions(family):
        check = manifest.checks[function.name]
        filled = [
            np.resize(arrays[key], manifest.slot(entry, slot).stored.full_shape(function.rows))
            for slot, key in zip((*function.inputs, *function.outputs), (*check.inputs, *check.answers), strict=True)
        ]
        yield Case(entry, function, filled[: len(check.inputs)], filled[len(check.inputs) :], check.tolerances)


def largest_error(result: np.ndarray, answer: np.ndarray) -> float:
    """The largest absolute difference: infinite where only one of the two is NaN or infinite."""
    differs = (result != answer) & ~(np.isnan(result) & np.isnan(answer))
    with np.errstate(all="ignore"):
        errors = np.abs(result[differs].astype(np.float64) - answer[differs])
    return float(np.where(np.isnan(errors), np.inf, np.maximum(errors, answer.dtype.kind != "f")).max(initial=0))


def magnitude(array: np.ndarray) -> float:
    """The largest finite absolute value."""
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))
