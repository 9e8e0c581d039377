"""A PyTorch module as TorchScript.

Tracing records one path through Python. Whatever Python reads from a tensor on the way, for an `if`, a `range` or an
`int`, becomes a further output. The import can then tell whether that came from the data, and at which sizes it holds.
"""

from __future__ import annotations

import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from pinnion.export.program.user_code import users_line
from pinnion.runtime import PinnionError

from .function import Guard

_READS = {
    *("__bool__", "__int__", "__index__", "__float__", "__complex__", "__array__"),
    *("is_nonzero", "item", "numpy", "tolist"),
}
_COPIES = {"tensor", "new_tensor"}  # whose results tracing takes for constants


def flattened(result: Any, name: str = "") -> dict[str, torch.Tensor]:
    """A module's outputs by name: "y" alone, "y0" and so on in a tuple, or a dict's keys."""
    if isinstance(result, torch.Tensor):
        return {name or "y": result}
    if isinstance(result, Mapping) or hasattr(result, "_asdict"):
        items = (result if isinstance(result, Mapping) else result._asdict()).items()
    elif isinstance(result, tuple | list):
        items = [(n if name else f"y{n}", each) for n, each in enumerate(result)]
    else:
        raise PinnionError(f"The model returns a {type(result).__name__}. Return tensors, alone or in a tuple or dict.")
    parts = (flattened(each, f"{name}_{key}" if name else str(key)) for key, each in items if each is not None)
    return {key: tensor for part in parts for key, tensor in part.items()}


def _where() -> str:
    return users_line((frame.filename, frame.lineno) for frame in reversed(traceback.extract_stack()))


class _Watch(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.read: list[tuple[torch.Tensor, str]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if function in (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward):
            raise PinnionError(
                f"The model takes a derivative as it runs{_where()}, which tracing cannot follow. "
                "Import the network alone, and take the derivative around it with jax.grad."
            )
        if function == torch.Tensor.data.__set__:
            raise PinnionError(f"The model assigns to .data{_where()}, which tracing misses. Compute a new tensor.")
        if function == torch.Tensor.data.__get__:
            return args[0].detach()  # which is the same, but is traced
        if name in _COPIES:
            read = [leaf for leaf in tree_leaves(args[name == "new_tensor" :][:1]) if isinstance(leaf, torch.Tensor)]
        else:
            read = [args[0].size(0)] if name == "__len__" else args[:1] if name in _READS else []
        self.read += [(tensor.clone(), _where()) for tensor in read]
        return function(*args, **(kwargs or {}))


class _Watched(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, watch: _Watch) -> None:
        super().__init__()
        self.model, self._watch = model, watch

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        copies = [x.clone() for x in inputs]  # the exporter cannot follow a change to an input
        with self._watch:
            result = self.model(*copies)
        return (*flattened(result).values(), *(tensor for tensor, _ in self._watch.read))


def traced(module: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> tuple[torch.jit.ScriptModule, list[Guard]]:
    """A script whose attribute `model` is the module, and which gives its outputs and then each guard's value."""
    watch = _Watch()
    script = torch.jit.trace(_Watched(module, watch), tuple(x.clone() for x in inputs), check_trace=False, strict=False)
    return script, [Guard(tensor.detach().numpy(), where) for tensor, where in watch.read]
