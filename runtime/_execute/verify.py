"""Running an artifact's check vectors on a device."""

from __future__ import annotations

import hashlib
from pathlib import Path

from pinnion.runtime._devices.module import Context, Module
from pinnion.runtime.format.checks import Case, cases, largest_error, magnitude
from pinnion.runtime.format.manifest import CHECKS, Manifest
from pinnion.runtime.support.errors import PinnionError
from pinnion.runtime.support.files import cache_folder, remember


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
