"""Turn Flax models and JAX functions into programs, and compile programs into artifacts."""

from ._build import build, rebuild
from ._inference import inference
from ._inputs import fixed, rows
from ._training import training

__all__ = ["build", "fixed", "inference", "rebuild", "rows", "training"]
