"""Importing an ONNX file."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pinnion.runtime import PinnionError
from pinnion.runtime.format.manifest import DTYPES

from .comparison import Framework, all_made_up, compare, runnable_shapes
from .extras import existing, first_line, require_extra
from .function import Function, Input, declarations
from .graph import Graph, read_graph
from .interpreter import require_supported
from .model import Imported, usable_names
from .weights import state_of

_TOO_NEW = re.compile("unsupported model IR version|official support", re.IGNORECASE)  # as ONNX Runtime says it
_REMEDY = "Declare sizes that the file takes, or export it again with those axes dynamic"


def from_onnx(path: str | os.PathLike[str]) -> Imported:
    """The model in an ONNX file, as a Flax NNX module with named weights. This needs the extra `onnx`.

    It takes the file's inputs by position, and gives an array, or a dict if the file has several outputs. Its `inputs`
    holds their declarations. It is compared with ONNX Runtime before it is returned.
    """
    require_extra("onnx")
    path = existing(path, "the path of an ONNX file")
    model, graph = _load(path)
    require_supported(graph)
    weights, trained = state_of(graph)
    function = Function(graph, _inputs(model, graph.inputs), usable_names(graph.outputs), weights, trained, _REMEDY)
    framework, name = _framework(model, path, function.graph.inputs)
    shapes = runnable_shapes(function.inputs, framework, name)
    trials = [all_made_up(shapes, function.inputs, seed) for seed in range(2)]
    compare(function, framework, name, trials)
    function.learn_squeezing(trials[0])
    return Imported(function, declarations(function.inputs))


def _inputs(model: Any, names: Sequence[str]) -> list[Input]:
    from onnx import helper

    types, found = {value.name: value.type.tensor_type for value in model.graph.input}, []
    for name, usable in zip(names, usable_names(names), strict=True):
        tensor = types[name]
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else np.dtype(object)
        if dtype.name not in DTYPES or not tensor.HasField("shape"):
            raise PinnionError(
                f"The input '{name}' is not an array of numbers with a known number of axes. "
                f"Export the model with inputs that have a shape and one of {', '.join(DTYPES)}."
            )
        found.append(Input(usable, tuple(d.dim_value if d.dim_value > 0 else None for d in tensor.shape.dim), dtype))
    return found


def _load(path: Path) -> tuple[Any, Graph]:
    """The ModelProto, with any external weights read in, and its graph."""
    import onnx
    from google.protobuf.message import DecodeError

    damaged = f"{path} is damaged, or is not an ONNX file (%s). Copy or export it again."
    with path.open("rb") as file:
        if file.read(4) in (b"PK\x03\x04", b"\x89HDF"):
            raise PinnionError(
                f"{path} is not an ONNX file. Give a PyTorch file to export.from_torch, "
                "and write a Keras model as ONNX with model.export('model.onnx', format='onnx')."
            )
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise PinnionError(damaged % first_line(error)) from None
    if not model.graph.output or not model.opset_import:
        raise PinnionError(damaged % "it has no graph")
    for tensor in _parts(model, "TensorProto"):
        if onnx.external_data_helper.uses_external_data(tensor):
            _load_external(tensor, path)
    try:
        graph = read_graph(model)
    except (KeyError, TypeError, ValueError) as error:
        raise PinnionError(damaged % first_line(error)) from None
    graphs = [graph, *(inner for node in graph.walk() for inner in node.graphs)]
    defined = {name for each in graphs for name in (*each.inputs, *each.initializers)}
    if lost := graph.reads - defined - {name for node in graph.walk() for name in node.outputs}:
        raise PinnionError(damaged % f"nothing in it gives '{min(lost)}'")
    if not graph.inputs:
        raise PinnionError(f"{path} has no inputs. Export it again, with an example of them.")
    return model, graph


def _parts(message: Any, kind: str) -> Iterator[Any]:
    """Every message of a kind within this one, however deep."""
    if kind == message.DESCRIPTOR.name:
        yield message
    if message.DESCRIPTOR.name != "TensorProto":
        for field, value in message.ListFields():
            if field.message_type:
                for inner in [value] if hasattr(value, "ListFields") else value:
                    yield from _parts(inner, kind)


def _respell_erfc(model: Any) -> bool:
    """Keras writes an Erfc, which ONNX lacks. It becomes exp(0) - Erf, in any type. Says whether there was one."""
    from onnx.helper import make_node

    found = False
    for graph in list(_parts(model, "GraphProto")):
        for place in reversed([n for n, node in enumerate(graph.node) if node.op_type == "Erfc"]):
            node, found = graph.node[place], True
            y, (erf, zero, one) = node.output[0], (f"{node.output[0]} {part}" for part in ("erf", "zero", "one"))
            node.op_type, node.output[0] = "Erf", erf
            for step in ("Sub", [one, erf], [y]), ("Exp", [zero], [one]), ("Sub", [erf, erf], [zero]):
                graph.node.insert(place + 1, make_node(*step))
    return found


def _load_external(tensor: Any, path: Path) -> None:
    entries: Mapping[str, str] = {entry.key: entry.value for entry in tensor.external_data}
    location, folder = entries.get("location", ""), path.parent.resolve()
    about = f"{path} keeps the weights '{tensor.name}' in '{location}', which"
    if "\0" in location or not (file := (folder / location).resolve()).is_relative_to(folder):
        raise PinnionError(f"{about} is outside its folder. Put the file itself beside the model, not a link to it.")
    if not file.is_file():
        raise PinnionError(f"{about} is missing. Copy that file into {folder}.")
    size, offset, length = file.stat().st_size, entries.get("offset", "0"), entries.get("length", "0")
    if not (offset.isdecimal() and length.isdecimal()) or int(offset) + int(length) > size:
        raise PinnionError(f"{about} is too short to hold them. Copy that file again.")
    with file.open("rb") as data:
        data.seek(int(offset))
        tensor.raw_data = data.read(int(length) or -1)
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def _framework(model: Any, path: Path, names: Sequence[str]) -> tuple[Framework, str]:
    """ONNX Runtime; or ONNX's reference, if that is older than the file, or lacks one of its kernels in float64."""
    import onnxruntime
    from onnx.reference import ReferenceEvaluator
    from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if _respell_erfc(model) else path
    try:
        session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        name = "ONNX Runtime"
    except Exception as error:
        if not (isinstance(error, NoKernel) or _TOO_NEW.search(str(error))):
            raise PinnionError(f"ONNX Runtime refuses {path}: {first_line(error)}. Export it again.") from None
        session, name = ReferenceEvaluator(model), "ONNX's reference implementation"

    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        results = session.run(None, dict(zip(names, inputs, strict=True)))
        if not all(isinstance(result, np.ndarray | np.generic) for result in results):
            raise PinnionError(f"{path} gives a sequence or a map. Export the model with arrays as its outputs.")
        return [np.asarray(result) for result in results]

    return run, name
