"""What the `inline` target shares with the runtime: the flat layout of the weights, and the names of its files."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pinnion.runtime.support.errors import PinnionError

from .manifest import Manifest, to_stored
from .slots import state_slot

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
        arrays = {name: manifest.state[name].stored for name in sorted(manifest.state) if state_slot(name) in slots}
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
