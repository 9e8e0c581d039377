"""Ridding TorchScript of what does not depend on its inputs' sizes or values.

A scripted layer asks after ranks, devices and modes, builds lists and checks its arguments, much of which the exporter
cannot follow. So the graph is run, and all such values become constants. What remains holds at every size.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .scripts import REAL, constant, insert, nodes, within

_QUESTIONS = {
    *("aten::dim", "aten::is_floating_point", "aten::is_complex"),
    *("prim::dtype", "prim::device", "prim::is_nested", "prim::is_cuda"),
}
# A transformer that needs gradients keeps away from its fused kernel, which cannot be exported.
_MODES = {"aten::is_grad_enabled": True, "prim::requires_grad": True, "aten::is_autocast_enabled": False}
_LIST_CHANGES = {"aten::append", "aten::extend", "aten::insert", "aten::_set_item", "aten::add_"}


def specialise(graph: Any, arguments: Sequence[torch.Tensor]) -> None:
    """This also tells each tensor its rank and its dtype, for which a complex one gets the real."""
    for node in list(nodes(graph)):
        if node.kind() in _MODES:
            with graph.insert_point_guard(node):
                node.output().replaceAllUsesWith(graph.insertConstant(_MODES[node.kind()]))
            node.destroy()
    changed = True
    while changed:
        torch._C._jit_pass_constant_propagation_immutable_types(graph)
        torch._C._jit_pass_peephole(graph, True)  # True: not from the sizes that tracing saw
        torch._C._jit_pass_peephole_list_idioms(graph, refine_list_len=True)
        torch._C._jit_pass_dce(graph)
        changed = _drop_assertions(graph) or _fold(graph, arguments)
    for node in nodes(graph):
        for value in filter(_is_computed_tensor, node.outputs()):
            value.setType(torch.TensorType.get())
    tensors = [value for node in graph.nodes() for value in filter(_is_computed_tensor, node.outputs())]
    for value, tensor in zip(tensors, _evaluated(graph, tensors, arguments), strict=True):
        if tensor is not None:
            kind = torch.TensorType.get().with_sizes([None] * tensor.ndim)
            value.setType(kind.with_dtype(REAL.get(tensor.dtype, tensor.dtype)))


def _drop_assertions(graph: Any) -> bool:
    """Decides each `if` against its branch that raises, and says whether there was one."""
    found = False
    for node in [node for node in nodes(graph) if node.kind() == "prim::If"]:
        raises = [any(each.kind() == "prim::RaiseException" for each in block.nodes()) for block in node.blocks()]
        if any(raises) and node.input().toIValue() is None:
            with graph.insert_point_guard(node):
                node.replaceInput(0, graph.insertConstant(not raises[0]))
            found = True
    return found


def _fold(graph: Any, arguments: Sequence[torch.Tensor]) -> bool:
    """Gives the nodes that depend on the inputs a constant for each Python value that does not."""
    varying = {value.unique() for value in graph.inputs()}
    users: dict[Any, None] = {}
    for node in [*graph.nodes()] * 2:  # a list may be read before it is changed
        inner = list(within(node))
        read = [value for each in inner if not _is_question(each) for value in each.inputs()]
        read += [value for each in inner for block in each.blocks() for value in block.outputs()]
        if any(value.unique() in varying for value in read):
            varying |= {value.unique() for value in node.outputs()}
            varying |= {each.inputsAt(0).unique() for each in inner if each.kind() in _LIST_CHANGES}
            users |= dict.fromkeys(inner)
    steady = {v.unique() for node in graph.nodes() for v in node.outputs() if _is_python(v)} - varying
    values = list({v.unique(): v for node in users for v in node.inputs() if v.unique() in steady}.values())
    for value, result in zip(values, _evaluated(graph, values, arguments), strict=True):
        with graph.insert_point_guard(value.node()):
            made = constant(graph, result, value.type())
        for use in value.uses():
            if use.user in users:
                use.user.replaceInput(use.offset, made)
    return bool(values)


def _evaluated(graph: Any, values: Sequence[Any], arguments: Sequence[torch.Tensor]) -> Sequence[Any]:
    if not values:
        return ()
    together = insert(graph, "prim::TupleConstruct", *values).setType(torch.TupleType([v.type() for v in values]))
    place = graph.registerOutput(together)
    probe = graph.copy()
    graph.eraseOutput(place)
    together.node().destroy()
    for _ in range(place):
        probe.eraseOutput(0)
    with torch.no_grad(), torch.jit.optimized_execution(False):
        return torch._C._create_function_from_graph("probe", probe)(*(x.detach().clone() for x in arguments))


def _is_question(node: Any) -> bool:
    """Whether it asks a tensor for something that is the same at any size."""
    if node.kind() in ("aten::__is__", "aten::__isnot__"):
        return not any(isinstance(value.type(), torch.OptionalType) for value in node.inputs())
    return node.kind() in _QUESTIONS or (node.kind() == "aten::len" and node.input().node().kind() == "aten::size")


def _is_python(value: Any) -> bool:
    """Whether it is computed, and is a number, a string, a device, None or a list of numbers."""
    given = value.node().kind() in ("prim::Constant", "prim::Uninitialized")
    changed = any(use.user.kind() in _LIST_CHANGES for use in value.uses())
    empty = value.node().kind() == "prim::ListConstruct" and not value.node().inputsSize() and not changed
    plain = str(value.type()).removeprefix("Optional[").removeprefix("List[").rstrip("]")
    return not (given or empty) and plain in ("bool", "int", "float", "str", "Device")


def _is_computed_tensor(value: Any) -> bool:
    given = value.node().kind() in ("prim::Constant", "prim::Uninitialized")
    return isinstance(value.type(), torch.TensorType) and not given
