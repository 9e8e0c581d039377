"""Running an artifact's check vectors on a device."""

from __future__ import annotations

import hashlib
from collections import Counter
from pathlib import Path

import numpy as np

from pinnion.runtime._devices.interface import Context, Module
from pinnion.runtime.format.checks import Case, cases, largest_error, magnitude, with_more_rows
from pinnion.runtime.format.manifest import CHECKS, WORK, Family, Function, Manifest
from pinnion.runtime.format.slots import parse_slot
from pinnion.runtime.support.errors import FailedCheck
from pinnion.runtime.support.files import cache_folder, remember


class Errors(dict[str, float]):
    """The largest error of each function, relative to its largest answer."""

    def __init__(self) -> None:
        self.finite = Counter[str]()  # by function, how many of the answers that were compared are finite


def verify(folder: Path, manifest: Manifest, module: Module) -> Errors:
    """Run every function of `module`."""
    device, errors = module.device, Errors()
    stages = [stage for entry in manifest.staged for stage in entry.stages]
    held = {function.name for stage in stages for function in module.functions(stage)}
    families: tuple[Family, ...] = ("cpu",) if device.is_cpu else ("gpu", "block")
    with device.lock:
        context = module.acquire()
        try:
            for case in (case for family in families for case in cases(folder, manifest, family)):
                name, rows = case.function.name, case.function.rows
                if name in held or device.is_cpu:  # only the CPU has an entry point's loops
                    calls = {rows: case}
                    if name not in errors and module.takes_any_rows(case.function):
                        more = with_more_rows(case, manifest)
                        calls[len(more.answers[0])] = more
                    for count, call in calls.items():
                        errors[name] = max(errors.get(name, 0), _run(call, count, manifest, module, context))
                        errors.finite[name] += sum(int(np.isfinite(answer).sum()) for answer in call.answers)
        finally:
            module.release(context)
    return errors


def _run(case: Case, rows: int, manifest: Manifest, module: Module, context: Context) -> float:
    device, function, worst = module.device, case.function, 0.0
    inputs, work, into = dict(zip(function.inputs, case.inputs, strict=True)), (rows, 0), None
    if WORK in inputs:
        given = tuple(inputs.pop(WORK).tolist())
        work = work if module.takes_any_rows(function) else given
    if function.name in manifest.mapped():
        into = {slot: device.allocate(manifest.slot(case.entry, slot), rows) for slot in function.outputs}
    slots = {slot: device.upload(array) for slot, array in inputs.items()}
    totals = [np.zeros_like(answer) for answer in case.answers]
    for share in [work] if case.workers == 1 else [(worker, case.workers) for worker in range(case.workers)]:
        for total, result in zip(totals, context.call(function, slots, share, into).values(), strict=True):
            with np.errstate(all="ignore"):
                total += device.peek(result, total.shape, total.dtype.name)
    for slot, total, answer, allowed in zip(function.outputs, totals, case.answers, case.tolerances, strict=True):
        if (error := largest_error(total, answer)) > allowed:
            shared = f", as {case.workers} workers," * (case.workers > 1)
            whose, remedy = _blame(function, module)
            raise FailedCheck(
                f"{whose} on {device.name} ({module.target.name}): '{parse_slot(slot).name}' of "
                f"{function.name}{shared} is off by {error:.3g}, where {allowed:.3g} is allowed.\n"
                f"Do not use this module. {remedy}."
            )
        worst = max(worst, error / (magnitude(answer) or 1))
    return worst


def _blame(function: Function, module: Module) -> tuple[str, str]:
    if not module.has_own_kernels(function):
        return "IREE disagrees with JAX", "Try another target or device, or write that result with other operations"
    option = " here" if module.device.is_cpu else " with `--kernels iree`"
    return "pinnion's kernels disagree with JAX", f"Run `pinnion rebuild`{option}, and report this"


def verify_once(folder: Path, manifest: Manifest, module: Module) -> None:
    """`verify`, unless this module has passed on this kind of device before."""
    parts = [*(manifest.checksums[file] for file in (*module.target.files, CHECKS)), module.device.description]
    record = cache_folder() / "verified" / hashlib.sha256("\n".join(parts).encode()).hexdigest()
    if not record.is_file():
        verify(folder, manifest, module)
        remember(record, b"")
