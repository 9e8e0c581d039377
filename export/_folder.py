"""An artifact's folder, which appears whole or not at all, and never at the cost of the user's other work."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import hashlib
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from pinnion.runtime import PinnionError, _checkpoint
from pinnion.runtime._artifact import read_manifest
from pinnion.runtime._format import CHECKS, MANIFEST, STATE

_OURS = {MANIFEST, STATE, CHECKS, "stablehlo", "modules", "native", "inline"}


def require_replaceable(folder: Path, overwrite: bool) -> None:
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    if not ((folder / "stablehlo").is_dir() and ((folder / MANIFEST).is_file() or (folder / CHECKS).is_file())):
        raise PinnionError(f"{folder} exists and is not an artifact, so it is left alone. Choose another path.")
    if overwrite or not (folder / STATE).exists():
        return
    remedy = "To discard it, export with --overwrite (overwrite=True)"
    try:
        exported, steps = read_manifest(folder).exported_state, _checkpoint.steps_taken(folder / STATE)
    except PinnionError as error:
        raise PinnionError(f"{folder} may hold trained state, and cannot be read. {remedy}. ({error})") from None
    if steps or exported != digest(folder / STATE):
        raise PinnionError(
            f"{folder} holds trained state{f' ({steps} steps)' if steps else ''}. {remedy}; "
            "to keep it and add a target, use `pinnion rebuild`."
        )


def digest(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.contextmanager
def staged(folder: Path, last_check: Callable[[Path], None]) -> Iterator[Path]:
    """A new folder to fill, which then takes the place of `folder`. `last_check(new)` runs just before, under a lock."""
    new = folder.with_name(f".{folder.name}.{secrets.token_hex(4)}.partial")
    try:
        new.mkdir(parents=True)
        yield new
        _flush(new)
        with _locked(folder.parent):
            last_check(new)
            _swap_in(new, folder)
    except OSError as error:
        raise PinnionError(
            f"Cannot write {folder}: {error.strerror}. Any earlier artifact is unchanged. Check the path and the free space."
        ) from error
    finally:
        shutil.rmtree(new, ignore_errors=True)


def _flush(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            with open(path, "rb") as file:
                os.fsync(file.fileno())


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some cluster file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _swap_in(new: Path, folder: Path) -> None:
    """Leaves the old folder, if there was one, at `new`."""
    if not folder.exists():
        new.rename(folder)
        return
    for path in folder.iterdir():  # the user's plots, notes and checkpoints stay
        if path.name not in _OURS:
            if path.is_dir() and not path.is_symlink():
                shutil.copytree(path, new / path.name, symlinks=True)
            else:
                shutil.copy2(path, new / path.name, follow_symlinks=False)
    if not _exchange(new, folder):
        old = folder.rename(new.with_suffix(".old"))
        new.rename(folder)
        old.rename(new)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system and the file system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    here, exchange = -100, 2  # AT_FDCWD, RENAME_EXCHANGE
    return rename is not None and rename(here, bytes(first), here, bytes(second), exchange) == 0
