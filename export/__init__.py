"""Turn Flax, JAX, PyTorch and ONNX models into programs, and compile programs into artifacts."""

import importlib as _importlib
import typing as _typing

from pinnion.runtime.support import garbage as _garbage

with _garbage.importing():
    from ._build.pipeline import build, rebuild
    from .program.inputs import fixed, grid, rows

__all__ = ["build", "fixed", "from_onnx", "from_torch", "grid", "inference", "rebuild", "rows", "training"]

if _typing.TYPE_CHECKING:
    from ._frontends.inference import inference
    from ._frontends.training import training
    from ._importing.from_onnx import from_onnx
    from ._importing.from_torch import from_torch
else:

    def __getattr__(name: str) -> object:
        """The rest need Flax, which is slow to import, and which a PINN does without."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        folder = "_importing" if name.startswith("from_") else "_frontends"
        with _garbage.importing():
            module = _importlib.import_module(f"{__name__}.{folder}.{name}")
        return globals().setdefault(name, getattr(module, name))

    def __dir__() -> list[str]:
        return __all__
