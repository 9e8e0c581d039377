"""ONNX's operations in JAX, and those of PyTorch that its exporter lacks. Importing a module registers them."""

from . import aten, control, elementwise, indexing, layers, recurrent, reductions, resizing, shapes, windows  # noqa: F401
from .base import OPERATIONS

__all__ = ["OPERATIONS"]
