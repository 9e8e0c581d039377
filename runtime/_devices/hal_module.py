"""One of IREE's modules on a HAL device, and the contexts that call it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from pinnion.runtime.format.manifest import WORK, BuiltTarget, Function, Stage
from pinnion.runtime.support.errors import PinnionError

from .bindings import iree, reason
from .hal import HalDevice
from .interface import Device, Memory, Module, Slots


class HalContext:
    def __init__(self, module: HalModule) -> None:
        self._vm = iree.VmContext(
            module.instance, [iree.create_hal_module(module.instance, module.device.hal), module.vm]
        )
        self._module, self._device = module.vm, module.device
        self._functions: dict[str, Any] = {}
        self.invoke = self._vm.invoke  # on prepared lists; IREE's stock call costs six times as much
        self.prepared: dict[str, Any] = {}  # by function, for the tiles' hot path

    def function(self, function: Function) -> Any:
        if function.name not in self._functions:
            self._functions[function.name] = self._module.lookup_function(function.name)
        return self._functions[function.name]

    def call(
        self, function: Function, slots: Mapping[str, Memory], work: tuple[int, int], into: Slots | None = None
    ) -> Slots:
        given, results = iree.VmVariantList(len(function.inputs)), iree.VmVariantList(len(function.outputs))
        for slot in function.inputs:
            given.push_ref(slots[slot] if slot in slots or slot != WORK else self._device.upload(np.array(work, "i4")))
        for slot in function.outputs if into else ():
            given.push_ref(into[slot].get_buffer())  # type: ignore[index]
        try:
            self.invoke(self.function(function), given, results)
        except (RuntimeError, ValueError) as error:
            raise PinnionError(
                f"{function.name} failed on {self._device.name}: {reason(error)}. "
                "If memory ran out, use a smaller model or batch; otherwise run `pinnion verify`."
            ) from None
        return {slot: results.get_as_object(index, iree.HalBufferView) for index, slot in enumerate(function.outputs)}


class HalModule(Module):
    device: HalDevice

    def __init__(self, device: Device, target: BuiltTarget, code: bytes) -> None:
        assert isinstance(device, HalDevice)
        self.device, self.target = device, target
        self.instance = iree.VmInstance()
        self.vm = iree.VmModule.copy_buffer(self.instance, code)
        self._idle = [HalContext(self)]
        self.release = self._idle.append

    def functions(self, stage: Stage) -> list[Function]:
        family = "cpu" if self.device.is_cpu else "gpu"
        return [function for function in stage.functions if family in function.families]

    def acquire(self) -> HalContext:
        try:
            return self._idle.pop()
        except IndexError:
            return HalContext(self)
