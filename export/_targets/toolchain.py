"""The system's C compiler and archiver, which the `native` and `inline` targets build with."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from pinnion.runtime import PinnionError

_INSTALL = "Install one (Debian or Ubuntu: apt install gcc; Fedora: dnf install gcc; a cluster: module load gcc)"


def compiler() -> list[str]:
    """The command in `CC`, or else the first of cc, gcc and clang that is installed."""
    return _find("CC", ("cc", "gcc", "clang"), "C compiler")


def archiver() -> list[str]:
    """The command in `AR`, or else ar."""
    return _find("AR", ("ar", "llvm-ar"), "archiver")


def run(command: Sequence[str | Path], folder: Path) -> None:
    """Run a tool in `folder`, with no shell, and raise with the start of its messages if it fails."""
    words = [str(word) for word in command]
    try:
        done = subprocess.run(words, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise PinnionError(f"Cannot run {words[0]}: {error.strerror}. Set CC to a C compiler that works.") from None
    if done.returncode:
        messages = "\n".join(line[:200] for line in (done.stderr or done.stdout).strip().splitlines()[:12])
        raise PinnionError(
            f"{Path(words[0]).name} failed with status {done.returncode}. Check the free disk space, and that CC names "
            f"a working GCC or Clang.\n$ {shlex.join(words)[:400]}\n{messages}"
        )


def _find(variable: str, usual: Sequence[str], what: str) -> list[str]:
    setting = os.environ.get(variable, "").strip()
    if not setting:
        if path := next(filter(None, map(shutil.which, usual)), None):
            return [os.path.abspath(path)]
        raise PinnionError(f"This target needs a {what}, and none was found. {_INSTALL}, or set {variable} to one.")
    try:
        name, *options = [setting] if shutil.which(setting) else shlex.split(setting)
    except ValueError:
        name, options = setting, []
    if path := shutil.which(name):
        return [os.path.abspath(path), *options]
    raise PinnionError(f"{variable}={setting} names no {what} that is installed. {_INSTALL}, or correct {variable}.")
