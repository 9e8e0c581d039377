"""Turn Flax, JAX, PyTorch and ONNX models into programs, and compile programs into artifacts."""

from ._build.pipeline import build, rebuild
from ._frontends.inference import inference
from ._frontends.training import training
from ._importing.from_onnx import from_onnx
from ._importing.from_torch import from_torch
from .program.inputs import fixed, grid, rows

__all__ = ["build", "fixed", "from_onnx", "from_torch", "grid", "inference", "rebuild", "rows", "training"]
