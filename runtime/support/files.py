"""Where pinnion keeps its own files, and how it writes a file so that it appears whole or not at all."""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
from pathlib import Path

from .errors import PinnionError


def write_atomically(path: Path, data: bytes) -> None:
    """Replace `path`, or the file that it links to, with `data`. A crash or a full disk leaves the old one whole."""
    file = Path(os.path.realpath(path))
    if os.path.exists(file) and not os.path.isfile(file):
        raise PinnionError(f"Cannot write {path}: it is a folder or a device. Give the name of a file.")
    partial = partial_path(file)
    try:
        with open(partial, "xb") as stream:
            with contextlib.suppress(OSError):
                shutil.copymode(file, partial)
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(partial, file)
    except OSError as error:
        raise PinnionError(
            f"Cannot write {path}: {error.strerror}. Any earlier file is unchanged. Check the folder and the disk."
        ) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    sync_folder(file.parent)


def partial_path(path: Path) -> Path:
    """A new hidden name beside `path`, for what will take its place."""
    return path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")


def leftovers(path: Path, suffix: str = ".partial") -> list[Path]:
    """Those names, from writers that are at work or were killed."""
    return sorted(path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}{suffix}"))


def sync_folder(folder: Path) -> None:
    """Make the folder's new names outlast a power cut, where the file system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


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
