"""Programs that train a model on the caller's batches."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jax.interpreters.partial_eval import dce_jaxpr

from pinnion.export._trace.samples import sample
from pinnion.export.independence import require_independent_rows
from pinnion.export.program.entries import row_entries
from pinnion.export.program.inputs import SAMPLE_ROWS, check_name, conformed, declared
from pinnion.export.program.models import Network, adapt
from pinnion.export.program.stages import LOSSES, Arrays, Entry, Program, Stage, StageCall, is_wide
from pinnion.export.program.trees import NamedTree
from pinnion.export.program.user_code import blamed
from pinnion.runtime import PinnionError
from pinnion.runtime.format.manifest import Array, to_stored
from pinnion.runtime.format.slots import RANDOM


def training(
    model: Any,
    loss: Callable[..., Any],
    optimizer: optax.GradientTransformation,
    inputs: Mapping[str, Array],
    labels: Mapping[str, Array],
    *,
    variables: Any = None,
    examples: Mapping[str, Any] | None = None,
) -> Program:
    """A program with `predict`, `step`, and the step's two halves, `gradient` and `apply`.

    `loss(model, *inputs, *labels)` returns one loss for each row of `rows` inputs, or a scalar for `fixed` ones; or
    `(loss, metrics)`, with a dict of metrics of that same shape. It gets the model in training mode. `examples`
    are as in `inference`, and may hold labels too.
    """
    inputs, labels = declared(inputs), declared(labels, "labels")
    if both := inputs.keys() & labels.keys():
        raise PinnionError(f"'{min(both)}' names both an input and a label. Rename one.")
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise PinnionError(
            f"The optimizer must be an Optax transformation such as optax.adam(1e-3), not {optimizer!r}."
        )
    batch = inputs | labels
    examples = conformed(examples, batch)
    network = adapt(model, variables, batch)
    if not network.params.names:
        raise PinnionError("The model has no weights to train. Give a function its weights as `variables`.")
    state = network.state | network.random_state()
    with jax.enable_x64(is_wide(batch, state)), blamed(batch):
        objective = _Objective(network, loss, batch, state)
        update = _Update(network.params, optimizer, objective)
    entries = row_entries(network.evaluate, inputs, False, state) | update.entries(batch)
    return Program(state | update.tree.initial, entries, examples=examples)


class _Objective:
    """The user's loss, summed over a tile, with its gradient."""

    def __init__(
        self, network: Network, loss: Callable[..., Any], batch: Mapping[str, Array], state: Mapping[str, np.ndarray]
    ) -> None:
        self._network, self._loss, self._batch = network, loss, batch
        self.has_rows = any(array.rows for array in batch.values())
        self.dtype = np.result_type(*(weights.real.dtype for weights in network.params.initial.values()))
        if self.dtype.kind != "f" or any(weights.dtype.kind not in "fc" for weights in network.params.initial.values()):
            raise PinnionError("Only real or complex weights can be trained. Keep integers out of the parameters.")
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
        """The loss and the metrics along a last axis, and the state that the model changed."""
        model, changes = self._network.bind(state, True)
        result = self._loss(model, *arrays)
        loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not isinstance(metrics, Mapping) or metrics.keys() & {"loss", "step"}:
            raise PinnionError(
                "The loss's second result must be a dict of metrics, none of them named 'loss' or 'step'."
            )
        rows = next((a.shape[:1] for a, spec in zip(arrays, self._batch.values(), strict=True) if spec.rows), ())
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

    def totals(
        self, params: Any, state: Arrays, arrays: list[jax.Array], work: jax.Array
    ) -> tuple[jax.Array, tuple[jax.Array, Arrays]]:
        """The loss summed over `work[0]` rows, counted from `work[1]`; then every report's sum, and the changes."""
        state = {**state, **self._network.params.flatten(params)}
        count, first = work
        if not self.has_rows:  # each rank draws its own noise, and the first draws that of plain Flax
            keys = {name: jnp.where(first == 0, state[name], _fold(state[name], first)) for name in self._keys}
            totals, changes = self._evaluate(state | keys, arrays)
        else:
            has_rows = [array.rows for array in self._batch.values()]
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
        params, arrays = self._network.params.unflatten(call.state), [call.inputs[name] for name in self._batch]
        has_rows = [array.rows for array in self._batch.values()]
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


