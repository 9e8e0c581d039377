"""One writer at a time for a checkpoint."""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from .errors import PinnionError
from .files import leftovers


@contextlib.contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Refuse if another process is writing `path`. The system frees the lock when its holder dies, however it dies.

    What a killed writer left half written is removed.
    Some cluster file systems have no locks. There this lets everyone in, so writers also look before they replace.
    """
    file = Path(os.path.realpath(path))
    lock = lock_path(file)
    try:
        descriptor = _acquire(lock, path)
    except OSError as error:
        raise PinnionError(f"Cannot write {path}: {error.strerror}. Check the folder and its permissions.") from None
    try:
        for partial in leftovers(file):
            with contextlib.suppress(OSError):
                partial.unlink()
        yield
    finally:
        if _is_at(descriptor, lock):
            with contextlib.suppress(OSError):
                lock.unlink()
        os.close(descriptor)


def lock_path(path: Path) -> Path:
    return path.parent / f".{path.name}.lock"


def _acquire(lock: Path, path: Path) -> int:
    while True:
        descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = os.read(descriptor, 200).decode(errors="replace") or "another process"
            os.close(descriptor)
            raise PinnionError(
                f"{path} is in use by {holder}. Wait for that run to end, or give each run its own --checkpoint. "
                "Ranks that should train together need --mpi."
            ) from None
        except OSError:
            return descriptor
        if _is_at(descriptor, lock):  # else its last holder removed it while we opened it
            with contextlib.suppress(OSError):
                os.ftruncate(descriptor, 0)
                os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
            return descriptor
        os.close(descriptor)


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError:
        return False
