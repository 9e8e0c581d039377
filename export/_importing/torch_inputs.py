"""A PyTorch model's inputs: their names, and examples of them where the user gives none."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from pinnion.export.program.inputs import declared, grid, rows
from pinnion.export.program.models import require_own_places
from pinnion.runtime import PinnionError
from pinnion.runtime.format.manifest import DTYPES, Array

from .comparison import Framework, attempt, made_up
from .model import usable_names

_GRID_SIZES = 32, 64, 96, 128


def _arguments(module: torch.nn.Module) -> list[tuple[str, bool]]:
    """The name of each argument of `forward`, and whether it is optional."""
    if isinstance(module, torch.jit.ScriptModule):
        return [(each.name, each.has_default_value()) for each in module.forward.schema.arguments[1:]]
    parameters = inspect.signature(module.forward).parameters.values()
    return [(p.name, p.default is not p.empty) for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]


def taking_tensors(module: torch.nn.Module, count: int) -> tuple[torch.nn.Module, str]:
    """A module with `count` tensors for inputs, where a script has floats; and what starts its weights' names."""
    arguments = module.forward.schema.arguments[1:][:count] if isinstance(module, torch.jit.ScriptModule) else []
    if not any(floats := [str(each.type) == "float" for each in arguments]):
        return module, ""
    wrapper: Any = type("Wrapper", (torch.nn.Module,), {})()  # TorchScript keeps one `forward` for each class
    wrapper.body = module
    wrapper = torch.jit.script(wrapper)  # tracing would keep the example's number
    taken = ", ".join(f"x{n}" for n in range(len(floats)))
    passed = ", ".join(f"float(x{n})" if is_float else f"x{n}" for n, is_float in enumerate(floats))
    wrapper.define(f"def forward(self, {taken}):\n    return self.body({passed})\n")
    wrapper.training = module.training
    return wrapper, "body."


def input_names(module: torch.nn.Module, count: int | None = None) -> list[str]:
    """Those of the first `count` arguments of `forward`, or of the ones that it requires."""
    arguments = _arguments(module)
    count = max(sum(not optional for _, optional in arguments), 1) if count is None else count
    return usable_names(arguments[n][0] if n < len(arguments) else f"x{n}" for n in range(count))


def as_array(example: Any) -> np.ndarray:
    try:
        array = example.numpy(force=True) if isinstance(example, torch.Tensor) else np.asarray(example)
    except (TypeError, ValueError, RuntimeError):
        array = None
    if array is None or array.dtype.name not in DTYPES or not hasattr(example, "shape") or not array.size:
        raise PinnionError(
            f"An example must be a tensor or an array that is not empty, of one of {', '.join(DTYPES)}. Give one for "
            "each input, as in from_torch(model, x, h), and wrap a model that takes anything else in a module."
        )
    return array.copy()


def in_order(given: Mapping[str, Array], module: torch.nn.Module) -> dict[str, Array]:
    """The user's declarations, in the model's order if they have its names."""
    given, names = declared(given), input_names(module, len(given))
    if given.keys() == set(names):
        return {name: given[name] for name in names}
    require_own_places(given, input_names(module, len(_arguments(module))))
    return given


def fitted(
    inputs: Mapping[str, Array], module: torch.nn.Module, framework: Framework
) -> tuple[dict[str, Array], list[np.ndarray]]:
    """Examples of declared inputs, on which the model runs if it runs on any. Floats may take the weights' type."""
    own = {name: replace(a, dtype=_float_type(module)) if "float" in a.dtype else a for name, a in inputs.items()}
    wide = any(array.dtype == "float64" for array in inputs.values())
    for size, each in itertools.product(_GRID_SIZES, (dict(inputs), own) if wide else (own, dict(inputs))):
        if attempt(framework, examples := _examples(each, size)) is not None:
            return each, examples
    return own, _examples(own, _GRID_SIZES[0])


def guessed(module: torch.nn.Module, framework: Framework) -> tuple[dict[str, Array], list[np.ndarray]]:
    """The one input that the model's first weights suggest, and that it runs on; with an example."""
    if len(names := input_names(module)) == 1:
        for array in dict.fromkeys(_suggested(module)):
            inputs, examples = fitted({names[0]: array}, module, framework)
            if attempt(framework, examples) is not None:
                return inputs, examples
    raise shapes_wanted(names)


def shapes_wanted(names: Sequence[str]) -> PinnionError:
    return PinnionError(
        f"The model does not say what shapes its inputs have ({', '.join(names)}). Give export.from_torch an example "
        f"of each, or give pinnion export each shape, as in --input {names[0]}=n,60,4 for rows of 60 by 4."
    )


def _examples(inputs: Mapping[str, Array], size: int) -> list[np.ndarray]:
    def shape(array: Array) -> Sequence[int]:
        chosen = {extent.dim: size if extent.dim else 2 for extent in array.extents}
        return [chosen.get(dim, n) for dim, n in enumerate(array.full_shape(2))]

    return [made_up(shape(array), np.dtype(array.dtype), 2 * n + 1) for n, array in enumerate(inputs.values())]


def _weights(module: torch.nn.Module) -> Sequence[torch.Tensor]:
    """Its parameters; or, if it is frozen, the constants that they became."""
    if (weights := list(module.parameters())) or not isinstance(module, torch.jit.ScriptModule):
        return weights
    graph = module.inlined_graph  # its nodes last only as long as it does
    constants = [value.toIValue() for node in graph.nodes() for value in node.inputs()]
    return [value for value in constants if isinstance(value, torch.Tensor) and value.ndim]


def _float_type(module: torch.nn.Module) -> str:
    types = (str(tensor.dtype).removeprefix("torch.") for tensor in _weights(module))
    return next((name for name in types if name in ("float16", "float32", "float64")), "float32")


def _suggested(module: torch.nn.Module) -> Iterator[Array]:
    """Rows for a matrix, and a grid for a kernel."""
    for weights in [tensor for tensor in _weights(module) if tensor.ndim > 1][:1]:
        if weights.ndim == 2:
            yield rows(weights.shape[1])
        else:  # a transposed or a depthwise convolution has its input's channels first
            yield from (grid(None, channels, *[None] * (weights.ndim - 2)) for channels in weights.shape[1::-1])
