"""An ONNX graph as plain Python data, and what can be learnt by walking it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

OPEN_SCATTER = "open::ScatterND"


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    kind: str  # such as "Conv"; outside ONNX's own domain, such as "aten::fft_rfft2"
    inputs: tuple[str, ...]  # "" stands for an optional one that is left out
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    opset: int

    @property
    def graphs(self) -> list[Graph]:
        return [value for value in self.attributes.values() if isinstance(value, Graph)]

    @property
    def reads(self) -> set[str]:
        """Its inputs, and whatever its branches or its body read."""
        inner = (name for graph in self.graphs for name in graph.reads)
        return {*self.inputs, *inner} - {""}


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    nodes: tuple[Node, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    initializers: dict[str, np.ndarray]

    @property
    def reads(self) -> set[str]:
        return set(self.outputs).union(*(node.reads for node in self.nodes))

    def walk(self) -> Iterator[Node]:
        """Every node, those of branches and bodies too."""
        for node in self.nodes:
            for graph in node.graphs:
                yield from graph.walk()
            yield node

    def giving(self, outputs: Iterable[str]) -> Graph:
        """The part that computes `outputs`. A node's results that nothing reads lose their names."""
        outputs = tuple(outputs)
        needed, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                nodes.append(dataclasses.replace(node, outputs=tuple(n * (n in needed) for n in node.outputs)))
                needed |= node.reads
        initializers = {name: value for name, value in self.initializers.items() if name in needed}
        return Graph(tuple(reversed(nodes)), self.inputs, outputs, initializers)

    def sources(self, names: Iterable[str]) -> set[str]:
        """`names`, and all whose values go into them. To give only a shape does not count."""
        found = set(names)
        for node in reversed(list(self.walk())):
            if node.kind not in ("Shape", "Size") and found.intersection(node.outputs):
                found.update(node.inputs[:1] if node.kind == "CastLike" else node.inputs)
                found.update(name for graph in node.graphs for name in graph.outputs)
        return found


def _with_open_indices(nodes: list[Node]) -> tuple[Node, ...]:
    """PyTorch assigns to part of an array by stacking an index for each element. This takes them from before that."""
    makers = {name: node for node in nodes for name in node.outputs}

    def made_by(kind: str, names: Iterable[str]) -> list[Node]:
        found = [makers.get(name) for name in names]
        return [node for node in found if node] if all(node and node.kind == kind for node in found) else []

    def is_last_axis(node: Node) -> bool:
        constants = [each.attributes.get("value") for each in made_by("Constant", node.inputs[1:])]
        return np.ravel(node.attributes.get("axes", constants)).tolist() == [-1]

    def opened(node: Node) -> Node:
        stacks = made_by("Concat", node.inputs[1:2]) if node.kind == "ScatterND" else []
        columns = made_by("Unsqueeze", stacks[0].inputs) if stacks and stacks[0].attributes["axis"] == -1 else []
        spread = made_by("Expand", [each.inputs[0] for each in columns]) if all(map(is_last_axis, columns)) else []
        if not spread:
            return node
        inputs = node.inputs[0], node.inputs[2], *(each.inputs[0] for each in spread)
        return dataclasses.replace(node, kind=OPEN_SCATTER, inputs=inputs)

    return tuple(map(opened, nodes))


def read_graph(model: Any, *, decimal: bool = False) -> Graph:
    """The graph of a ModelProto.

    ONNX holds attributes in float32. With `decimal` each is read as the shortest decimal that rounds to it, which gives
    a float64 model back the 0.01 or 1e-5 that its author wrote.
    """
    import onnx.inliner
    from onnx import AttributeProto, helper, numpy_helper

    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    opset = max((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=0)

    def attribute(proto: Any) -> Any:
        value = helper.get_attribute_value(proto)
        match proto.type:
            case AttributeProto.GRAPH:
                return graph(value)
            case AttributeProto.TENSOR:
                return numpy_helper.to_array(value)
            case AttributeProto.STRING:
                return value.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [text.decode(errors="replace") for text in value]
            case AttributeProto.FLOAT if decimal:
                return float(str(np.float32(value)))
        return value

    def node(proto: Any) -> Node:
        kind = proto.op_type if proto.domain in ("", "ai.onnx") else f"{proto.domain}::{proto.op_type}"
        kind = kind.removeprefix("org.pytorch.")
        attributes = {each.name: attribute(each) for each in proto.attribute}
        return Node(kind, tuple(proto.input), tuple(proto.output), attributes, opset)

    def graph(proto: Any) -> Graph:
        initializers = {tensor.name: numpy_helper.to_array(tensor) for tensor in proto.initializer}
        inputs = tuple(value.name for value in proto.input if value.name not in initializers)
        whole = Graph(_with_open_indices(list(map(node, proto.node))), inputs, (), initializers)
        return whole.giving(value.name for value in proto.output)

    return graph(model.graph)
