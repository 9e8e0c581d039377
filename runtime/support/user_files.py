"""Telling the user's own source files from pinnion's and from libraries'."""

from __future__ import annotations

import site
import sysconfig
from pathlib import Path

_OURS = [(Path(__file__).parents[2] / name).resolve() for name in ("cli", "export", "runtime", "train")]
_LIBRARIES = [
    Path(folder).resolve()
    for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
]


def is_ours(file: str) -> bool:
    return any(map(Path(file).resolve().is_relative_to, _OURS))


def is_users(file: str) -> bool:
    path = Path(file).resolve()
    installed = "site-packages" in (*Path(file).parts, *path.parts) or any(map(path.is_relative_to, _LIBRARIES))
    return not (installed or file.startswith("<frozen") or is_ours(file))
