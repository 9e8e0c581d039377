"""Programs that train a model on the caller's batches."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from pinnion.export.independence import require_independent_rows
from pinnion.export.program.entries import has_large_jacobian, row_entries
from pinnion.export.program.inputs import conformed, declared
from pinnion.export.program.models import adapt
from pinnion.export.program.stages import LOSSES, Arrays, Entry, Program, Stage, StageCall, is_wide
from pinnion.export.program.trees import NamedTree
from pinnion.export.program.user_code import blamed
from pinnion.runtime import PinnionError
from pinnion.runtime.format.manifest import Array, to_stored

from .objectives import Loss, Pullback, gradient_dtype


def training(
    model: Any,
    loss: Callable[..., Any] | None,
    optimizer: optax.GradientTransformation,
    inputs: Mapping[str, Array],
    labels: Mapping[str, Array] | None = None,
    *,
    variables: Any = None,
    derivatives: bool = False,
    examples: Mapping[str, Any] | None = None,
) -> Program:
    """A program with `predict`, `step`, and the step's two halves, `gradient` and `apply`.

    `loss(model, *inputs, *labels)` returns one loss for each row of `rows` inputs, or a scalar for `fixed` ones; or
    `(loss, metrics)`, with a dict of metrics of that same shape. It gets the model in training mode. `examples`
    are as in `inference`, and may hold labels too.

    `derivatives` adds `jvp`, `vjp`, `jacobian` unless it would be large, and `backward`: the weights' gradient for
    cotangents of `predict`'s outputs, which `apply` takes. `loss` may then be None, for no `step` or `gradient`.
    """
    inputs, labels = declared(inputs), declared({} if labels is None else labels, "labels")
    if both := inputs.keys() & labels.keys():
        raise PinnionError(f"'{min(both)}' names both an input and a label. Rename one.")
    if loss is None and not derivatives:
        raise PinnionError("With no loss, nothing gives a gradient. Give a loss, or derivatives=True for backward.")
    if loss is None and labels:
        raise PinnionError(f"Only a loss takes labels ({', '.join(labels)}). Give a loss, or leave them out.")
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise PinnionError(
            f"The optimizer must be an Optax transformation such as optax.adam(1e-3), not {optimizer!r}."
        )
    batch = inputs | labels
    if any(array.extents for array in batch.values()):
        raise PinnionError(
            "export.training takes no export.grid input. Train on patches of one size, declared with export.rows or "
            "export.fixed, and give the weights to the grid's artifact with set_state."
        )
    examples = conformed(examples, batch)
    network = adapt(model, variables, batch)
    if not network.params.names:
        raise PinnionError("The model has no weights to train. Give a function its weights as `variables`.")
    state = network.state | network.random_state()
    with jax.enable_x64(is_wide(batch, state)), blamed(batch):
        objective = None if loss is None else Loss(network, loss, batch, state)
        update = _Update(network.params, optimizer)
        updates = update.entries(objective)
    entries = row_entries(network.evaluate, inputs, derivatives, state) | updates
    if derivatives:
        pullback = Pullback(network, inputs, entries["vjp"].inputs)
        if has_large_jacobian(entries):
            del entries["jacobian"]
        if pullback.has_rows:
            with jax.enable_x64(is_wide(batch, state)), blamed(inputs):
                require_independent_rows(network.evaluate, state, list(inputs.values()), "The model", derivatives=True)
        entries["backward"] = Entry(pullback.batch, [Stage("backward", pullback.gradient, "sum")], "tuple")
    return Program(state | update.tree.initial, entries, examples=examples)


class _Update:
    """The optimiser's half of the step."""

    def __init__(self, params: NamedTree, optimizer: optax.GradientTransformation) -> None:
        self._params, self._dtype = params, gradient_dtype(params.initial)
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
        self._searches = self._needs_value and not accepts(value=jnp.ones((), self._dtype))  # as L-BFGS does

    def entries(self, loss: Loss | None) -> dict[str, Entry]:
        if loss is None and self._needs_value:
            raise PinnionError(
                "This optimiser needs the loss's value, and `apply` has only a gradient. "
                "Give a loss, or use one that does not, such as optax.adam."
            )
        entries = {} if loss is None else {"step": self._step(loss)}
        if self._needs_value:
            return entries

        def apply(call: StageCall) -> tuple[Arrays, Arrays]:
            return {LOSSES: jnp.zeros(0, self._dtype)}, self._update(call.state, call.inputs)

        size = sum(weights.size * (1 + np.iscomplexobj(weights)) for weights in self._params.initial.values())
        halves = {"gradient": Array((size,), self._dtype.name), "count": Array((), "int32")}
        if loss is not None:
            entries["gradient"] = Entry(loss.batch, entries["step"].stages[:1], "tuple", outputs=list(halves))
        return entries | {"apply": Entry(halves, [Stage("apply", apply)], "report")}

    def _step(self, loss: Loss) -> Entry:
        def step(call: StageCall) -> tuple[Arrays, Arrays]:
            losses = call.values["totals"] / call.values["count"].astype(self._dtype)
            return {LOSSES: losses}, self._update(call.state, call.values, value=losses[0])

        def search(call: StageCall) -> tuple[Arrays, Arrays]:
            call.work = jnp.array([1, 0], jnp.int32)
            sums, changes = loss.gradient(call)
            arrays = [call.inputs[name] for name in loss.batch]
            value_fn = lambda params: loss.totals(params, call.state, arrays, call.work)[0]  # noqa: E731
            update = self._update(call.state, sums, value=sums["totals"][0], value_fn=value_fn)
            return {LOSSES: sums["totals"]}, {**changes, **update}

        if self._searches and loss.has_rows:
            raise PinnionError(
                "This optimiser searches along a line, so it needs the whole batch in one call. "
                "Declare the inputs with export.fixed(batch_size, ...), and return a scalar loss."
            )
        halves = [Stage("gradient", loss.gradient, "sum"), Stage("update", step)]
        return Entry(loss.batch, [Stage("step", search)] if self._searches else halves, "report", reports=loss.reports)

    def _update(self, state: Arrays, sums: Arrays, **extra: Any) -> Arrays:
        dtype, initial = self._dtype, self._params.initial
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
