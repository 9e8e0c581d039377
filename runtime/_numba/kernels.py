"""A model's Numba functions, which follow its weights."""

from __future__ import annotations

import importlib.util
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from pinnion.runtime._execute.session import Session
from pinnion.runtime.format.artifact import read_file
from pinnion.runtime.format.flat_weights import ENTRIES, Layout, llvm_file
from pinnion.runtime.support.errors import PinnionError


class _Kernels:
    """A model's Numba functions, and the copy of its weights whose address they hold."""

    def __init__(self, session: Session) -> None:
        self.functions: dict[str, Any] = {}
        self.weights = flat_weights(session)
        _kept.append(self.weights)
        source: Any = weakref.proxy(session)  # so that dropping the model frees its device memory at once
        session.watchers.append(lambda: np.copyto(self.weights, flat_weights(source)))


_kernels: weakref.WeakKeyDictionary[Session, _Kernels] = weakref.WeakKeyDictionary()
_kept: list[np.ndarray] = []  # Numba never unloads a loop, which may so outlive its model


def flat_weights(session: Session) -> np.ndarray:
    layout = Layout.of(session.manifest)
    return layout.flatten(session.read(*layout.offsets))


def kernel(folder: Path, session: Session, entry: str) -> Any:
    manifest = session.manifest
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
        raise PinnionError("kernel() needs Numba, which is not installed. Install it with: pip install numba")
    from . import wrapper

    with session.changing:
        if session not in _kernels:
            _kernels[session] = _Kernels(session)
        kernels = _kernels[session]
        if entry not in kernels.functions:
            code = read_file(folder, manifest, llvm_file(entry)).decode()
            kernels.functions[entry] = wrapper.function(manifest.name, manifest.entries[entry], code, kernels.weights)
        return kernels.functions[entry]
