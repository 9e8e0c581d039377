"""Pytrees as named state."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from pinnion.runtime import PinnionError
from pinnion.runtime.format.manifest import DTYPES


@jax.tree_util.register_pytree_node_class
class Lone(dict[str, Any]):
    """A model's one output, under its name. A caller of the artifact gets just the array."""

    def tree_flatten(self) -> tuple[list[Any], tuple[str, ...]]:
        return list(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], arrays: list[Any]) -> Lone:
        return cls(zip(names, arrays, strict=True))


class NamedTree:
    """A pytree whose leaves are state, each named by its path. A random key is held as its integers."""

    def __init__(self, tree: Any, name: str | Callable[[tuple[Any, ...]], str]) -> None:
        """`name` is a prefix, or a function of a leaf's path."""
        leaves, self._structure = jax.tree.flatten_with_path(tree)
        self.names = [name(path) if callable(name) else joined(name, path) for path, _ in leaves]
        if len(set(self.names)) < len(self.names):
            twice = next(name for name in self.names if self.names.count(name) > 1)
            raise PinnionError(f"Two arrays of the model would both be named '{twice}'. Rename one.")
        self._keys = {
            n: jax.random.key_impl(leaf) for n, (_, leaf) in zip(self.names, leaves, strict=True) if is_key(leaf)
        }
        self.initial = {name: np.array(leaf) for name, leaf in self.flatten(tree).items()}
        for leaf_name, array in self.initial.items():
            if array.dtype.name not in DTYPES:
                raise PinnionError(
                    f"'{leaf_name}' holds {array.dtype}, which cannot be state. Use {', '.join(DTYPES)}."
                )

    def flatten(self, tree: Any) -> dict[str, Any]:
        leaves = zip(self.names, jax.tree.leaves(tree), strict=True)
        return {name: jax.random.key_data(leaf) if is_key(leaf) else leaf for name, leaf in leaves}

    def unflatten(self, state: Mapping[str, Any]) -> Any:
        leaves = [
            jax.random.wrap_key_data(state[name], impl=self._keys[name]) if name in self._keys else state[name]
            for name in self.names
        ]
        return jax.tree.unflatten(self._structure, leaves)


def joined(prefix: str, path: tuple[Any, ...]) -> str:
    """A leaf's name, such as "params/layers/0/kernel", without the attribute that holds an NNX variable's value."""
    keys = [
        key for key in path if key not in (jax.tree_util.GetAttrKey("value"), jax.tree_util.GetAttrKey("raw_value"))
    ]
    return "/".join(filter(None, [prefix, jax.tree_util.keystr(tuple(keys), simple=True, separator="/")]))


def is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
