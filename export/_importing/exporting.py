"""Running PyTorch's exporter to ONNX, in silence."""

from __future__ import annotations

import contextlib
import importlib
import io
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import onnx
import torch
from torch.onnx._internal.torchscript_exporter.registration import registry

from .operations import OPERATIONS
from .operations.aten import LEVEL_ROOT, PREFIX

_OPSET = 20
_ROOTS = "aten::std", "aten::std_mean", "aten::frobenius_norm"
_BROADCASTING = {"atan2", "floor_divide", "hypot", "logaddexp"}
_SAME_SHAPE = "_norm", "_scatter", "copy", "detach", "hardtanh", "log_sigmoid", "relu6", "roll", "softplus"


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """PyTorch warns, logs and prints, from C++ too, about what the import checks for itself."""
    level = logging.root.manager.disable
    with warnings.catch_warnings(), contextlib.ExitStack() as stack, open(os.devnull, "w") as nowhere:
        warnings.simplefilter("ignore")
        logging.disable(logging.CRITICAL)
        stack.callback(logging.disable, level)
        for stream, number in ((sys.stdout, 1), (sys.stderr, 2)):
            stream.flush()
            kept = os.dup(number)
            stack.callback(os.close, kept)
            stack.callback(os.dup2, kept, number)
            os.dup2(nowhere.fileno(), number)
        with contextlib.redirect_stdout(nowhere), contextlib.redirect_stderr(nowhere):
            yield


def from_script(graph: Any, inputs: Mapping[str, torch.Tensor], dynamic: Mapping[str, Sequence[int]]) -> Any:
    """The ModelProto of a TorchScript graph. An operation that the exporter cannot convert stays in it, by name."""
    file, function = io.BytesIO(), torch._C._create_function_from_graph("forward", graph.copy())
    with _passing_through():
        torch.onnx.export(
            function,
            tuple(x.detach().clone() for x in inputs.values()),
            file,
            dynamo=False,
            opset_version=_OPSET,
            do_constant_folding=False,
            input_names=list(inputs),
            dynamic_axes={name: list(axes) for name, axes in dynamic.items()},
            operator_export_type=torch.onnx.OperatorExportTypes.ONNX_FALLTHROUGH,
        )
    return onnx.load_from_string(file.getvalue())


@contextlib.contextmanager
def _passing_through() -> Iterator[None]:
    """Unregistering would leave the exporter changed for the user's own calls, so its table is put back by hand."""
    for opset in range(9, _OPSET + 1):  # these fill the table when they are first imported
        importlib.import_module(f"torch.onnx._internal.torchscript_exporter.symbolic_opset{opset}")
    names = {f"aten::{kind.removeprefix(PREFIX)}" for kind in OPERATIONS if kind.startswith(PREFIX)}
    symbolics = {name: _passed_through(name.removeprefix("aten::")) for name in names}
    symbolics |= {name: _with_level_root(registry._registry[name].get(_OPSET)) for name in _ROOTS}
    before = {name: registry._registry.pop(name) for name in symbolics.keys() & registry._registry.keys()}
    try:
        for name, symbolic in symbolics.items():
            torch.onnx.register_custom_op_symbolic(name, symbolic, _OPSET)
        yield
    finally:
        for name in symbolics:
            registry._registry.pop(name, None)
        registry._registry.update(before)


def _with_level_root(original: Any) -> Callable[..., Any]:
    """The exporter's own spelling, but with PyTorch's derivative of 0 where its last square root is of 0."""

    def symbolic(g: Any, *arguments: Any) -> Any:
        results = original(g, *arguments)
        root, *rest = results if isinstance(results, tuple) else (results,)
        if root.node().kind() == "onnx::Sqrt":
            root = g.op(LEVEL_ROOT, root.node().input()).setType(root.type())
        return (root, *rest) if rest else root

    return symbolic


def _passed_through(name: str) -> Callable[..., Any]:
    """Hands an operation's arguments to its function in `operations.aten`. A string among them becomes `text`."""

    def symbolic(g: Any, *arguments: Any) -> Any:
        inputs, text = [], {}
        for value in arguments:
            node = value.node()
            if node.kind() == "prim::ListConstruct" and not node.inputsSize():
                inputs.append(g.op("Constant", value_t=torch.zeros(0, dtype=torch.int64)))
            elif node.kind() == "prim::ListConstruct":
                flat = g.op("Constant", value_t=torch.tensor([-1]))
                inputs.append(g.op("Concat", *(g.op("Reshape", each, flat) for each in node.inputs()), axis_i=0))
            elif node.hasAttribute("value") and node.kindOf("value") == "s":
                text["text_s"] = node.s("value")
            else:
                inputs.append(value)
        while inputs[-1].node().mustBeNone():
            inputs.pop()
        result, like = g.op(PREFIX + name, *inputs, **text), arguments[0].type()
        if name in _BROADCASTING:
            like = g.original_node.output().type()
        if name.endswith("freq"):
            return result
        if isinstance(like, torch.TensorType) and like.dtype() is not None:
            kind = torch.TensorType.get().with_dtype(like.dtype())
            result.setType(
                kind if like.dim() is None else kind.with_sizes(_sizes(name, like.varyingSizes(), arguments))
            )
        return result

    return symbolic


def _sizes(name: str, sizes: list[int | None], arguments: Sequence[Any]) -> list[int | None]:
    """What is known of a result's shape, from its first argument's. The exporter needs the rank for much else."""
    nodes = [value.node() for value in arguments[1:]]
    given = [
        node.t("value").tolist() for node in nodes if node.kind() == "onnx::Constant" and node.kindOf("value") == "t"
    ]
    match name, given:
        case "transpose", [a, b]:
            sizes[a], sizes[b] = sizes[b], sizes[a]
        case "permute", [axes]:
            return [sizes[axis] for axis in axes]
        case "flatten", [first, last]:
            return [*sizes[:first], None, *sizes[last:][1:]]
        case "unflatten", [_, *parts]:
            return [None] * (len(sizes) - 1 + (len(parts[0]) if parts else nodes[1].inputsSize()))
        case "view_as_complex", _:
            return sizes[:-1]
        case "vdot", _:
            return []
        case "view_as_real", _:
            return [*sizes, 2]
        case _ if not name.endswith(_SAME_SHAPE):
            return [None] * len(sizes)
    return sizes
