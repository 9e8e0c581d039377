"""The entry points of a function of rows: `predict` and its derivatives."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pinnion.runtime import PinnionError
from pinnion.runtime.format.manifest import Array, Kind
from pinnion.runtime.support.memory import require_memory

from .inputs import check_name
from .stages import Arrays, Entry, Stage, StageCall, is_wide
from .trees import Lone
from .user_code import blamed

_MOST_PASSES = 1024
_PROBE_ROWS = 7919  # a prime, so that no other axis is taken for the rows


def row_entries(
    fn: Callable[..., Any], inputs: Mapping[str, Array], derivatives: bool, state: Mapping[str, np.ndarray]
) -> dict[str, Entry]:
    """`predict` for `fn(state, *inputs)`, and with `derivatives` the other three."""
    if not inputs:
        raise PinnionError("A program needs at least one input, such as {'x': export.rows(3)}.")
    model = _Model(fn, inputs, state)
    entries = {"predict": model.entry("predict", inputs, model.predict)}
    if derivatives:
        if not (model.varied and model.varying):
            raise PinnionError("Derivatives need a real or complex input and output. Leave out derivatives=True.")
        tangents = {_unused(f"{name}_tangent", inputs): inputs[name] for name in model.varied}
        cotangents = {_unused(f"{name}_cotangent", inputs): model.outputs[name] for name in model.varying}
        entries["jvp"] = model.entry("jvp", {**inputs, **tangents}, model.jvp)
        entries["vjp"] = model.entry("vjp", {**inputs, **cotangents}, model.vjp)
        entries["jacobian"] = model.entry("jacobian", inputs, model.jacobian)
    return entries


def has_large_jacobian(entries: Mapping[str, Entry]) -> bool:
    """Whether it takes more passes than a network of rows would need, and so much longer to build than the rest."""
    if "jacobian" not in entries:
        return False
    inputs = entries["predict"].inputs
    cotangents = (array for name, array in entries["vjp"].inputs.items() if name not in inputs)
    return min(_elements(inputs.values()), _elements(cotangents)) > _MOST_PASSES


def named(result: Any) -> Arrays:
    """A model's outputs by name."""
    outputs = result if isinstance(result, Mapping) else {"y": result}
    if not outputs or not all(isinstance(output, jax.Array | np.ndarray) for output in outputs.values()):
        raise PinnionError(
            f"The model returned {jax.tree.structure(result)}. Return an array, or a flat dict of arrays by name."
        )
    return {name: jnp.asarray(output) for name, output in outputs.items()}