def _fold(key: jax.Array, index: jax.Array) -> jax.Array:
    return jax.random.key_data(jax.random.fold_in(jax.random.wrap_key_data(key), index))


class _Update:
    """The optimiser's half of the step."""

    def __init__(self, params: NamedTree, optimizer: optax.GradientTransformation, objective: _Objective) -> None:
        self._params, self._objective = params, objective
        self._optimizer = optax.with_extra_args_support(optimizer)
        initial = params.unflatten(jax.tree.map(jnp.asarray, params.initial))
        start = optimizer.init(initial)
        self.tree = NamedTree(start, "optimizer")

        def accepts(**extra: Any) -> bool:
            try:
                jax.eval_shape(lambda: self._optimizer.update(initial, start, initial, **extra))
            except TypeError:
                return False
            return True

        self._needs_value = not accepts()  # as reduce_on_plateau does
        self._searches = self._needs_value and not accepts(value=jnp.ones((), objective.dtype))  # as L-BFGS does
        if self._searches and objective.has_rows:
            raise PinnionError(
                "This optimiser searches along a line, so it needs the whole batch in one call. "
                "Declare the inputs with export.fixed(batch_size, ...), and return a scalar loss."
            )

    def entries(self, batch: Mapping[str, Array]) -> dict[str, Entry]:
        objective = self._objective

        def step(call: StageCall) -> tuple[Arrays, Arrays]:
            losses = call.values["totals"] / call.values["count"].astype(objective.dtype)
            return {LOSSES: losses}, self._update(call.state, call.values, value=losses[0])

        def apply(call: StageCall) -> tuple[Arrays, Arrays]:
            return {LOSSES: jnp.zeros(0, objective.dtype)}, self._update(call.state, call.inputs)

        def search(call: StageCall) -> tuple[Arrays, Arrays]:
            call.work = jnp.array([1, 0], jnp.int32)
            sums, changes = objective.gradient(call)
            arrays = [call.inputs[name] for name in batch]
            value_fn = lambda params: objective.totals(params, call.state, arrays, call.work)[0]  # noqa: E731
            update = self._update(call.state, sums, value=sums["totals"][0], value_fn=value_fn)
            return {LOSSES: sums["totals"]}, {**changes, **update}

        if self._searches:
            return {"step": Entry(batch, [Stage("step", search)], "report", reports=objective.reports)}
        gradient = Stage("gradient", objective.gradient, "sum")
        entries = {"step": Entry(batch, [gradient, Stage("update", step)], "report", reports=objective.reports)}
        if not self._needs_value:
            size = sum(weights.size * (1 + np.iscomplexobj(weights)) for weights in self._params.initial.values())
            halves = {"gradient": Array((size,), objective.dtype.name), "count": Array((), "int32")}
            entries["gradient"] = Entry(batch, [gradient], "tuple", outputs=list(halves))
            entries["apply"] = Entry(halves, [Stage("apply", apply)], "report")
        return entries

    def _update(self, state: Arrays, sums: Arrays, **extra: Any) -> Arrays:
        dtype, initial = self._objective.dtype, self._params.initial
        _, unravel = ravel_pytree([jnp.zeros(to_stored(weights).shape, dtype) for weights in initial.values()])
        leaves = {
            name: (jax.lax.complex(part[..., 0], part[..., 1]) if np.iscomplexobj(like) else part).astype(like.dtype)
            for (name, like), part in zip(
                initial.items(), unravel(sums["gradient"] / sums["count"].astype(dtype)), strict=True
            )
        }
        gradient, params = self._params.unflatten(leaves), self._params.unflatten(state)
        if "value_fn" in extra:
            extra["grad"] = gradient
        updates, after = self._optimizer.update(gradient, self.tree.unflatten(state), params, **extra)
        return self._params.flatten(optax.apply_updates(params, updates)) | self.tree.flatten(after)
