"""Preparing a TorchScript graph for PyTorch's exporter.

Left alone, that would merge equal weights or lose their names, keep the sizes that tracing saw, spell an assignment to
a slice with an index for each element, and stop at a complex number. The interpreter takes types as they come, so the
exporter is simply told that complex arrays are real.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from pinnion.runtime import PinnionError

from .mutations import change_whole_tensors, respell
from .scripts import constant, insert, nodes
from .specialising import specialise

CONSTANT = "constant "  # starts the name of a weight that is not state

_REAL_CODES = {9: 6, 10: 7}  # TorchScript's numbers for the complex dtypes, and for their real parts'
_DEEPEST = 100


def prepared(
    script: torch.jit.ScriptModule, prefix: str, inputs: Sequence[torch.Tensor]
) -> tuple[Any, dict[str, torch.Tensor]]:
    """A graph of the script's inputs and then its weights, and those by name, less `prefix`. Complex ones are pairs."""
    graph = script.inlined_graph.copy()
    for _ in range(_DEEPEST):  # a method that has run unoptimised is inlined a level at a time
        if any(node.kind() in ("prim::CallMethod", "prim::CallFunction") for node in nodes(graph)):
            torch._C._jit_pass_inline(graph)
        else:
            break
    weights = _lift_attributes(graph, script, prefix)
    for node in nodes(graph):
        _refuse_optimised(node)
    respell(graph)
    specialise(graph, [*inputs, *weights.values()])
    for node in list(nodes(graph)):
        _refuse_training(node)
        _refuse_projection(node)
        _hide_complex(graph, node, weights)
        _round_down(graph, node)
    change_whole_tensors(graph)
    return graph, weights


def _arguments(node: Any) -> dict[str, Any]:
    if not node.kind().startswith("aten::") or node.schema() == "(no schema)":
        return {}
    return dict(
        zip((each.name for each in torch._C.parse_schema(node.schema()).arguments), node.inputs(), strict=False)
    )


def _lift_attributes(graph: Any, script: torch.jit.ScriptModule, prefix: str) -> dict[str, torch.Tensor]:
    """Each tensor that the graph reads from its module becomes an input, and any other attribute a constant."""

    def identity(tensor: torch.Tensor) -> tuple[Any, ...]:
        return tensor.data_ptr(), tensor.shape, tensor.stride()

    # A recurrent layer reads its weights from a list, where they have no names.
    names = {identity(t): name for name, t in reversed([*script.named_parameters(), *script.named_buffers()])}
    weights: dict[str, torch.Tensor] = {}
    inputs: dict[str, Any] = {}

    def lifted(value: Any, path: str, kind: Any) -> Any:
        if isinstance(value, list) and any(isinstance(each, torch.Tensor) for each in value):
            items = [lifted(each, f"{path}.{n}", None) for n, each in enumerate(value)]
            return insert(graph, "prim::ListConstruct", *items).setType(kind)
        if not isinstance(value, torch.Tensor):
            return constant(graph, value, kind)
        if not (value.is_floating_point() or value.is_complex()):
            return graph.insertConstant(value.detach())
        name = names.setdefault(identity(value), path).removeprefix(prefix)
        if name not in weights:
            weights[name], inputs[name] = torch.view_as_real(value) if value.is_complex() else value, graph.addInput()
        return insert(graph, "aten::view_as_complex", inputs[name]) if value.is_complex() else inputs[name]

    objects = {next(graph.inputs()).unique(): (script._c, "")}
    for node in list(nodes(graph)):
        if node.kind() == "prim::SetAttr":
            raise PinnionError(
                f"The model sets its attribute '{node.s('name')}' as it runs. "
                "Take such state as an input, and return it as an output."
            )
        if node.kind() == "prim::GetAttr" and node.input().unique() in objects:
            owner, path = objects[node.input().unique()]
            value, path = owner.getattr(node.s("name")), path + node.s("name")
            if isinstance(value, torch._C.ScriptModule):
                objects[node.output().unique()] = value, f"{path}."
            else:
                with graph.insert_point_guard(node):
                    node.output().replaceAllUsesWith(lifted(value, path, node.output().type()))
    torch._C._jit_pass_dce(graph)
    graph.eraseInput(0)
    return weights


def _refuse_optimised(node: Any) -> None:
    if "mkldnn" in node.kind().lower():
        raise PinnionError(
            "The model went through torch.jit.optimize_for_inference, which ties it to PyTorch's own kernels. "
            "Save it again without that."
        )


def _refuse_training(node: Any) -> None:
    given = _arguments(node)
    if any(given[flag].toIValue() is True for flag in given.keys() & {"train", "training"}):
        drops = any(given[rate].toIValue() for rate in given.keys() & {"p", "dropout"})
        if drops or ("running_mean" in given and not given["running_mean"].node().mustBeNone()):
            raise PinnionError(
                f"The model runs {node.kind()} in training mode. Call model.eval() before you trace or save it."
            )


def _refuse_projection(node: Any) -> None:
    """A layer has two matrices and perhaps two biases for each direction, and one more matrix if it projects."""
    if node.kind() == "aten::lstm" and (given := _arguments(node))["params"].node().kind() == "prim::ListConstruct":
        layers, biases, both = (given[name].toIValue() or 0 for name in ("num_layers", "has_biases", "bidirectional"))
        if given["params"].node().inputsSize() == layers * (1 + both) * (3 + 2 * biases):
            raise PinnionError("An LSTM cannot be imported with proj_size. Write it as a loop over an nn.LSTMCell.")


def _hide_complex(graph: Any, node: Any, weights: dict[str, torch.Tensor]) -> None:
    """A complex constant joins the weights, since the exporter would fold a pair of constants back into one."""
    with graph.insert_point_guard(node):
        for place, (name, value) in enumerate(_arguments(node).items()):
            given = value.toIValue()
            if name == "dtype" and given in _REAL_CODES:
                node.replaceInput(place, graph.insertConstant(_REAL_CODES[given]))
            elif isinstance(given, complex) or (isinstance(given, torch.Tensor) and given.is_complex()):
                whole = torch.tensor(given, dtype=torch.complex128) if isinstance(given, complex) else given
                weights[f"{CONSTANT}{len(weights)}"] = torch.view_as_real(whole.detach().resolve_conj())
                pairs = graph.addInput()
                node.replaceInput(place, insert(graph, "aten::view_as_complex", pairs))


def _round_down(graph: Any, node: Any) -> None:
    """Whole numbers, such as sizes, stay with the exporter. Its `floor_divide` would round them towards zero."""
    if node.kind() == "aten::floor_divide" and node.output().type().scalarType() in ("Int", "Long"):
        with graph.insert_point_guard(node):
            quotient = insert(graph, "aten::div", *node.inputs(), graph.insertConstant("floor"))
        node.output().replaceAllUsesWith(quotient.setType(node.output().type()))
