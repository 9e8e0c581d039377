"""A graph as a function of its weights and inputs, at the sizes for which it holds."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pinnion.export.independence import require_independent_rows
from pinnion.export.program.inputs import fixed, grid, rows
from pinnion.runtime import PinnionError
from pinnion.runtime.format.manifest import Array

from .graph import Graph
from .interpreter import evaluate

Weights = Mapping[str, Any]


class Input(NamedTuple):
    name: str
    shape: tuple[Any, ...]  # None for an axis of any size
    dtype: np.dtype

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join('?' if size is None else str(size) for size in self.shape)}]"


class Guard(NamedTuple):
    """A value that Python took from a shape while the model was traced. The graph holds only where it is the same."""

    value: np.ndarray
    where: str


class WrongSize(PinnionError):
    """The graph does not hold for inputs of these shapes."""


@dataclasses.dataclass(eq=False)
class Function:
    graph: Graph  # its outputs are the model's, and then one for each guard
    inputs: Sequence[Input]
    outputs: Sequence[str]
    weights: dict[str, np.ndarray]
    trained: set[str]
    remedy: str  # for inputs of other sizes
    guards: Sequence[Guard] = ()
    unmet: Callable[[Sequence[Sequence[int]]], str | None] | None = None  # why it does not hold for these shapes
    _squeezes: bool = False  # whether the outputs lose their batch axis where that is 1, as under `squeeze()`

    @property
    def is_wide(self) -> bool:
        """Whether it needs JAX's 64-bit types."""
        dtypes = [each.dtype for each in self.inputs] + [self.weights[n].dtype for n in self.trained & {*self.weights}]
        return any(dtype in (np.float64, np.complex128, np.int64, np.uint64) for dtype in dtypes)

    def __call__(self, weights: Weights, *inputs: Any) -> list[jax.Array]:
        if len(inputs) != len(self.inputs):
            raise PinnionError(f"The model takes {len(self.inputs)} inputs ({self._takes}), not {len(inputs)}.")
        with jax.enable_x64(self.is_wide or jax.enable_x64.value):
            arrays = [_in_type(x, each) for x, each in zip(inputs, self.inputs, strict=True)]
            weights = {name: jnp.asarray(value) for name, value in weights.items()}
            pairs = list(zip(arrays, self.inputs, strict=True))
            if any(x.ndim != len(each.shape) or not _fits(x.shape[1:], each.shape[1:]) for x, each in pairs):
                raise self._wrong_size(arrays, f"it takes {self._takes}")
            if reason := self.unmet and self.unmet([x.shape for x in arrays]):
                raise self._wrong_size(arrays, reason)
            if any(batched := [not _fits(x.shape[:1], each.shape[:1]) for x, each in pairs]):
                return self._in_batches(weights, arrays, batched)
            if self._squeezes and (lone := [x.shape[:1] == (1,) and i.shape[0] is None for x, i in pairs])[0]:
                twice = [jnp.concatenate([x, x]) if one else x for x, one in zip(arrays, lone, strict=True)]
                return [y[:1] for y in self._whole(weights, *twice)]
            return self._whole(weights, *arrays)

    def _whole(self, weights: Weights, *arrays: jax.Array) -> list[jax.Array]:
        try:
            results = evaluate(self.graph, {**weights, **dict(zip(self.graph.inputs, arrays, strict=True))})
        except (IndexError, TypeError, ValueError, ZeroDivisionError) as error:
            raise self._wrong_size(arrays, str(error).strip().partition("\n")[0].rstrip(".")) from error
        for guard, value in zip(self.guards, results[len(self.outputs) :], strict=True):
            if isinstance(value, jax.Array) or not np.array_equal(np.ravel(value), guard.value.ravel()):
                raise self._wrong_size(arrays, f"Python read a size{guard.where}, and tracing kept the example's")
        return [jnp.asarray(y) for y in results[: len(self.outputs)]]

    def _in_batches(self, weights: Weights, arrays: list[jax.Array], batched: list[bool]) -> list[jax.Array]:
        """Any number of rows, for a graph that takes a fixed number. That is right only if its rows do not mix."""
        pairs = [(len(x), each.shape[0]) for x, each, b in zip(arrays, self.inputs, batched, strict=True) if b]
        if len(set(pairs)) > 1:
            raise self._wrong_size(arrays, f"it takes {self._takes}")
        if pairs[0][1] > 1:
            self._prove(tuple((x.shape[b:], x.dtype.name, b) for x, b in zip(arrays, batched, strict=True)))
        return self._mapped(batched, weights, *arrays)

    def _mapped(self, batched: Sequence[bool], weights: Weights, *arrays: jax.Array) -> list[jax.Array]:
        count, size = len(arrays[batched.index(True)]), self.inputs[batched.index(True)].shape[0]

        def cut(x: jax.Array) -> jax.Array:
            x = jnp.concatenate([x, jnp.repeat(x[-1:], -count % size, 0)]) if size > 1 else x
            return x.reshape(len(x) // size, size, *x.shape[1:])

        batches = [cut(x) if b else x for x, b in zip(arrays, batched, strict=True)]
        results = jax.vmap(functools.partial(self._whole, weights), [0 if b else None for b in batched])(*batches)
        if any(y.shape[1:2] != (size,) for y in results):
            raise self._wrong_size(arrays, f"it takes {self._takes}, and not all its outputs start with that batch")
        return [y.reshape(len(y) * size, *y.shape[2:])[:count] for y in results]

    @functools.cached_property
    def _prove(self) -> Any:
        @functools.cache
        def prove(given: tuple[tuple[tuple[int, ...], str, bool], ...]) -> None:
            function = functools.partial(self._mapped, [has_rows for *_, has_rows in given])
            remedy = f"It takes {self._takes}, whose first axis is no batch. {self.remedy}"
            require_independent_rows(function, self.weights, [Array(*a) for a in given], "The model", remedy=remedy)

        return prove

    def learn_squeezing(self, arrays: Sequence[np.ndarray]) -> None:
        """From inputs with several rows."""

        def ranks(count: int | None) -> list[int]:
            cut = [x[:count] if each.shape[:1] == (None,) else x for x, each in zip(arrays, self.inputs, strict=True)]
            with jax.enable_x64(self.is_wide):
                return [y.ndim for y in jax.eval_shape(self._whole, self.weights, *cut)]

        try:
            self._squeezes = self.inputs[0].shape[:1] == (None,) and ranks(1) != ranks(None)
        except WrongSize:
            self._squeezes = False

    @property
    def _takes(self) -> str:
        return ", ".join(map(str, self.inputs))

    def _wrong_size(self, arrays: Sequence[jax.Array], reason: str) -> WrongSize:
        shapes = " and ".join(str(x.shape) for x in arrays)
        return WrongSize(f"The imported model cannot take inputs of shape {shapes}: {reason}. {self.remedy}.")


def declarations(inputs: Sequence[Input]) -> dict[str, Array]:
    """`rows` where only first axes are dynamic, `grid` where others are, and `fixed` for an input that has none."""
    on_grid = any(None in each.shape[1:] for each in inputs)

    def declare(shape: tuple[Any, ...], dtype: np.dtype) -> Array:
        if None not in shape:
            return fixed(*shape, dtype=dtype)
        return grid(*shape, dtype=dtype) if on_grid else rows(*shape[1:], dtype=dtype)

    return {name: declare(shape, dtype) for name, shape, dtype in inputs}


def _fits(shape: Sequence[int], wanted: Sequence[int | None]) -> bool:
    return all(want in (None, size) for size, want in zip(shape, wanted, strict=True))


def _in_type(x: Any, wanted: Input) -> jax.Array:
    x = jnp.asarray(x)
    if "biufc".index(x.dtype.kind.replace("V", "f")) > max("biufc".index(wanted.dtype.kind), 2):
        raise PinnionError(f"The model takes {wanted}, not {x.dtype}. Give it dtype='{wanted.dtype}'.")
    return x.astype(wanted.dtype)
