"""The `native` target: a library for C and Fortran that needs only libc and libm.

IREE gives the kernels as an object file and the host schedule as text (`_kernels`). The schedule becomes C (`_hal`,
`_memory`, `_schedule`), and the manifest becomes tables (`_tables`) and typed calls (`_interface`). The support code in
`support/` runs the tables as `pinnion.runtime` would, and is compiled into each library with the artifact's name.
"""

from __future__ import annotations

from typing import Self

from pinnion.export._compile import cpus
from pinnion.export._targets.base import Compiled, Request, Target
from pinnion.runtime.format.manifest import BuiltTarget


class Native(Target):
    backend = folder = "native"
    has_kernels = True
    forms, architectures, sole = "native, native:CPU", r"[\w.-]+", "native library"

    @classmethod
    def of(cls, architecture: str) -> Self:
        return cls(architecture and cpus.named(architecture).name)

    def write(self, request: Request, compiled: Compiled) -> BuiltTarget:
        from ._build import build  # on demand: most builds do not need it

        return build(request, self.architecture or None)
