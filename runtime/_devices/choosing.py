"""Finding a device, and choosing and loading an artifact's module for it."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from pinnion.runtime.format.artifact import read_file
from pinnion.runtime.format.manifest import BuiltTarget, Manifest
from pinnion.runtime.support import processor
from pinnion.runtime.support.errors import PinnionError

from . import hal
from .bindings import reason
from .driver import DriverError, open_driver
from .gpu import Gpu
from .gpu_module import GpuModule
from .hal_module import HalModule
from .interface import Device, Module

GPU_BACKENDS = ("cuda", "hip", "vulkan")

_LOCAL_RANKS = (
    *("OMPI_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "PALS_LOCAL_RANKID"),
    *("PMI_LOCAL_RANK", "FLUX_TASK_LOCAL_ID", "SLURM_LOCALID"),
)
_OPEN: dict[tuple[str, int, int], Device] = {}


def devices() -> dict[str, str]:
    """The devices that `load` can use here, each with a description."""
    found = {"cpu": f"{processor.machine()} ({' '.join(sorted(processor.features()))})"}
    for backend in GPU_BACKENDS:
        with contextlib.suppress(PinnionError):
            found |= {f"{backend}:{index}": name for index, name in enumerate(_names(backend))}
    return found


def unavailable() -> dict[str, str]:
    """The back ends that have no device here, each with the reason."""
    reasons = {}
    for backend in GPU_BACKENDS:
        try:
            _names(backend)
        except PinnionError as error:
            reasons[backend] = str(error)
    return reasons


def parse(device: str) -> tuple[str, int | None]:
    """A device's back end and index."""
    match = re.fullmatch(r"(cpu)|(cuda|hip|rocm|vulkan)(?::(\d+))?", device) if isinstance(device, str) else None
    if match is None:
        raise PinnionError(
            f"Unknown device {device!r}. Use 'cpu', 'cuda', 'hip' or 'vulkan', or an index as in 'cuda:1'."
        )
    return (match[1] or match[2]).replace("rocm", "hip"), None if match[3] is None else int(match[3])


def candidates(manifest: Manifest, backend: str, folder: object) -> list[BuiltTarget]:
    """The artifact's modules that may run on `backend`, best first."""
    targets = [target for target in manifest.targets if target.backend == backend]
    remedy = f"Add it with `pinnion rebuild {folder} --target {backend}`"
    if not targets:
        held = ", ".join(target.name for target in manifest.targets) or "none"
        raise PinnionError(f"{folder} has no {backend} target (it has: {held}). {remedy}.")
    if backend != "cpu":
        return sorted(targets, key=lambda target: (len(target.name), target.name), reverse=True)
    lacking = {target.name: processor.lacks(target.machine, target.features) for target in targets}
    if all(lacking.values()):
        needs = "; ".join(f"{name} needs {', '.join(missing)}" for name, missing in lacking.items())
        raise PinnionError(f"This CPU cannot run any module of {folder}: {needs}. {remedy} on this machine.")
    return sorted((t for t in targets if not lacking[t.name]), key=lambda target: -len(target.features))


def local_rank() -> int:
    """This process's rank among those on its machine, as MPI's launchers, Flux and Slurm give it."""
    ranks = (os.environ.get(name, "") for name in _LOCAL_RANKS)
    return next((int(rank) for rank in ranks if rank.isdecimal()), 0)


def _names(backend: str) -> list[str]:
    try:
        if backend in ("cuda", "hip"):
            names = open_driver(backend).device_names()
        else:
            names = [info["name"] for info in hal.available(backend)]
        why = "its driver finds none. Check that this job was given a GPU"
    except DriverError as error:
        names, why = [], f"{error.cause}. Check that this job was given a GPU, and that its driver works"
    except (OSError, RuntimeError, ValueError) as error:
        names, why = [], f"{reason(error)}. Install its driver, or add its folder to LD_LIBRARY_PATH"
    if not names:
        raise PinnionError(f"No {backend} device is available: {why}.")
    return names


def open_device(name: str) -> Device:
    """The process's one `Device` for a piece of hardware, so that all models on it share one queue and one pool."""
    backend, index = parse(name)
    names = _names(backend)
    if (index or 0) >= len(names):
        raise PinnionError(f"There is no device {name}; this machine has {len(names)}. See `pinnion devices`.")
    index = local_rank() % len(names) if index is None else index
    key = (backend, index, os.getpid())
    if key not in _OPEN:
        device = Gpu(backend, index, names[index]) if backend in ("cuda", "hip") else hal.HalDevice(backend, index)
        _OPEN.setdefault(key, device)
    return _OPEN[key]


def open_module(folder: Path, manifest: Manifest, device_name: str) -> Module:
    """The artifact's best module for a device. A GPU's driver is the judge of which architectures it runs."""
    backend, _ = parse(device_name)
    targets = candidates(manifest, backend, folder)
    device = open_device(device_name)
    refusals = []
    for target in targets:
        try:
            with device.lock:
                if isinstance(device, Gpu):
                    return GpuModule(device, target, folder, manifest)
                return HalModule(device, target, read_file(folder, manifest, target.files[0]))
        except DriverError as error:
            refusals.append(f"{target.name}: {error.cause}")
        except (RuntimeError, ValueError) as error:
            refusals.append(f"{target.name}: {reason(error)}")
    raise PinnionError(
        f"{device.name} ({device.description}) cannot load any module of {folder}, which IREE "
        f"{manifest.versions.get('iree-base-compiler')} compiled ({'; '.join(refusals)}). "
        f"Run `pinnion rebuild {folder}`, with `--target {backend}:ARCHITECTURE` if the device is of another kind."
    )
