"""Running an artifact's check vectors: inputs, with JAX's own answers."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy

from ._artifact import read_file
from ._errors import PinnionError
from ._files import cache_folder, remember
from ._format import CHECKS, Entry, Family, Function, Manifest
from ._module import Context, Module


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


def verify(folder: Path, manifest: Manifest, module: Module) -> dict[str, float]:
    """Run every function of `module`. Gives the largest error of each, relative to its largest answer."""
    with module.device.turn:
        context = module.acquire()
        try:
            return {
                case.function.name: _run(case, manifest, module, context)
                for case in cases(folder, manifest, module.device.family)
            }
        finally:
            module.release(context)


def _run(case: Case, manifest: Manifest, module: Module, context: Context) -> float:
    device, function, worst = module.device, case.function, 0.0
    storage = [device.allocate(answer.nbytes) for answer in case.answers] if function.name in manifest.mapped() else []
    results = context.call(function, [*map(device.upload, case.inputs), *storage])
    for slot, result, answer, allowed in zip(function.outputs, results, case.answers, case.tolerances, strict=True):
        error = largest_error(device.peek(result, answer.shape, answer.dtype.name), answer)
        if error > allowed:
            raise PinnionError(
                f"IREE disagrees with JAX on {device.name} ({module.target.name}): '{slot.partition('/')[2]}' of "
                f"{function.name} is off by {error:.3g}, where {allowed:.3g} is allowed. Do not use this module. "
                "Try another target or device, or write that result with other operations."
            )
        worst = max(worst, error / (magnitude(answer) or 1))
    return worst


def verify_once(folder: Path, manifest: Manifest, module: Module) -> None:
    """`verify`, unless this module has passed on this kind of device before."""
    parts = [manifest.checksums[module.target.files[0]], manifest.checksums[CHECKS], module.device.description]
    record = cache_folder() / "verified" / hashlib.sha256("\n".join(parts).encode()).hexdigest()
    if not record.is_file():
        verify(folder, manifest, module)
        remember(record, b"")


def largest_error(result: np.ndarray, answer: np.ndarray) -> float:
    """The largest absolute difference: infinite where only one of the two is NaN or infinite."""
    differs = (result != answer) & ~(np.isnan(result) & np.isnan(answer))
    with np.errstate(all="ignore"):
        errors = np.abs(result[differs].astype(np.float64) - answer[differs])
    return float(np.where(np.isnan(errors), np.inf, np.maximum(errors, answer.dtype.kind != "f")).max(initial=0))


def magnitude(array: np.ndarray) -> float:
    """The largest finite absolute value."""
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))
