"""The interface of a target."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from pinnion.export._compile import compiler, stablehlo
from pinnion.runtime.format.launches import Kernels
from pinnion.runtime.format.manifest import BuiltTarget, Coverage, Family, Manifest

ASKED = "IREE's kernels were asked for"


class Request(NamedTuple):
    """An artifact in the making: `folder` has its StableHLO and its state."""

    folder: Path
    manifest: Manifest
    why_iree: str = ""  # if there is a reason, the kernels are IREE's and not pinnion's
    earlier: tuple[Compiled, ...] = ()  # for `write`: finished targets, among them all that the runtime loads


class Compiled(NamedTuple):
    built: BuiltTarget
    contents: Sequence[bytes] = ()  # of each of its files
    kernels: Kernels = Kernels({}, {})


@dataclass(frozen=True)
class Target(abc.ABC):
    """Something to build for, named "BACKEND" or "BACKEND:ARCHITECTURE". A build calls `compile`, `check`, `write`."""

    architecture: str = ""

    backend: ClassVar[str]
    forms: ClassVar[str]  # its names, as the list of targets shows them
    architectures: ClassVar[str] = ""  # a regular expression; by default, there are none
    defaults: ClassVar[tuple[str, ...]] = ("",)  # the architectures that the bare name stands for
    folder: ClassVar[str]  # the artifact's subfolder that has its files
    family: ClassVar[Family] = "cpu"
    sole: ClassVar[str] = ""  # if an artifact can hold only one of this backend, what that is called
    has_kernels: ClassVar[bool] = False  # whether pinnion writes its kernels, unless a request says otherwise
    uses_iree: ClassVar[bool] = True  # if so, a build also checks IREE's code on this CPU

    @classmethod
    def of(cls, architecture: str) -> Self:
        """The target, with an alias such as "host" resolved."""
        return cls(architecture)

    @property
    def name(self) -> str:
        return f"{self.backend}:{self.architecture}" if self.architecture else self.backend

    @property
    def runs_here(self) -> bool:
        """Whether `check` runs a module on this CPU."""
        return False

    def flags(self, metadata: Mapping[str, Any] | None = None, own_kernels: bool = True) -> list[str]:
        """IREE's flags. A manifest's `metadata` says how it was tuned."""
        return []

    def compile(self, request: Request) -> Compiled:
        """The work that needs no check vectors. It runs on a thread, beside other targets', while JAX makes them."""
        return Compiled(BuiltTarget(self.name, ()))

    def check(self, request: Request, compiled: Compiled) -> None:  # noqa: B027
        """Raise if what was compiled can run here, and fails the check vectors."""

    @abc.abstractmethod
    def write(self, request: Request, compiled: Compiled) -> BuiltTarget:
        """Add the target's files to the artifact, and give its line of the manifest."""


class ModuleTarget(Target):
    """A target that the runtime loads. By default, it is one IREE module."""

    folder = "modules"

    def file(self, ending: str) -> str:
        return f"{self.folder}/{self.name.replace(':', '-')}.{ending}"

    def source(self, request: Request) -> str:
        """The StableHLO of all its functions."""
        return stablehlo.link(request.folder, request.manifest, self.family)

    def compile(self, request: Request) -> Compiled:
        flags = self.flags(request.manifest.metadata, not request.why_iree)
        output = compiler.run(self.source(request), flags)
        built = BuiltTarget(self.name, (self.file("vmfb"),), flags=tuple(flags), coverage=covered(output.coverage))
        return Compiled(built, [output.module])

    def write(self, request: Request, compiled: Compiled) -> BuiltTarget:
        (request.folder / self.folder).mkdir(exist_ok=True)
        for file, data in zip(compiled.built.files, compiled.contents, strict=True):
            (request.folder / file).write_bytes(data)
        return compiled.built


def covered(reasons: Mapping[str, Sequence[str]]) -> tuple[Coverage, ...]:
    """The compiler's account of each function's dispatches, as a manifest holds it."""
    return tuple(Coverage(name, each.count(""), tuple(filter(None, each))) for name, each in reasons.items())
