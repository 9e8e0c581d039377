"""Writing files so that they appear whole or not at all."""

from __future__ import annotations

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
