"""Results that are kept between processes, by a digest of all that went into them."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import marshal
from pathlib import Path
from typing import Any

from pinnion.runtime.support.files import cache_folder, remember

_MOST_BYTES = 1 << 30  # of each kind


def recall(kind: str, key: str) -> Any:
    """None if it is missing or damaged."""
    with contextlib.suppress(OSError):
        data = (path := _path(kind, key)).read_bytes()
        if data[:32] == hashlib.sha256(data[32:]).digest():
            with contextlib.suppress(OSError):
                path.touch()
            return marshal.loads(data[32:])
    return None


def keep(kind: str, key: str, value: Any) -> None:
    """Those that have been idle longest make room for it."""
    data, path, total = marshal.dumps(value), _path(kind, key), 0
    remember(path, hashlib.sha256(data).digest() + data)
    with contextlib.suppress(OSError):
        for status, file in sorted(((f.stat(), f) for f in path.parent.iterdir()), key=lambda pair: -pair[0].st_mtime):
            if (total := total + status.st_size) > _MOST_BYTES:
                file.unlink()


@functools.cache
def version_of(*folders: Path) -> str:
    """Changes with the code in them, so that nothing is recalled from another release."""
    files = sorted(file for folder in folders for file in folder.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _path(kind: str, key: str) -> Path:
    return cache_folder() / kind / f"{key}.{marshal.version}"
