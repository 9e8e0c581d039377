"""A trained network, with the evidence of how good it is."""

from __future__ import annotations

import functools
import math
import os
import shutil
import statistics
import tempfile
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

from pinnion import export, runtime
from pinnion.export.for_device import build_for_device
from pinnion.export.program.stages import Program
from pinnion.runtime import Model, PinnionError
from pinnion.runtime.format.slots import OPTIMIZER
from pinnion.runtime.plot import draw
from pinnion.runtime.support.processor import allowed_cores
from pinnion.train._networks.ansatz import UNKNOWNS
from pinnion.train._optimisers.objective import POINTS
from pinnion.train._problems.regions import count

from .program import Formulation, RowFunction

Reason = Literal["converged", "stalled", "seconds", "steps", "callback"]

FIELDS = "fields"  # the entry point of a solution's model that evaluates it
HELD_OUT_POINTS = 2000

_MESSAGES = {
    "converged": "The loss fell as far as is useful.",
    "stalled": "The loss stopped improving. For a better answer, try a larger network or more points.",
    "seconds": "Time ran out before the loss stopped improving. For a better answer, raise `seconds`.",
    "steps": "It took all the steps that were asked for.",
    "callback": "The callback stopped it.",
}


class ModelBuilder:
    """Builds programs for one device, each in a folder that lasts as long as its model."""

    def __init__(self, device: str, threads: int | None) -> None:
        self._device, self._threads = device, allowed_cores() if threads is None else count(threads, "`threads`")
        self.rows = 1024 if str(device).startswith("cpu") else 16384  # in one call of an evaluator

    def load(self, program: Program) -> Model:
        folder = tempfile.mkdtemp(prefix="pinnion-")
        try:
            path = build_for_device(program, Path(folder, "solution"), self._device)
            model = runtime.load(path, device=self._device, threads=self._threads)
        except BaseException:
            shutil.rmtree(folder)
            raise
        weakref.finalize(model, shutil.rmtree, folder, ignore_errors=True)
        return model


