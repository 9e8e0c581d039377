"""What the native target's tests share: a ctypes caller, compilers, and two small programs."""

import ctypes
import subprocess
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from pinnion import export
from pinnion.export._targets.native._interface import STATUSES
from pinnion.runtime.format.artifact import read_manifest

SOURCES = Path(__file__).with_name("native")


class Failure(Exception):
    """Its text is the status's name, and then the handle's detail."""


class Host:
    """One handle of an artifact's library. `host.predict(n, x, y)` calls NAME_predict, and raises on a status."""

    def __init__(self, artifact, shared=None, device=None):
        (path,) = (artifact / "native").glob("*.so")
        self.artifact, self.manifest = artifact, read_manifest(artifact)
        self._library, self._prefix = ctypes.CDLL(str(path)), path.stem.removeprefix("lib")
        self.handle = ctypes.c_void_p()
        result = ctypes.byref(self.handle)
        if shared:
            status = self.function("share")(shared.handle, result)
        else:
            status = self.function("open_on")(result, device.encode()) if device else self.function("open")(result)
        if status:
            raise Failure(f"{STATUSES[status - 1].name}: {self.function('message')(status).decode()}")

    def function(self, name):
        function = self._library[f"{self._prefix}_{name}"]
        function.restype = ctypes.c_char_p if name in ("message", "detail") else ctypes.c_int
        return function

    def __getattr__(self, name):
        def call(*arguments):
            if status := self.function(name)(self.handle, *map(_to_c, arguments)):
                raise Failure(f"{STATUSES[status - 1].name}: {self.function('detail')(self.handle).decode()}")

        return call

    def strided(self, entry, rows, *arrays, addresses=None):
        """Call an entry point on NumPy arrays as they lie, or on arrays like them at `addresses`.

        `rows` is their number, or a grid's sizes, or None.
        """
        described = []
        for array, address in zip(arrays, addresses or [array.ctypes.data for array in arrays], strict=True):
            code = {"f": 1, "F": 1, "d": 2, "D": 2}.get(array.dtype.char, 0)
            strides = [stride // array.itemsize for stride in array.strides]
            described.append(np.array([address, code, *strides, *[0] * 8], np.int64))
        getattr(self, f"{entry}_strided")(*np.ravel([] if rows is None else rows).tolist(), *described)

    def evaluate(self, entry, *inputs):
        """An entry point's outputs, by name."""
        described = self.manifest.entries[entry]
        kinds = described.inputs.values()
        inputs = [np.asarray(array, kind.dtype) for array, kind in zip(inputs, kinds, strict=True)]
        rows = next((len(array) for array, kind in zip(inputs, kinds, strict=True) if kind.rows), None)
        outputs = {name: np.zeros(kind.full_shape(rows), kind.dtype) for name, kind in described.outputs.items()}
        self.strided(entry, rows, *inputs, *outputs.values())
        return outputs

    def read(self, name):
        values = np.zeros(self.manifest.state[name].stored.shape)
        self.get_state(name, values, values.size)
        return values

    @property
    def state(self):
        return {name: self.read(name) for name in self.manifest.state}


def _to_c(argument):
    if isinstance(argument, str | Path):
        return str(argument).encode()
    if isinstance(argument, np.ndarray):
        return argument.ctypes
    return ctypes.c_int64(argument) if isinstance(argument, int) else argument


def run(*command, folder, **options):
    """Run a command that must succeed, and give what it printed."""
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, f"{command} gave {done.returncode}:\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done.stdout


def linked(artifact, *suffixes):
    """What a compiler needs for an artifact: its include folder, its files with these suffixes, and its library."""
    native = artifact / "native"
    return [f"-I{native}", *(file for suffix in (*suffixes, "a") for file in native.glob(f"*.{suffix}"))]


def network():
    rngs = nnx.Rngs(0)
    first = nnx.Linear(5, 8, bias_init=nnx.initializers.normal(1), rngs=rngs)
    return nnx.Sequential(first, nnx.tanh, nnx.Linear(8, 4, rngs=rngs))


def loss(net, x, y):
    error = net(x) - y
    return (error**2).mean(-1), {"largest": jnp.abs(error).max(-1)}


def closure():
    return export.inference(network(), {"x": export.rows(5)}, derivatives=True)


def learner():
    return export.training(network(), loss, optax.adam(0.01), {"x": export.rows(5)}, {"y": export.rows(4)})


def batch(rows, seed=0):
    x = np.random.default_rng(seed).normal(size=(rows, 5)).astype("float32")
    return x, np.sin(x[:, :4] + x[:, 4:])
