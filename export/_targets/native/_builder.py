"""Compiles and links a library in a folder of its own, and runs it there."""

from __future__ import annotations

import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

from pinnion.export._targets import toolchain
from pinnion.runtime.support.errors import FailedCheck, PinnionError

# For the architecture's baseline, whatever the kernels need, so that `open` can report a CPU that lacks it.
_FLAGS = ("-std=gnu11", "-fPIC", "-fno-fast-math", "-fno-lto", "-c")


class LibraryBuilder:
    """`folder` has the sources, blob.bin and kernels.o. Tools get relative paths, so no output holds its own."""

    def __init__(self, folder: Path, name: str, libraries: Sequence[str]) -> None:
        self.folder, self._name = folder.absolute(), name
        self._libraries = [f"-l{library}" for library in libraries]
        self._compiler, self._archiver = toolchain.compiler(), toolchain.archiver()

    def make(self) -> None:
        """Both libraries, and the program that checks them."""
        objects = ["library.o", "schedule.o", *(path.name for path in self.folder.glob("kernels.o"))]
        static, shared = f"lib{self._name}.a", f"lib{self._name}.so"
        self._compile(*_FLAGS, "-O1", "schedule.c")
        self._compile(*_FLAGS, "-O2", "-ftree-vectorize", "library.c")
        self._compile("-shared", f"-Wl,-soname,{shared},-z,noexecstack", *objects, *self._libraries, "-o", shared)
        toolchain.run([*self._archiver, "rcsD", static, *objects], self.folder)
        self._compile("checker.c", f"lib{self._name}.a", *self._libraries, "-o", "checker")

    def check(self, *arguments: object, given: bytes = b"") -> bytes:
        """Run `templates/checker.c.jinja`, and give what it wrote."""
        command = [str(self.folder / "checker"), *map(str, arguments)]
        try:
            done = subprocess.run(command, cwd=self.folder, input=given, capture_output=True, check=False)
        except OSError as error:
            raise PinnionError(
                f"Cannot run the native library to check it: {error.strerror}. Check that CC builds for this machine, "
                "and that programs may run in the output folder."
            ) from None
        if done.returncode < 0:
            raise FailedCheck(
                f"The native library crashed in its check ({signal.Signals(-done.returncode).name}). "
                "Raise the stack limit (ulimit -s) if it is small; otherwise report this."
            )
        if done.returncode:
            raise FailedCheck(f"The native library failed its check. {done.stderr.decode(errors='replace')[:1000]}")
        return done.stdout

    def _compile(self, *arguments: str) -> None:
        toolchain.run([*self._compiler, *arguments], self.folder)
