"""A library's handle on a GPU, and the host's own use of that GPU."""

import ctypes
import functools
import tempfile
from pathlib import Path

import numpy as np

from .native_host import SOURCES, Host, run

_POINTERS = ("new", "managed", "pinned", "stream", "blocking_stream", "end_capture")


@functools.cache
def _library():
    with tempfile.TemporaryDirectory() as folder:
        run("cc", "-shared", "-fPIC", SOURCES / "device.c", "-ldl", "-o", "device.so", folder=folder)
        return ctypes.CDLL(str(Path(folder, "device.so")))


class Device:
    """`Device("cuda").new(8)` calls device_new of `native/device.h`. Addresses are integers."""

    def __init__(self, maker):
        self.maker = maker
        _library().device_start(maker.encode())

    def __getattr__(self, name):
        function = _library()[f"device_{name}"]
        function.restype = ctypes.c_void_p if name in _POINTERS else ctypes.c_int
        return lambda *arguments: function(*map(ctypes.c_void_p, arguments))

    def copy_of(self, array):
        array = np.ascontiguousarray(array)
        self.put(address := self.new(array.nbytes), array.ctypes.data, array.nbytes)
        return address

    def read(self, address, shape, dtype="float32"):
        array = np.empty(shape, dtype)
        self.get(array.ctypes.data, address, array.nbytes)
        return array


class GpuHost(Host):
    """A `Host` whose entry points and real state get device pointers: to a copy of all the memory that arrays span."""

    def __init__(self, artifact, shared=None, device="cuda"):
        self.device = Device(device)
        super().__init__(artifact, shared, device)

    def __getattr__(self, name):
        call = super().__getattr__(name)
        is_state = name.startswith(("get_state", "set_state"))
        if not is_state and name.removesuffix("_double") not in self.manifest.entries:
            return call

        def on_device(*arguments):
            kind = self.manifest.state.get(arguments[0]) if is_state else None
            if kind and kind.stored.dtype not in ("float32", "float64"):
                return call(*arguments)
            return self._with_copies(arguments, lambda addresses: call(*addresses))

        return on_device

    def strided(self, entry, rows, *arrays):
        self._with_copies(arrays, lambda addresses: Host.strided(self, entry, rows, *arrays, addresses=addresses))

    def _with_copies(self, arguments, call):
        spans = []
        arrays = [array for array in arguments if isinstance(array, np.ndarray) and array.size]
        for low, high in sorted(map(np.lib.array_utils.byte_bounds, arrays)):
            if spans and low < spans[-1][1]:
                spans[-1][1] = max(high, spans[-1][1])
            else:
                spans.append([low, high])
        copies = [(low, high, self.device.new(high - low + low % 64) + low % 64) for low, high in spans]

        def moved(argument):
            if not any(argument is array for array in arrays):
                return argument.ctypes.data if isinstance(argument, np.ndarray) else argument
            return next(copy + argument.ctypes.data - low for low, high, copy in copies if argument.ctypes.data < high)

        for low, high, copy in copies:
            self.device.put(copy, low, high - low)
        try:
            call([moved(argument) for argument in arguments])
        finally:
            for low, high, copy in copies:
                self.device.get(low, copy, high - low)
                self.device.free(copy - low % 64)
