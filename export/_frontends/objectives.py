"""What a training program differentiates: a loss, or the outputs weighted by the host's cotangents."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.interpreters.partial_eval import dce_jaxpr

from pinnion.export._trace.samples import sample
from pinnion.export.independence import require_independent_rows
from pinnion.export.program.inputs import SAMPLE_ROWS, check_name
from pinnion.export.program.models import Network
from pinnion.export.program.stages import Arrays, StageCall
from pinnion.runtime import PinnionError
from pinnion.runtime.format.manifest import Array
from pinnion.runtime.format.slots import RANDOM


def gradient_dtype(weights: Mapping[str, np.ndarray]) -> np.dtype[Any]:
    """That of the flat gradient, in which a complex weight is two reals."""
    if any(array.dtype.kind not in "fc" for array in weights.values()):
        raise PinnionError("Only real or complex weights can be trained. Keep integers out of the parameters.")
    return np.result_type(*(array.real.dtype for array in weights.values()))


class Objective(abc.ABC):
    """A number for each row of a batch, summed a tile at a time, with its gradient in the weights."""

    def __init__(self, network: Network, batch: Mapping[str, Array]) -> None:
        self._network, self.batch = network, batch
        self.has_rows = any(array.rows for array in batch.values())
        self.dtype = gradient_dtype(network.params.initial)
        self._keys: list[str] = []  # the random keys from which each row draws noise of its own

    @abc.abstractmethod
    def _evaluate(self, state: Arrays, arrays: list[jax.Array]) -> tuple[jax.Array, Arrays]:
        """That number and then any metrics along a last axis, and the state that the model changed."""

    def totals(
        self, params: Any, state: Arrays, arrays: list[jax.Array], work: jax.Array
    ) -> tuple[jax.Array, tuple[jax.Array, Arrays]]:
        """The number summed over `work[0]` rows, counted from `work[1]`; then every report's sum, and the changes."""
        state = {**state, **self._network.params.flatten(params)}
        count, first = work
        if not self.has_rows:  # each rank draws its own noise, and the first draws that of plain Flax
            keys = {name: jnp.where(first == 0, state[name], _fold(state[name], first)) for name in self._keys}
            totals, changes = self._evaluate(state | keys, arrays)
        else:
            has_rows = [array.rows for array in self.batch.values()]
            index = jnp.arange(len(arrays[has_rows.index(True)]), dtype=count.dtype)

            def one_row(index: jax.Array, *row: jax.Array) -> tuple[jax.Array, Arrays]:
                keys = {name: _fold(state[name], first + index) for name in self._keys}
                values, changes = self._evaluate(
                    state | keys, [a[None] if rows else a for a, rows in zip(row, has_rows, strict=True)]
                )
                return values[0], {name: value for name, value in changes.items() if name.startswith(RANDOM)}

            if self._keys:  # a row's noise depends on its index alone, whatever the tiles, threads and ranks
                values, changes = jax.vmap(one_row, [0, *(0 if rows else None for rows in has_rows)], (0, None))(
                    index, *arrays
                )
            else:
                values, changes = self._evaluate(state, arrays)
            if changed := [name for name in changes if not name.startswith(RANDOM)]:
                raise PinnionError(
                    f"The model changes '{changed[0]}' as it runs, so its rows are not independent. "
                    "Declare the inputs with export.fixed(batch_size, ...)."
                )
            totals = jnp.where((index < count)[:, None], values, 0).sum(0)
        changes = {name: value for name, value in changes.items() if self._keys or not name.startswith(RANDOM)}
        return totals[0], (totals, changes)

    def gradient(self, call: StageCall) -> tuple[Arrays, Arrays]:
        params, arrays = self._network.params.unflatten(call.state), [call.inputs[name] for name in self.batch]
        has_rows = [array.rows for array in self.batch.values()]
        differentiate = jax.grad(self.totals, has_aux=True)

        def tile(index: Any) -> tuple[tuple[Any, jax.Array], Arrays]:
            start = jnp.asarray(index * call.tile, call.work.dtype)
            cut = [
                jax.lax.dynamic_slice_in_dim(a, start, call.tile) if rows else a
                for a, rows in zip(arrays, has_rows, strict=True)
            ]
            gradient, (totals, changes) = differentiate(params, call.state, cut, call.work + jnp.stack([-start, start]))
            return (gradient, totals), changes

        if self.has_rows and len(arrays[has_rows.index(True)]) > call.tile:

            def add_tile(index: jax.Array, carry: Any) -> Any:
                sums, changes = tile(index)
                return jax.tree.map(jnp.add, carry[0], sums), changes

            zeros = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), jax.eval_shape(tile, 0))
            (gradient, totals), changes = jax.lax.fori_loop(0, -(-call.work[0] // call.tile), add_tile, zeros)
        else:
            gradient, (totals, changes) = differentiate(params, call.state, arrays, call.work)
        # JAX's gradient for a complex weight is the conjugate of the direction of ascent.
        parts = [jnp.stack([g.real, -g.imag], -1) if jnp.iscomplexobj(g) else g for g in jax.tree.leaves(gradient)]
        flat = ravel_pytree([part.astype(self.dtype) for part in parts])[0]
        return {"gradient": flat, "count": call.work[0], "totals": totals}, changes


class Loss(Objective):
    """The user's loss, of the model in training mode."""

    def __init__(
        self, network: Network, loss: Callable[..., Any], batch: Mapping[str, Array], state: Mapping[str, np.ndarray]
    ) -> None:
        super().__init__(network, batch)
        self._loss = loss
        self.reports: list[str] = []
        arrays = [sample(array, SAMPLE_ROWS) for array in batch.values()]
        traced = jax.make_jaxpr(lambda *args: self._evaluate(*args)[0])(dict(state), arrays)
        used = dict(zip(sorted(state), dce_jaxpr(traced.jaxpr, [True])[1], strict=False))
        self._keys = [name for name in state if name.startswith(RANDOM) and name.endswith("/key") and used[name]]
        if self.has_rows:
            losses = lambda state, *arrays: self._evaluate(state, list(arrays))[0]  # noqa: E731
            given, noisy = list(batch.values()), bool(self._keys)
            require_independent_rows(losses, state, given, "The loss", noisy=noisy, derivatives=True)

    def _evaluate(self, state: Arrays, arrays: list[jax.Array]) -> tuple[jax.Array, Arrays]:
        model, changes = self._network.bind(state, True)
        result = self._loss(model, *arrays)
        loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not isinstance(metrics, Mapping) or metrics.keys() & {"loss", "step"}:
            raise PinnionError(
                "The loss's second result must be a dict of metrics, none of them named 'loss' or 'step'."
            )
        rows = next((a.shape[:1] for a, spec in zip(arrays, self.batch.values(), strict=True) if spec.rows), ())
        columns = []
        for name, value in {"loss": loss, **metrics}.items():
            check_name(name, "metric")
            if jnp.iscomplexobj(value):
                raise PinnionError(f"'{name}' is complex, and must be real. Use jnp.abs(error) ** 2.")
            if jnp.shape(value) not in (rows, (*rows, 1)):
                wanted = (
                    "one number for each row: reduce over the other axes, as in .mean(axis=-1)" if rows else "a scalar"
                )
                shape = f"{jnp.shape(value)}" + (f" for {rows[0]} rows" if rows else "")
                raise PinnionError(f"'{name}' has shape {shape}. It must be {wanted}.")
            columns.append(jnp.reshape(value, rows).astype(self.dtype))
        self.reports = ["loss", *metrics]
        return jnp.stack(columns, -1), changes()


class Pullback(Objective):
    """`predict`'s outputs times their cotangents, which follow the inputs in the batch. It changes no state."""

    def __init__(self, network: Network, inputs: Mapping[str, Array], batch: Mapping[str, Array]) -> None:
        super().__init__(network, batch)
        self._inputs = len(inputs)

    def _evaluate(self, state: Arrays, arrays: list[jax.Array]) -> tuple[jax.Array, Arrays]:
        result = self._network.evaluate(state, *arrays[: self._inputs])
        outputs = result.values() if isinstance(result, Mapping) else [result]
        varying = [output for output in outputs if output.dtype.kind in "fc"]
        products = [(output * given).real for output, given in zip(varying, arrays[self._inputs :], strict=True)]
        sums = [product.sum(range(self.has_rows, product.ndim)).astype(self.dtype) for product in products]
        return jnp.sum(jnp.stack(sums, -1), -1, keepdims=True), {}

    def gradient(self, call: StageCall) -> tuple[Arrays, Arrays]:
        sums, changes = super().gradient(call)
        return {name: sums[name] for name in ("gradient", "count")}, changes  # the total itself means nothing


def _fold(key: jax.Array, index: jax.Array) -> jax.Array:
    return jax.random.key_data(jax.random.fold_in(jax.random.wrap_key_data(key), index))
