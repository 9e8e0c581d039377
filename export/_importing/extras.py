"""The optional packages, and the files that they read."""

from __future__ import annotations

import importlib.util
import os
from pathlib import Path

from pinnion.runtime import PinnionError

_PACKAGES = {"onnx": ("onnx", "onnxruntime"), "torch": ("torch", "onnx")}


def require_extra(extra: str) -> None:
    if missing := [package for package in _PACKAGES[extra] if not importlib.util.find_spec(package)]:
        raise PinnionError(
            f"Importing this model needs {' and '.join(missing)}. "
            f"Run this in pinnion's checkout: pip install '.[{extra}]'"
        )


def existing(path: object, wanted: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise PinnionError(f"Give {wanted}, not a {type(path).__name__}.")
    if not Path(path).is_file():
        raise PinnionError(f"There is no file {path}. Give {wanted}.")
    with open(path, "rb") as file:
        if file.read(24) == b"version https://git-lfs.":
            raise PinnionError(f"{path} is only a Git LFS pointer to the model. Fetch it with: git lfs pull")
    return Path(path)


def first_line(error: Exception) -> str:
    """Of the error's own message, which TorchScript puts after a traceback."""
    lines = str(error).strip().splitlines() or [""]
    return lines[-1 if "Traceback of TorchScript" in str(error) else 0].rstrip(". ")[:300]