class _Model:
    """The user's function with named outputs, and its derivatives. Each method takes the state and a list of arrays."""

    def __init__(self, fn: Callable[..., Any], inputs: Mapping[str, Array], state: Mapping[str, np.ndarray]) -> None:
        self._fn, self._inputs = fn, inputs
        self._has_rows = any(array.rows for array in inputs.values())
        self._named = False
        self.outputs: dict[str, Array] = {}
        shapes = [jax.ShapeDtypeStruct(array.full_shape(_PROBE_ROWS), array.dtype) for array in inputs.values()]
        with jax.enable_x64(is_wide(inputs, state)), blamed(inputs):
            jax.eval_shape(self._learn_outputs, dict(state), shapes)
        self.varied = [name for name, array in inputs.items() if np.dtype(array.dtype).kind in "fc"]
        self.varying = [name for name, array in self.outputs.items() if np.dtype(array.dtype).kind in "fc"]

    def _learn_outputs(self, state: Arrays, arrays: list[jax.Array]) -> None:
        for name, output in self.predict(state, arrays).items():
            check_name(name, "output")
            if self._has_rows and output.shape[:1] != (_PROBE_ROWS,):
                shape = str(output.shape).replace(str(_PROBE_ROWS), "n")
                raise PinnionError(
                    f"The output '{name}' has shape {shape} for n rows, so its rows are not those of the input. "
                    "Keep the rows as its first axis, or declare the inputs with export.fixed."
                )
            self.outputs[name] = Array(output.shape[self._has_rows :], output.dtype.name, self._has_rows)

    def entry(
        self, name: str, inputs: Mapping[str, Array], method: Callable[[Arrays, list[jax.Array]], Arrays]
    ) -> Entry:
        outputs = {
            "predict": list(self.outputs),
            "jvp": self.varying,
            "vjp": self.varied,
            "jacobian": [f"{output}/{varied}" for output in self.varying for varied in self.varied],
        }[name]
        as_dict = len(outputs) > 1 or (self._named and name in ("predict", "jvp"))
        if name == "jacobian" and not as_dict:
            outputs = ["jacobian"]

        def run(call: StageCall) -> tuple[Arrays, Arrays]:
            results = method(call.state, [call.inputs[key] for key in inputs])
            return dict(zip(outputs, results.values(), strict=True)), {}

        kind: Kind = "map" if self._has_rows else "once"
        return Entry(inputs, [Stage(name, run, kind)], "dict" if as_dict else "array")

    def predict(self, state: Arrays, arrays: list[jax.Array]) -> Arrays:
        result = self._fn(state, *arrays)
        self._named = isinstance(result, Mapping) and not isinstance(result, Lone)
        return named(result)

    def _of_varied(
        self, state: Arrays, arrays: list[jax.Array]
    ) -> tuple[Callable[..., list[jax.Array]], list[jax.Array]]:
        """The model as a function of only those inputs and outputs that have derivatives, and the point."""
        given = dict(zip(self._inputs, arrays, strict=False))

        def function(*varied: jax.Array) -> list[jax.Array]:
            outputs = self.predict(state, list((given | dict(zip(self.varied, varied, strict=True))).values()))
            return [outputs[name] for name in self.varying]

        return function, [given[name] for name in self.varied]

    def jvp(self, state: Arrays, arrays: list[jax.Array]) -> Arrays:
        function, point = self._of_varied(state, arrays)
        return dict(zip(self.varying, jax.jvp(function, point, arrays[len(self._inputs) :])[1], strict=True))

    def vjp(self, state: Arrays, arrays: list[jax.Array]) -> Arrays:
        def pull_back(*arrays: jax.Array) -> list[jax.Array]:
            function, point = self._of_varied(state, list(arrays))
            return list(jax.vjp(function, *point)[1](list(arrays[len(self._inputs) :])))

        if not self._has_rows or all(self._inputs[name].rows for name in self.varied):
            return dict(zip(self.varied, pull_back(*arrays), strict=True))

        # Each row has its own cotangent for a `fixed` input, where one pass over the tile would give their sum.
        has_rows = [array.rows for array in self._inputs.values()] + [True] * len(self.varying)

        def one_row(*row: jax.Array) -> list[jax.Array]:
            pulled = pull_back(*(array[None] if rows else array for array, rows in zip(row, has_rows, strict=True)))
            return [
                array[0] if self._inputs[name].rows else array for name, array in zip(self.varied, pulled, strict=True)
            ]

        per_row = jax.vmap(one_row, [0 if rows else None for rows in has_rows])(*arrays)
        return dict(zip(self.varied, per_row, strict=True))

    def jacobian(self, state: Arrays, arrays: list[jax.Array]) -> Arrays:
        """One pass for each input element of a row, or for each output element if those are fewer."""
        inputs, outputs = [self._inputs[name] for name in self.varied], [self.outputs[name] for name in self.varying]
        real = all(np.dtype(array.dtype).kind == "f" for array in (*inputs, *outputs))
        reverse = real and _elements(outputs) < _elements(inputs)
        seeded = outputs if reverse else inputs
        rows = next((a.shape[:1] for a, spec in zip(arrays, self._inputs.values(), strict=True) if spec.rows), ())
        edges = np.cumsum([0, *(math.prod(array.shape) for array in seeded)])
        remedy = "Leave out derivatives=True, or export the derivatives that you need as a function of your own"
        require_memory(8 * int(edges[-1]) ** 2, f"A Jacobian along {edges[-1]:,} directions", remedy)

        def along(unit: jax.Array) -> list[jax.Array]:
            seeds = [
                jnp.broadcast_to(unit[start:stop].reshape(a.shape), rows * a.rows + a.shape).astype(a.dtype)
                for a, start, stop in zip(seeded, edges, edges[1:], strict=False)
            ]
            return list((self.vjp if reverse else self.jvp)(state, arrays + seeds).values())

        passes = jax.vmap(along, out_axes=len(rows) if reverse else -1)(
            jnp.asarray(np.eye(edges[-1], dtype=np.float32))
        )
        blocks = {}
        for i, output in enumerate(outputs):
            for j, varied in enumerate(inputs):
                whole, seed = (passes[j], i) if reverse else (passes[i], j)
                block = jax.lax.slice_in_dim(whole, edges[seed], edges[seed + 1], axis=len(rows) if reverse else -1)
                blocks[f"{i}/{j}"] = block.reshape(rows + output.shape + varied.shape)
        return blocks


def _elements(arrays: Iterable[Array]) -> int:
    return sum(math.prod(array.shape) for array in arrays)


def _unused(name: str, taken: Mapping[str, Array]) -> str:
    return _unused(f"{name}_", taken) if name in taken else name
