"""A build for one device of this machine, which is what `train.solve` needs."""

from __future__ import annotations

from pathlib import Path

from pinnion.runtime import trial

from ._build.pipeline import build, build_for_this_cpu
from .program.stages import Program


def build_for_device(program: Program, path: Path, device: str) -> Path:
    """The quickest build that runs on `device`."""
    backend, _ = trial.parse(device)
    if backend == "cpu":
        return build_for_this_cpu(program, path)
    trial.open_device(device)  # a missing device is reported before the compile
    return build(program, path, targets=[backend])
