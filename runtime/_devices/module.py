"""A compiled module on a device, and the contexts that call it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pinnion.runtime.format.artifact import read_file
from pinnion.runtime.format.manifest import Function, Manifest, Target
from pinnion.runtime.support.errors import PinnionError

from .bindings import iree
from .device import Device, View, candidates, open_device, parse, reason


class Context:
    """What one thread needs to call a module's functions."""

    def __init__(self, module: Module) -> None:
        self._vm = iree.VmContext(
            module.instance, [iree.create_hal_module(module.instance, module.device.hal), module.vm]
        )
        self._module = module.vm
        self._device = module.device.name
        self._functions: dict[str, Any] = {}
        self.invoke = self._vm.invoke  # on prepared lists; IREE's stock call costs six times as much
        self.prepared: dict[str, Any] = {}  # by function, for the tiles' hot path

    def function(self, function: Function) -> Any:
        if function.name not in self._functions:
            self._functions[function.name] = self._module.lookup_function(function.name)
        return self._functions[function.name]

    def call(self, function: Function, arguments: Sequence[Any]) -> list[View]:
        given, results = iree.VmVariantList(len(arguments)), iree.VmVariantList(len(function.outputs))
        for argument in arguments:
            given.push_ref(argument)
        try:
            self.invoke(self.function(function), given, results)
        except (RuntimeError, ValueError) as error:
            raise PinnionError(
                f"{function.name} failed on {self._device}: {reason(error)}. "
                "If memory ran out, use a smaller model or batch; otherwise run `pinnion verify`."
            ) from None
        return [results.get_as_object(index, iree.HalBufferView) for index in range(len(function.outputs))]


class Module:
    """One IREE module, loaded. Take a context with `acquire`, and give it back with `release`."""

    def __init__(self, device: Device, target: Target, code: bytes) -> None:
        self.device, self.target = device, target
        self.instance = iree.VmInstance()
        self.vm = iree.VmModule.copy_buffer(self.instance, code)
        self._idle = [Context(self)]
        self.release = self._idle.append

    def acquire(self) -> Context:
        try:
            return self._idle.pop()
        except IndexError:
            return Context(self)


def open_module(folder: Path, manifest: Manifest, device_name: str) -> Module:
    """The artifact's best module for a device. A GPU's driver is the judge of which architectures it runs."""
    backend, _ = parse(device_name)
    targets = candidates(manifest, backend, folder)
    device = open_device(device_name)
    refusals = []
    for target in targets:
        try:
            with device.turn:
                return Module(device, target, read_file(folder, manifest, target.files[0]))
        except (RuntimeError, ValueError) as error:
            refusals.append(f"{target.name}: {reason(error)}")
    raise PinnionError(
        f"{device.name} ({device.description}) cannot load any module of {folder}, which IREE "
        f"{manifest.versions.get('iree-base-compiler')} compiled ({'; '.join(refusals)}). "
        f"Run `pinnion rebuild {folder}`, with `--target {backend}:ARCHITECTURE` if the device is of another kind."
    )
