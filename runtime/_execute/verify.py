"""Running an artifact's check vectors on a device."""

from __future__ import annotations

import dataclasses
import hashlib
from pathlib import Path

import numpy as np

from pinnion.runtime._devices.interface import Context, Module
from pinnion.runtime.format.checks import Case, cases, largest_error, magnitude
from pinnion.runtime.format.manifest import CHECKS, WORK, Family, Manifest
from pinnion.runtime.format.slots import parse_slot
from pinnion.runtime.support.errors import PinnionError
from pinnion.runtime.support.files import cache_folder, remember


def verify(folder: Path, manifest: Manifest, module: Module) -> dict[str, float]:
    """Run every function of `module`. Gives the largest error of each, relative to its largest answer."""
    device, errors = module.device, dict[str, float]()
    stages = [stage for entry in manifest.entries.values() for stage in entry.stages]
    held = {function.name for stage in stages for function in module.functions(stage)}
    families: tuple[Family, ...] = ("cpu",) if device.is_cpu else ("gpu", "block")
    with device.lock:
        context = module.acquire()
        try:
            for case in (case for family in families for case in cases(folder, manifest, family)):
                name, rows = case.function.name, case.function.rows
                if name not in errors and (name in held or device.is_cpu):  # only the CPU has an entry point's loops
                    errors[name] = _run(case, rows, manifest, module, context)
                    if module.takes_any_rows(case.function):
                        more = 2 * rows + rows // 2 + 1  # several blocks, and a short tile
                        longer = _with_rows(case, more, manifest)
                        errors[name] = max(errors[name], _run(longer, more, manifest, module, context))
        finally:
            module.release(context)
    return errors


def _with_rows(case: Case, count: int, manifest: Manifest) -> Case:
    """The case's rows again and again, shifted each time so that no two tiles are the same."""
    function, index = case.function, np.arange(count)
    index = (index + index // function.rows) % function.rows

    def repeated(slots: tuple[str, ...], arrays: list[np.ndarray]) -> list[np.ndarray]:
        return [a[index] if manifest.slot(case.entry, slot).rows else a for slot, a in zip(slots, arrays, strict=True)]

    inputs, answers = repeated(function.inputs, case.inputs), repeated(function.outputs, case.answers)
    return dataclasses.replace(case, inputs=inputs, answers=answers)


def _run(case: Case, rows: int, manifest: Manifest, module: Module, context: Context) -> float:
    device, function, worst = module.device, case.function, 0.0
    inputs, work, into = dict(zip(function.inputs, case.inputs, strict=True)), (rows, 0), None
    if WORK in inputs:
        given = tuple(inputs.pop(WORK).tolist())
        work = work if module.takes_any_rows(function) else given
    if function.name in manifest.mapped():
        into = {slot: device.allocate(manifest.slot(case.entry, slot), rows) for slot in function.outputs}
    results = context.call(function, {slot: device.upload(array) for slot, array in inputs.items()}, work, into)
    for (slot, result), answer, allowed in zip(results.items(), case.answers, case.tolerances, strict=True):
        error = largest_error(device.peek(result, answer.shape, answer.dtype.name), answer)
        if error > allowed:
            raise PinnionError(
                f"IREE disagrees with JAX on {device.name} ({module.target.name}): "
                f"'{parse_slot(slot).name}' of {function.name} is off by {error:.3g}, where {allowed:.3g} is allowed. "
                "Do not use this module. Try another target or device, or write that result with other operations."
            )
        worst = max(worst, error / (magnitude(answer) or 1))
    return worst


def verify_once(folder: Path, manifest: Manifest, module: Module) -> None:
    """`verify`, unless this module has passed on this kind of device before."""
    parts = [*(manifest.checksums[file] for file in (*module.target.files, CHECKS)), module.device.description]
    record = cache_folder() / "verified" / hashlib.sha256("\n".join(parts).encode()).hexdigest()
    if not record.is_file():
        verify(folder, manifest, module)
        remember(record, b"")
