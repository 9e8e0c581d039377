"""The `cpu` target: a module for one kind of processor."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from pinnion.export._compile import cpus, tuning
from pinnion.runtime import trial

from .base import Compiled, ModuleTarget, Request


class Cpu(ModuleTarget):
    backend, forms, has_kernels = "cpu", "cpu, cpu:NAME", True
    architectures, defaults = r"[\w.-]+", ("host", "baseline")

    @classmethod
    def of(cls, architecture: str) -> Self:
        return cls(cpus.named(architecture).name)

    @property
    def runs_here(self) -> bool:
        return cpus.named(self.architecture).runs_here

    def flags(self, metadata: Mapping[str, Any] | None = None, own_kernels: bool = True) -> list[str]:
        settings = tuning.Settings.of(metadata or {})
        return [*cpus.named(self.architecture).flags, *tuning.cpu_flags(settings, own_kernels)]

    def compile(self, request: Request) -> Compiled:
        compiled, cpu = super().compile(request), cpus.named(self.architecture)
        built = dataclasses.replace(compiled.built, machine=cpu.machine, features=cpu.features, checked=cpu.runs_here)
        return compiled._replace(built=built)

    def check(self, request: Request, compiled: Compiled) -> None:
        if self.runs_here:
            module = trial.Module(trial.open_device("cpu"), compiled.built, compiled.contents[0])
            trial.verify(request.folder, request.manifest, module)
