"""Clearing up after this process if it is killed, which no handler of its own can do."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def if_killed(*command: object) -> Iterator[None]:
    """Run `command` if this process dies inside the block.

    A shell waits on a pipe, which the system closes however we die. It has a session of its own, so that a signal to
    our whole group spares it.
    """
    words = ["/bin/sh", "-c", 'read -r _ || "$@"', "sh", *map(str, command)]
    nowhere = subprocess.DEVNULL
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere, start_new_session=True) as sh:
        try:
            yield
        finally:
            sh.kill()


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder, which a kill does not leave behind."""
    folder = Path(tempfile.gettempdir(), f"pinnion-{os.urandom(8).hex()}")
    with if_killed("rm", "-rf", "--", folder):  # from before the folder is made until it is gone
        folder.mkdir(mode=0o700)
        try:
            yield folder
        finally:
            shutil.rmtree(folder)
