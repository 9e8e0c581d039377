"""Where pinnion keeps its own files, and how it writes a file so that it appears whole or not at all."""

from __future__ import annotations

import contextlib
import os
import secrets
from pathlib import Path

from ._errors import PinnionError


def write_atomically(path: Path, data: bytes) -> None:
    """Replace `path` with `data`. A crash or a full disk leaves the old file as it was."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with open(partial, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        raise PinnionError(
            f"Cannot write {path}: {error.strerror}. Any earlier file is unchanged. Check the folder and its free space."
        ) from None
    finally:
        if os.path.lexists(partial):
            partial.unlink()


def cache_folder() -> Path:
    """The folder for compiled modules, compiler logs and records of checked devices. It is safe to delete."""
    if chosen := os.environ.get("PINNION_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "pinnion"


def remember(path: Path, data: bytes) -> None:
    """Write a file of the cache. A cache that cannot be written only costs time, so that is no error."""
    with contextlib.suppress(OSError, PinnionError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, data)
