"""Turn Flax models and JAX functions into programs, and compile programs into artifacts."""

from ._build.pipeline import build, rebuild
from ._frontends.inference import inference
from ._frontends.training import training
from .program.inputs import fixed, grid, rows

__all__ = ["build", "fixed", "grid", "inference", "rebuild", "rows", "training"]
