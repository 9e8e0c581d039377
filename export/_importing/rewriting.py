"""Preparing a TorchScript graph for PyTorch's exporter.

Left alone, that would merge equal weights or lose their names, keep the sizes that tracing saw, spell an assignment to
a slice with an index for each element, and stop at a complex number. The interpreter takes types as they come, so the
exporter is simply told that complex arrays are real.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from pinnion.runtime import PinnionError

_REAL = {torch.complex64: torch.float32, torch.complex128: torch.float64}
_REAL_CODES = {9: 6, 10: 7}  # the same, as TorchScript numbers them
_DEEPEST = 100
_VIEWS = {"aten::slice": "aten::slice_scatter", "aten::select": "aten::select_scatter"}


def prepared(script: torch.jit.ScriptModule, prefix: str) -> tuple[Any, dict[str, torch.Tensor]]:
    """A graph of the script's inputs and then its weights, with those by name, less `prefix`. Complex ones are pairs."""
    graph = script.inlined_graph.copy()
    for _ in range(_DEEPEST):  # a method that has run unoptimised is inlined a level at a time
        if any(node.kind() in ("prim::CallMethod", "prim::CallFunction") for node in _nodes(graph)):
            torch._C._jit_pass_inline(graph)
        else:
            break
    weights = _lift_attributes(graph, script, prefix)
    torch._C._jit_pass_constant_propagation_immutable_types(graph)
    torch._C._jit_pass_dce(graph)
    for node in list(_nodes(graph)):
        _refuse_unusable(node)
        _hide_complex(graph, node)
        _assign_whole(graph, node)
    for node in _nodes(graph):
        for value in node.outputs():
            _forget_sizes(value, node.kind() == "prim::Constant")
    torch._C._jit_pass_dce(graph)
    return graph, weights


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _arguments(node: Any) -> dict[str, Any]:
    if not node.kind().startswith("aten::") or node.schema() == "(no schema)":
        return {}
    return dict(
        zip((each.name for each in torch._C.parse_schema(node.schema()).arguments), node.inputs(), strict=False)
    )


def _insert(graph: Any, kind: str, *inputs: Any) -> Any:
    return graph.insertNode(graph.create(kind, list(inputs), 1)).output()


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
            return _insert(graph, "prim::ListConstruct", *items).setType(kind)
        if not isinstance(value, torch.Tensor):
            return graph.insertConstant(value) if value != [] else _insert(graph, "prim::ListConstruct").setType(kind)
        if not (value.is_floating_point() or value.is_complex()):
            return graph.insertConstant(value.detach())
        name = names.setdefault(identity(value), path).removeprefix(prefix)
        if name not in weights:
            weights[name], inputs[name] = value, graph.addInput()
        return _insert(graph, "aten::view_as_complex", inputs[name]) if value.is_complex() else inputs[name]

    objects = {next(graph.inputs()).unique(): (script._c, "")}
    for node in list(_nodes(graph)):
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


def _refuse_unusable(node: Any) -> None:
    if "mkldnn" in node.kind().lower():
        raise PinnionError(
            "The model went through torch.jit.optimize_for_inference, which ties it to PyTorch's own kernels. "
            "Save it again without that."
        )
    given = _arguments(node)
    if any(given[flag].toIValue() is True for flag in given.keys() & {"train", "training"}):
        drops = any(given[rate].toIValue() for rate in given.keys() & {"p", "dropout"})
        if drops or ("running_mean" in given and not given["running_mean"].node().mustBeNone()):
            raise PinnionError(
                f"The model runs {node.kind()} in training mode. Call model.eval() before you trace or save it."
            )


def _hide_complex(graph: Any, node: Any) -> None:
    with graph.insert_point_guard(node):
        for place, (name, value) in enumerate(_arguments(node).items()):
            constant = value.toIValue()
            if name == "dtype" and constant in _REAL_CODES:
                node.replaceInput(place, graph.insertConstant(_REAL_CODES[constant]))
            elif isinstance(constant, complex) or (isinstance(constant, torch.Tensor) and constant.is_complex()):
                whole = torch.tensor(constant, dtype=torch.complex128) if isinstance(constant, complex) else constant
                pairs = graph.insertConstant(torch.view_as_real(whole.detach().resolve_conj()))
                node.replaceInput(place, _insert(graph, "aten::view_as_complex", pairs))


def _assign_whole(graph: Any, node: Any) -> None:
    """Turns a change to a slice of a tensor into a change to the whole tensor."""
    kind = node.kind()
    if not (kind.startswith("aten::") and kind.endswith("_") and not kind.endswith("__")):
        return
    view, *rest = node.inputs()
    if view.node().kind() not in _VIEWS:
        return
    with graph.insert_point_guard(node):
        changed = rest[0] if kind == "aten::copy_" else _insert(graph, kind, _cloned(graph, view), *rest)
        whole, value = view, changed
        while whole.node().kind() in _VIEWS:
            scatter, (whole, *place) = _VIEWS[whole.node().kind()], whole.node().inputs()
            value = _insert(graph, scatter, whole, value, *place)
        _insert(graph, "aten::copy_", whole, value, graph.insertConstant(False))
    node.output().replaceAllUsesWith(changed)
    view.replaceAllUsesAfterNodeWith(node, changed)
    node.destroy()


def _cloned(graph: Any, value: Any) -> Any:
    return _insert(graph, "aten::clone", value, graph.insertConstant(None))


def _forget_sizes(value: Any, is_constant: bool) -> None:
    kind = value.type()
    if isinstance(kind, torch.TensorType) and kind.dim() is not None and not is_constant:
        bare = torch.TensorType.get().with_sizes([None] * kind.dim())
        value.setType(bare.with_dtype(_REAL.get(kind.dtype(), kind.dtype())))
