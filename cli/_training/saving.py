"""Keeping a run's state on disk without losing it, or anyone else's."""

from __future__ import annotations

import contextlib
import hashlib
import secrets
import tempfile
from pathlib import Path

from pinnion.runtime import Model, PinnionError


class Saver:
    """Make it before the state is read from `path`, so that it notices every later change that is not its own."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._seen = self._digest()
        self._step: int | None = None

    def save(self, net: Model) -> None:
        if net.steps == self._step:
            return
        self._step = net.steps
        try:
            if self._digest() != self._seen:
                raise PinnionError(f"Another process changed {self.path} during this run, so it is left as it is.")
            net.save(self.path)
        except PinnionError as error:
            raise PinnionError(f"{error} {_rescue(net)}") from None
        self._seen = self._digest()

    def skip(self, net: Model) -> None:
        """The present state needs no saving."""
        self._step = net.steps

    def _digest(self) -> bytes | None:
        try:
            with open(self.path, "rb") as file:
                return hashlib.file_digest(file, "sha256").digest()
        except OSError:
            return None


def _rescue(net: Model) -> str:
    name = f"{net.path.name}-step{net.steps}-{secrets.token_hex(2)}.safetensors"
    for folder in (Path.cwd, tempfile.gettempdir):
        with contextlib.suppress(PinnionError, OSError):
            net.save(path := Path(folder(), name))
            return f"This run's state is in {path}: give that as --checkpoint to go on."
    return "This run's state could not be saved anywhere else."
