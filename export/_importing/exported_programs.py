"""What `torch.export` gives, as TorchScript, with the sizes for which it holds."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from pinnion.runtime import PinnionError

from .extras import first_line
from .function import Input
from .model import usable_names

_SCRIPTED = {"sym_size": "size", "sym_numel": "numel", "lift_fresh_copy": "clone"}
_SIZE = re.compile(r"L\['(\w+)'\]\.size\(\)\[(\d+)\]")
_ARITHMETIC = re.compile(r"(?!.*(\*\*|<<))([\d\s()+\-*/%<>=!,]|and|or|not|min|max)*")


class Flat(torch.nn.Module):
    """The program with flat inputs. Its weights are those of `body`, and keep their names there."""

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        super().__init__()
        self._structure = program.call_spec.out_spec
        module = program.module(check_guards=False)
        module.graph.set_codegen(torch.fx.graph.CodeGen())
        for node in reversed(module.graph.nodes):
            node.kwargs = {key: "cpu" if key == "device" else value for key, value in node.kwargs.items()}
            if node.op == "call_function" and "_assert" in str(node.target):
                module.graph.erase_node(node)
        self.body: Any = torch.fx.GraphModule(module, module.graph)
        self.eval()

    def forward(self, *inputs: torch.Tensor) -> Any:
        return pytree.tree_unflatten(self.body(*inputs), self._structure)


class Scripted(Flat):
    """The same, as TorchScript."""

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        super().__init__(program)
        self.body.graph.eliminate_dead_code()  # while its operations still say what they change in place
        for node in self.body.graph.nodes:
            _make_scriptable(node)
        self.body.recompile()
        try:
            self.body = torch.jit.script(self.body).eval()
        except Exception as error:
            raise PinnionError(
                f"This exported program cannot be imported: {first_line(error)}. "
                "Give export.from_torch the module itself, or TorchScript."
            ) from error


def _make_scriptable(node: torch.fx.Node) -> None:
    if node.op == "placeholder":
        node.type = None
    elif isinstance(node.target, torch._ops.OpOverload):
        packet = node.target.overloadpacket
        node.target = getattr(torch.ops.aten, _SCRIPTED[packet.__name__]) if packet.__name__ in _SCRIPTED else packet


def inputs_of(program: torch.export.ExportedProgram) -> list[Input]:
    found = _placeholders(program)
    return [
        Input(name, tuple(size if isinstance(size, int) else None for size in x.shape), _dtype(x))
        for name, x in zip(usable_names(found), found.values(), strict=True)
    ]


class Conditions:
    """What the program requires of its inputs' dynamic sizes. The batch is left to the proof of its rows."""

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        self._names = list(_placeholders(program))
        texts = [*program._guards_code, *_ranges(program)]
        self._texts = [text for text in texts if any(axis != "0" for _, axis in _SIZE.findall(text))]

    def __call__(self, shapes: Sequence[Sequence[int]]) -> str | None:
        """One that these shapes do not meet."""
        sizes = dict(zip(self._names, shapes, strict=True))
        for text in self._texts:
            sums = _SIZE.sub(lambda found: str(sizes[found[1]][int(found[2])]) if found[1] in sizes else "?", text)
            if _ARITHMETIC.fullmatch(sums) and not eval(sums, {"__builtins__": {"min": min, "max": max}}):
                return "it was exported only for " + _SIZE.sub(r"\1.shape[\2]", text)
        return None


def _ranges(program: torch.export.ExportedProgram) -> Iterator[str]:
    for name, x in _placeholders(program).items():
        for axis, size in enumerate(x.shape):
            if not isinstance(size, int) and (bounds := program.range_constraints.get(size.node.expr)):
                if bounds.lower > 2:  # PyTorch takes every size to be at least 2
                    yield f"L['{name}'].size()[{axis}] >= {bounds.lower}"
                if bounds.upper < 2**62:
                    yield f"L['{name}'].size()[{axis}] <= {bounds.upper}"


def _placeholders(program: torch.export.ExportedProgram) -> Mapping[str, Any]:
    values = {node.name: node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder"}
    found = {name: values.get(name) for name in program.graph_signature.user_inputs}
    if not all(isinstance(value, torch.Tensor) for value in found.values()):
        raise PinnionError(
            "The exported program has an input that is not a tensor. Export a module that takes only those."
        )
    return found


def _dtype(tensor: torch.Tensor) -> np.dtype:
    return torch.empty(0, dtype=tensor.dtype).numpy().dtype
