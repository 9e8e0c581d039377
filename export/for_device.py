"""What solving needs of a build: one for a device of this machine, and a refusal before the training."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from pinnion.runtime import trial

from ._build.folder import require_replaceable
from ._build.pipeline import build_here
from ._targets.registry import expand
from .program.stages import Program


def build_for_device(program: Program, path: Path, device: str) -> Path:
    """The quickest build that runs on `device`."""
    backend, _ = trial.parse(device)
    if backend != "cpu":
        trial.open_device(device)  # a missing device is reported before the compile
    return build_here(program, path, backend, reuses=True)


def require_buildable(path: Path, targets: Iterable[str], overwrite: bool) -> None:
    """Raises now what `build` would raise of these."""
    expand(targets)
    require_replaceable(path.resolve(), overwrite)
