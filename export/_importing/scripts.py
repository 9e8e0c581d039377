"""Small steps on TorchScript's graphs, whose Python binding has few of its own."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

REAL = {torch.complex64: torch.float32, torch.complex128: torch.float64}


def nodes(block: Any) -> Iterator[Any]:
    """Those of a graph or a block, each followed by those within it."""
    for node in block.nodes():
        yield from within(node)


def within(node: Any) -> Iterator[Any]:
    """The node, and those of its branches or its body."""
    yield node
    for block in node.blocks():
        yield from nodes(block)


def insert(graph: Any, kind: str, *inputs: Any) -> Any:
    return graph.insertNode(graph.create(kind, list(inputs), 1)).output()


def constant(graph: Any, value: Any, kind: Any) -> Any:
    """An empty list does not show its type, which is `kind`."""
    if isinstance(value, list) and not value:
        return insert(graph, "prim::ListConstruct").setType(kind)
    return graph.insertConstant(value)