class Solution:
    """What `train.solve` gives. Call it with one array for each coordinate, by position or by name.

    Attributes:
        reason: why training stopped: "converged", "stalled", "seconds", "steps" or "callback". `message` says more.
        compile_seconds, seconds: the time spent before the first step, and in training.
        model: the loaded training program. It can go on training, and the solution's values and losses follow it.
    """

    def __init__(
        self,
        formulation: Formulation,
        builder: ModelBuilder,
        model: Model,
        reason: Reason,
        *,
        compile_seconds: float,
        seconds: float,
    ) -> None:
        self._formulation, self._builder, self.model = formulation, builder, model
        self.reason, self.message = reason, _MESSAGES[reason]
        self.compile_seconds, self.seconds = compile_seconds, seconds
        self._evaluators: dict[Any, Model] = {(0,) * len(formulation.problem.coordinates): model}

    @property
    def steps(self) -> int:
        """How many training steps it has had."""
        return self.model.steps

    @property
    def losses(self) -> dict[str, float]:
        """The loss, and each term's mean squared dimensionless residual, at the training points."""
        return dict(zip(self.model.manifest.entries["step"].reports, self.model.call("losses").tolist(), strict=True))

    @property
    def held_out(self) -> dict[str, float]:
        """As `losses`, for each term whose points were not given, at points that training never saw."""
        model, drawn = self.model, self._formulation.drawn
        state, random = model.state, np.random.default_rng([int(model.steps), 2])
        trained = {POINTS + region.name: state[POINTS + region.name] for region in drawn}
        most, rounds = max(len(points) for name, points in state.items() if name.startswith(POINTS)), []
        try:
            for _ in range(math.ceil(HELD_OUT_POINTS / most)):
                model.set_state({POINTS + r.name: r.uniform(random, len(trained[POINTS + r.name])) for r in drawn})
                rounds.append(self.losses)
        finally:
            model.set_state(trained)
        return {term: statistics.fmean(found[term] for found in rounds) for region in drawn for term in region.terms}

    @property
    def history(self) -> dict[str, np.ndarray]:
        """The loss and each term's, at the steps under "step"."""
        return self.model.history

    @property
    def unknowns(self) -> dict[str, Any]:
        """The constants that were found, by name."""
        found = {name: self.model.state[UNKNOWNS + name] for name in self._formulation.problem.unknowns}
        return {name: value if value.ndim else value.item() for name, value in found.items()}

    def __call__(self, /, *coordinates: Any, **named: Any) -> Any:
        """The values, at arrays of one shape or single numbers. Several fields come as a dict by name."""
        return self.derivative()(*coordinates, **named)

    def derivative(self, *along: Any) -> Callable[..., Any]:
        """A derivative, to call like the solution. `along` is as for SymPy's `diff`: (x, t), or (x, 2)."""
        names, orders, last = (
            self._formulation.problem.coordinates,
            [0] * len(self._formulation.problem.coordinates),
            None,
        )
        for given in along:
            if str(given) in names:
                last = names.index(str(given))
                orders[last] += 1
            elif last is not None and str(given).isdecimal():
                orders[last], last = orders[last] + int(given) - 1, None
            else:
                raise PinnionError(f"Cannot differentiate along {given!r}. The coordinates are {', '.join(names)}.")
        return functools.partial(self._at, tuple(orders), self._formulation.fields(tuple(orders)))

    def residual(self, /, *coordinates: Any, **named: Any) -> np.ndarray:
        """The size of the equations' dimensionless residual."""
        if (residual := self._formulation.residual()) is None:
            raise PinnionError("This problem has no equation that holds throughout its domain, only at given points.")
        return self._at("residual", residual, *coordinates, **named)

    def build(
        self,
        path: str | os.PathLike[str],
        *,
        targets: Sequence[str] = ("cpu",),
        derivatives: bool = False,
        overwrite: bool = False,
    ) -> Path:
        """Compile `train.program`'s artifact, with the trained state. It evaluates, and can go on training."""
        return export.build(
            self._formulation.whole(derivatives, self.model.state), path, targets=targets, overwrite=overwrite
        )

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draw the solution, the residual and the history. Gives the Matplotlib figure, and saves it to `path`."""
        residual = (lambda x: self.residual(*x.T)) if self._formulation.residual() else None
        return draw(self.model, lambda x: self(*x.T), residual, path)

    def _at(self, key: Any, fn: RowFunction, /, *given: Any, **named: Any) -> Any:
        names = self._formulation.problem.coordinates
        if len(given) > len(names) or set(named) != set(names[len(given) :]):
            raise PinnionError(f"The solution takes one array for each coordinate: ({', '.join(names)}).")
        columns = [np.asarray(column) for column in (*given, *(named[name] for name in names[len(given) :]))]
        if len({column.shape for column in columns} - {()}) > 1:
            shapes = ", ".join(f"{name} is {column.shape}" for name, column in zip(names, columns, strict=True))
            raise PinnionError(f"The coordinates must have the same shape, or be single numbers, but {shapes}.")
        x = np.stack(np.broadcast_arrays(*columns), -1)
        n, rows, model = math.prod(x.shape[:-1]), self._builder.rows, self._evaluator(key, fn)
        tiles = np.resize(x, (max(math.ceil(n / rows), 1), rows, len(names)))
        return jax.tree.map(
            lambda *parts: np.concatenate(parts)[:n].reshape(x.shape[:-1] + parts[0].shape[1:]),
            *(model.call(FIELDS, tile) for tile in tiles),
        )

    def _evaluator(self, key: Any, fn: RowFunction) -> Model:
        """A derivative is compiled when it is first wanted, so that none delays training."""
        if self._evaluators.get(key) is not self.model:
            formulation = self._formulation
            state = {
                k: v for k, v in self.model.state.items() if k in formulation.state and not k.startswith(OPTIMIZER)
            }
            if key not in self._evaluators:
                entries = formulation.entry(FIELDS, fn, self._builder.rows)
                self._evaluators[key] = self._builder.load(formulation.program(entries, state))
            self._evaluators[key].set_state(state)
        return self._evaluators[key]

    def __repr__(self) -> str:
        losses, fresh = self.losses, self.held_out
        width = max(map(len, losses))
        lines = [f"Solution after {self.steps} steps in {self.seconds:.1f} s. {self.message}"]
        for name, loss in losses.items():
            held_out = f"  (held out: {fresh[name]:.1e})" if name in fresh else ""
            lines.append(f"  {name:{width}}  {loss:.1e}{held_out}")
        return "\n".join(lines + [f"  {name} = {value}" for name, value in self.unknowns.items()])
