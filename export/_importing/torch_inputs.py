"""A PyTorch model's inputs: their names, and their shapes where no example gives them."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from pinnion.runtime import PinnionError

from .comparison import Framework, attempt, made_up
from .function import Input
from .model import usable_names

_GRID_SIZES = 32, 64, 96, 128


def input_names(module: torch.nn.Module, count: int | None = None) -> list[str]:
    """Those of the first `count` arguments of `forward`, or of the ones that it requires."""
    if isinstance(module, torch.jit.ScriptModule):
        arguments = [(each.name, each.has_default_value()) for each in module.forward.schema.arguments[1:]]
    else:
        parameters = inspect.signature(module.forward).parameters.values()
        arguments = [(p.name, p.default is not p.empty) for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    count = max(sum(not optional for _, optional in arguments), 1) if count is None else count
    return usable_names(arguments[n][0] if n < len(arguments) else f"x{n}" for n in range(count))


def float_type(module: torch.nn.Module) -> np.dtype:
    tensors = [t.detach().real for t in _tensors(module) if t.is_floating_point() or t.is_complex()]
    return tensors[0].numpy().dtype if tensors else np.dtype(np.float32)


def guessed(module: torch.nn.Module, framework: Framework) -> tuple[Input, np.ndarray]:
    """The one input that the model's first weights suggest, and that it runs on; with an example."""
    names, dtype = input_names(module), float_type(module)
    for shape in dict.fromkeys(_suggested(module)) if len(names) == 1 else ():
        for size in _GRID_SIZES if None in shape[1:] else (0,):
            example = made_up([2, *(each or size for each in shape[1:])], dtype, 1)
            if attempt(framework, [example]) is not None:
                return Input(names[0], shape, dtype), example
    raise PinnionError(
        f"The model does not say what shapes its inputs have ({', '.join(names)}). Give export.from_torch an example of "
        f"each, or give pinnion export each shape, as in --input {names[0]}=n,60,4 for rows of 60 by 4."
    )


def _tensors(module: torch.nn.Module) -> Sequence[torch.Tensor]:
    """Its weights; or, if it is frozen, the constants that they became."""
    if (weights := list(module.parameters())) or not isinstance(module, torch.jit.ScriptModule):
        return weights
    constants = [node.output().toIValue() for node in module.inlined_graph.findAllNodes("prim::Constant")]
    return [value for value in constants if isinstance(value, torch.Tensor) and value.ndim]


def _suggested(module: torch.nn.Module) -> Iterator[tuple[Any, ...]]:
    """Rows for a matrix and a grid for a kernel. A sequence model would run on both, so it suggests nothing."""
    if any(word in name for name, _ in module.named_parameters() for word in ("weight_hh", "in_proj_weight")):
        return
    for weights in [tensor for tensor in _tensors(module) if tensor.ndim > 1][:1]:
        # A transposed or a depthwise convolution has its input's channels first.
        for features in weights.shape[1::-1] if weights.ndim > 2 else weights.shape[1:]:
            yield None, features, *[None] * (weights.ndim - 2)
