"""The `inline` target as the runtime sees it: the flat layout of the weights, and the function for Numba."""

from __future__ import annotations

import importlib.util
import math
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ._artifact import read_file
from ._errors import PinnionError
from ._format import Manifest, to_stored

if TYPE_CHECKING:
    from ._model import Model

ENTRIES = ("predict", "jacobian")
_LINE = 16  # the float32 in a cache line


def llvm_file(entry: str) -> str:
    return f"inline/{entry}.ll"


@dataclass(frozen=True)
class Layout:
    """The state that `predict` reads, as one array of a type that holds all of it.

    Arrays are in the order of their names, with no gaps. Those of whole cache lines come first, and so stay aligned.
    """

    offsets: dict[str, int]
    size: int  # at least 1, since C has no empty array
    dtype: str

    @staticmethod
    def of(manifest: Manifest) -> Layout:
        stages = [stage for name in ENTRIES if name in manifest.entries for stage in manifest.entries[name].stages]
        slots = {slot for stage in stages for slot in stage.functions[0].inputs}
        arrays = {name: manifest.state[name].stored for name in sorted(manifest.state) if f"state/{name}" in slots}
        offsets, size = {}, 0
        for name in sorted(arrays, key=lambda name: math.prod(arrays[name].shape) % _LINE != 0):
            offsets[name], size = size, size + math.prod(arrays[name].shape)
        return Layout(offsets, max(size, 1), np.result_type("float32", *(a.dtype for a in arrays.values())).name)

    def flatten(self, state: Mapping[str, np.ndarray]) -> np.ndarray:
        space = np.zeros(self.size + _LINE, self.dtype)
        flat = space[-space.ctypes.data // space.itemsize % _LINE :][: self.size]
        for name, offset in self.offsets.items():
            values = to_stored(state[name]).ravel()
            if values.dtype.kind in "iu" and np.abs(values.astype(np.float64)).max(initial=0) >= 2.0**53:
                raise PinnionError(
                    f"The state '{name}' holds integers too large for the flat weights. Use 32-bit ones."
                )
            flat[offset : offset + values.size] = values
        return flat


class _Kernels:
    """A model's Numba functions, and the copy of its weights whose address they hold."""

    def __init__(self, model: Model) -> None:
        self.functions: dict[str, Any] = {}
        self.weights = flat_weights(model)
        _kept.append(self.weights)
        source: Any = weakref.proxy(model)  # so that dropping the model frees its device memory at once
        model._session.watchers.append(lambda: np.copyto(self.weights, flat_weights(source)))


_kernels: weakref.WeakKeyDictionary[Model, _Kernels] = weakref.WeakKeyDictionary()
_kept: list[np.ndarray] = []  # Numba never unloads a loop, which may so outlive its model


def flat_weights(model: Model) -> np.ndarray:
    layout = Layout.of(model.manifest)
    return layout.flatten(model._session.read(*layout.offsets))


def kernel(model: Model, entry: str = "predict") -> Any:
    manifest = model.manifest
    if entry not in ENTRIES:
        raise PinnionError(f"There is no kernel for {entry!r}. Ask for 'predict' or 'jacobian'.")
    if entry not in manifest.entries:
        raise PinnionError(
            f"'{manifest.name}' has no '{entry}'. Export it with export.inference(..., derivatives=True)."
        )
    if not any(target.backend == "inline" for target in manifest.targets):
        raise PinnionError(
            f"'{manifest.name}' was built without the 'inline' target, which kernel() needs. Add 'inline' to its "
            "targets, in export.build or with `pinnion rebuild`."
        )
    if importlib.util.find_spec("numba") is None:
        raise PinnionError(
            "kernel() needs Numba, which is not installed. Install it with: pip install 'pinnion[numba]'"
        )
    from . import _numba

    with model._session.changing:
        if model not in _kernels:
            _kernels[model] = _Kernels(model)
        kernels = _kernels[model]
        if entry not in kernels.functions:
            code = read_file(model.path, manifest, llvm_file(entry)).decode()
            kernels.functions[entry] = _numba.function(manifest.name, manifest.entries[entry], code, kernels.weights)
        return kernels.functions[entry]
