"""An artifact's folder, which appears whole or not at all, and never at the cost of the user's other work."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from pinnion.export._targets.registry import TARGETS
from pinnion.runtime import PinnionError
from pinnion.runtime.format import checkpoint
from pinnion.runtime.format.artifact import read_manifest
from pinnion.runtime.format.manifest import CHECKS, MANIFEST, STATE
from pinnion.runtime.support.files import leftovers, partial_path, sync_folder
from pinnion.runtime.support.locks import lock_path, sole_writer
from pinnion.runtime.support.orphans import if_killed

_OURS = {MANIFEST, STATE, CHECKS, "stablehlo", *(kind.folder for kind in TARGETS.values())}


def require_replaceable(folder: Path, overwrite: bool) -> None:
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    if not ((folder / "stablehlo").is_dir() and ((folder / MANIFEST).is_file() or (folder / CHECKS).is_file())):
        raise PinnionError(f"{folder} exists and is not an artifact, so it is left alone. Choose another path.")
    if overwrite or not (folder / STATE).exists():
        return
    remedy = "To discard it, export with --overwrite (overwrite=True)"
    try:
        exported, steps = read_manifest(folder).exported_state, checkpoint.steps_taken(folder / STATE)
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
    """A new folder to fill, which then replaces `folder`. `last_check(new)` runs just before, under a lock."""
    new = partial_path(folder)
    try:
        with contextlib.ExitStack() as building:
            folder.parent.mkdir(parents=True, exist_ok=True)
            building.enter_context(if_killed("rm", "-rf", "--", new))
            with _locked(folder.parent):
                _clear_up_after_kills(folder)
                with _not_training(folder):  # said now, and not after the compile
                    new.mkdir()
                building.enter_context(_locked(new))
            yield new
            _flush(new)
            with _locked(folder.parent), _not_training(folder):
                last_check(new)
                _swap_in(new, folder)
                sync_folder(folder.parent)
    except OSError as error:
        raise PinnionError(
            f"Cannot write {folder}: {error.strerror or error}. Any earlier artifact is unchanged. "
            "Check the path and the free space."
        ) from error
    finally:
        shutil.rmtree(new, ignore_errors=True)


def _not_training(folder: Path) -> contextlib.AbstractContextManager[None]:
    return sole_writer(folder / STATE) if (folder / STATE).exists() else contextlib.nullcontext()


def _clear_up_after_kills(folder: Path) -> None:
    """For when `if_killed` died too, as with a node. A build holds its staging folder's lock while it lives."""
    for old in leftovers(folder, ".old"):
        if not folder.exists():
            old.rename(folder)
    for partial in leftovers(folder):
        with contextlib.suppress(OSError), _locked(partial, wait=False) as abandoned:
            if abandoned:
                shutil.rmtree(partial)


def _flush(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        if path.is_dir():
            sync_folder(path)
        else:
            with open(path, "rb") as file:
                os.fsync(file.fileno())


@contextlib.contextmanager
def _locked(folder: Path, *, wait: bool = True) -> Iterator[bool]:
    """Gives whether the lock was had: some cluster file systems have none."""
    descriptor, held = os.open(folder, os.O_RDONLY), False
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            held = True
        yield held
    finally:
        os.close(descriptor)


def _swap_in(new: Path, folder: Path) -> None:
    """Leaves the old folder, if there was one, at `new`."""
    if not folder.exists():
        new.rename(folder)
        return
    try:
        ours = {MANIFEST, STATE, *read_manifest(folder).checksums}
    except PinnionError:
        ours = _OURS
    _keep_users_files(folder, new, {*(folder / name for name in ours), lock_path(folder / STATE)})
    with contextlib.suppress(OSError):
        shutil.copymode(folder, new)
    working_in = None
    with contextlib.suppress(OSError):
        working_in = Path.cwd()
    if not _exchange(new, folder):
        old = folder.rename(new.with_suffix(".old"))
        try:
            new.rename(folder)
        finally:
            old.rename(new if folder.exists() else folder)
    if working_in is not None and working_in.is_relative_to(folder):
        with contextlib.suppress(OSError):
            os.chdir(working_in)


def _keep_users_files(old: Path, new: Path, ours: Collection[Path]) -> None:
    """Plots, notes and checkpoints stay. As hard links, so that a log that is open goes on growing."""
    for path in old.iterdir():
        kept = new / path.name
        if path in ours:
            continue
        if path.is_dir() and not path.is_symlink():
            kept.mkdir(exist_ok=True)
            _keep_users_files(path, kept, ours)
            if path.name in _OURS and not any(kept.iterdir()):
                kept.rmdir()
        elif not os.path.lexists(kept):
            try:
                os.link(path, kept, follow_symlinks=False)
            except OSError:
                shutil.copy2(path, kept, follow_symlinks=False)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system and the file system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    here, exchange = -100, 2  # AT_FDCWD, RENAME_EXCHANGE
    return rename is not None and rename(here, bytes(first), here, bytes(second), exchange) == 0
