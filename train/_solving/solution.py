"""A trained network, with the evidence of how good it is."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import sympy as sp

from pinnion import export
from pinnion.runtime import Model, PinnionError
from pinnion.runtime.format.history import unpack
from pinnion.runtime.format.manifest import HISTORY, STEP
from pinnion.runtime.format.slots import OPTIMIZER, is_under
from pinnion.runtime.format.verdict import VERDICT, verdict
from pinnion.runtime.plot import AtPoints, draw
from pinnion.train._networks.ansatz import BOX, UNKNOWNS
from pinnion.train._optimisers.objective import packed
from pinnion.train._problems.domain import On
from pinnion.train._problems.problem import Problem
from pinnion.train._problems.quadrature import integrand, quadrature
from pinnion.train._problems.regions import NORMALS
from pinnion.train._problems.slicing import holding, with_slices

from .advice import doubt
from .attempt import FIELDS, Attempt, State
from .budget import Budget
from .program import Programs, RowFunction
from .slabs import Slabs
from .writing import write

_MESSAGES = {
    "converged": "The loss fell as far as is useful.",
    "stalled": "The loss stopped improving. For a better answer, try a larger network or more points.",
    "seconds": "Time ran out before the loss stopped improving. For a better answer, raise `seconds`.",
    "steps": "It took all the steps that were asked for.",
    "callback": "The callback stopped it.",
}


class Solution:
    """What `train.solve` gives. Call it with one array for each coordinate, by position or by name.

    Attributes:
        reason: why training stopped: "converged", "stalled", "seconds", "steps", "callback" or "blowup". `message` says
            more.
        tried: the remedies that `solve` tried after its first attempt.
        seconds, compile_seconds: the time spent in training, and the rest, which is mostly compiling.
    """

    def __init__(self, attempt: Attempt, budget: Budget, limit: float, elapsed: float) -> None:
        assert attempt.reason is not None
        trainer, formulation = attempt.trainer, attempt.trainer.formulation
        self._attempt, self._limit, self._builder = attempt, limit, trainer.builder
        self.reason, self.message = attempt.reason, attempt.shortfall or _MESSAGES[attempt.reason]
        self.tried, self.compile_seconds, self.seconds = tuple(budget.tried), elapsed - budget.seconds, budget.seconds
        self._record = budget.record(1 + len(formulation.problem.terms), trainer.untrained[HISTORY].dtype)
        self._formulation: Programs = formulation
        self._model: Model | None = None
        self._evaluators: dict[Any, Model] = {}
        if trainer.marching:
            self._formulation = Slabs(formulation, trainer.marching, attempt.slabs)
        else:
            self._model = self._evaluators[(0,) * len(formulation.problem.coordinates)] = trainer.model
            self._model.set_state(attempt.slabs[0] | (self._record if budget.tried else {}))
        self._judged = self._state

    @property
    def model(self) -> Model:
        """The loaded training program. It can go on training, and the solution's values, losses and error follow it."""
        if self._model is None:
            model = self._builder.load(self._formulation.program(self._formulation.training()))
            model.set_state(self._record)
            self._model = model
        return self._model

    @property
    def error(self) -> float:
        """An estimate of the worst field's relative L2 error. It is inf where it cannot be estimated."""
        return self._now().error

    @property
    def success(self) -> bool:
        """Whether `error` is within the tolerance, or 1e-3 if there was none. `solve` warns where it is not."""
        return bool(self.error <= self._limit)

    @property
    def slabs(self) -> np.ndarray | None:
        """The times at which its slabs start, and then that at which the last ends. None if it did not march."""
        if (marching := self._attempt.trainer.marching) is None:
            return None
        ends = self._state[BOX][:, marching.axis]
        return np.append(ends[:, 0], ends[-1, 1])

    @property
    def steps(self) -> int:
        """How many training steps it has had, in all attempts."""
        return int(self._state[STEP])

    @property
    def losses(self) -> dict[str, float]:
        """The loss, and each term's mean squared dimensionless residual, at the training points."""
        return self._attempt.trainer.losses(self._slab_states())

    @property
    def held_out(self) -> dict[str, float]:
        """As `losses`, for each term whose points were not given, at points that training never saw."""
        return self._attempt.trainer.held_out(self._slab_states())

    @property
    def history(self) -> dict[str, np.ndarray]:
        """The loss and each term's, at the steps under "step"."""
        return unpack(self._state[HISTORY], self.steps, ("loss", *self._formulation.problem.terms))

    @property
    def unknowns(self) -> dict[str, Any]:
        """The constants that were found, by name."""
        return {name: _plain(self._state[UNKNOWNS + name]) for name in self._formulation.problem.unknowns}

    @property
    def standard_errors(self) -> dict[str, Any]:
        """Those of the `unknowns`: from the observations' misfit, and from what training has left undone."""
        found, unknowns = self._now().estimate.standard_errors, self._formulation.problem.unknowns
        return {name: _plain(found.get(name, np.full(guess.shape, np.inf))) for name, guess in unknowns.items()}

    @property
    def _state(self) -> State:
        return self._formulation.state | self._record if self._model is None else self._model.state

    def _slab_states(self) -> list[State]:
        return self._formulation.unstacked(self._state) if isinstance(self._formulation, Slabs) else [self._state]

    def _now(self) -> Attempt:
        """Its attempt, judged again if the model has moved on."""
        state = self._state
        if not all(np.array_equal(array, self._judged[name], equal_nan=True) for name, array in state.items()):
            slabs = self._slab_states()
            self._attempt = dataclasses.replace(
                self._attempt, slabs=slabs, estimate=self._attempt.trainer.estimator(slabs)
            )
            self._judged = state
        return self._attempt

    def _doubt(self) -> str:
        return doubt(self._now(), self._limit)

    def _remedies(self) -> str:
        return f" It tried {', then '.join(self.tried)}." if self.tried else ""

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

    def integrate(self, expression: Any, on: str | None = None, *, where: Any = None, **held: float) -> Any:
        """The integral of a SymPy `expression` in the fields, such as a flux, over the domain or a part of it.

        Args:
            expression: a list of them gives an array.
            on: the name of a boundary, or of a mesh's region. With none, an expression that holds `train.normal` is
                integrated over the whole boundary.
            where: a condition that narrows it, as in `train.On`.
            held: coordinates that are not integrated over, each with its value: `t=0.5`.
        """
        problem = self._formulation.problem
        if not isinstance(problem, Problem):
            raise PinnionError("An ODE's solution has no SymPy fields. Give its values to scipy.integrate.quad_vec.")
        if isinstance(expression, list | tuple | sp.MatrixBase):
            return np.array([self.integrate(each, on, where=where, **held) for each in expression])
        region, part = integrand(problem, On(on, expression, where=where))
        boxes = [*(r.box for r in problem.regions), *(state.get(BOX, problem.box) for state in self._slab_states())]
        x, weights, normals = quadrature(part, holding(problem, problem.box, held), np.hstack(boxes))
        key, fn = ("integrand", expression), self._formulation.unscaled(region)
        real, imaginary = weights @ self._evaluate(key, fn, packed(x, {NORMALS: normals}))[:, :2]
        return complex(real, imaginary) if imaginary or problem.is_complex else float(real)

    def build(
        self,
        path: str | os.PathLike[str],
        *,
        targets: Sequence[str] = ("cpu",),
        derivatives: bool = False,
        overwrite: bool = False,
    ) -> Path:
        """Compile `train.program`'s artifact, with the trained state. It evaluates, and can go on training."""
        program = self._formulation.whole(derivatives, state := self._state)
        metadata = {**program.metadata, VERDICT: verdict(self.error, self._doubt(), state)}
        return export.build(dataclasses.replace(program, metadata=metadata), path, targets=targets, overwrite=overwrite)

    def plot(self, path: str | os.PathLike[str] | None = None, **held: float) -> Any:
        """Draw the solution, the residual and the history. Gives the Matplotlib figure, and saves it to `path`.

        Args:
            held: coordinates that are not drawn, each with its value: `z=0.2, t=1`.
        """
        metadata = with_slices(self._formulation.problem, self._formulation.program({}).metadata, held)
        metadata[VERDICT] = verdict(self.error, self._doubt(), self._state)
        return draw(metadata, self._state, self.history, *self._anywhere(), path)

    def write(self, path: str | os.PathLike[str], **held: float) -> Path:
        """Write the fields and the residual, on cells that fill the domain, as a .vtu or .vtk file for ParaView.

        Args:
            held: the value of each coordinate beyond the shape's, or beyond three of a box: `t=0.5`.
        """
        box = np.array(self._formulation.program({}).metadata["domain"])
        return write(self._formulation.problem, box, *self._anywhere(), path, held)

    def _anywhere(self) -> tuple[AtPoints, AtPoints | None]:
        """The fields, and the residual if there is one, with no warning of points outside the domain."""
        key, residual = (0,) * len(self._formulation.problem.coordinates), self._formulation.residual()
        fields = functools.partial(self._evaluate, key, self._formulation.fields(key))
        return fields, functools.partial(self._evaluate, "residual", residual) if residual else None

    def _at(self, key: Any, fn: RowFunction, /, *given: Any, **named: Any) -> Any:
        names = self._formulation.problem.coordinates
        if len(given) > len(names) or set(named) != set(names[len(given) :]):
            raise PinnionError(f"The solution takes one array for each coordinate: ({', '.join(names)}).")
        columns = [np.asarray(column) for column in (*given, *(named[name] for name in names[len(given) :]))]
        if len({column.shape for column in columns} - {()}) > 1:
            shapes = ", ".join(f"{name} is {column.shape}" for name, column in zip(names, columns, strict=True))
            raise PinnionError(f"The coordinates must have the same shape, or be single numbers, but {shapes}.")
        found = self._evaluate(key, fn, x := np.stack(np.broadcast_arrays(*columns), -1))
        self._warn_outside(x.reshape(-1, len(names)))
        return found

    def _warn_outside(self, x: np.ndarray) -> None:
        problem, periodic = self._formulation.problem, self._attempt.trainer.formulation.ansatz.network.periodic
        x = x[np.isfinite(x).all(1)]
        wrapped = np.where(np.isin(np.arange(x.shape[1]), periodic), problem.box[:, 0], x)
        if len(outside := x[~problem.values().holds(wrapped)]):
            place = ", ".join(
                f"{name} = {value:g}" for name, value in zip(problem.coordinates, outside[0], strict=True)
            )
            warnings.warn(
                f"{len(outside):,} of the {len(x):,} points are outside the domain, the first at {place}. The network "
                "has values there, but they mean nothing.",
                stacklevel=3,
            )

    def _evaluate(self, key: Any, fn: RowFunction, x: np.ndarray) -> Any:
        n, rows, model = math.prod(x.shape[:-1]), self._builder.rows, self._evaluator(key, fn, x.shape[-1])
        tiles = np.resize(x, (max(math.ceil(n / rows), 1), rows, x.shape[-1]))
        return jax.tree.map(
            lambda *parts: np.concatenate(parts)[:n].reshape(x.shape[:-1] + parts[0].shape[1:]),
            *(model.call(FIELDS, tile) for tile in tiles),
        )

    def _evaluator(self, key: Any, fn: RowFunction, columns: int) -> Model:
        """A derivative is compiled when it is first wanted, so that none delays training."""
        if self._model is None or self._evaluators.get(key) is not self._model:
            formulation = self._formulation
            state = {k: v for k, v in self._state.items() if k in formulation.state and not is_under(k, OPTIMIZER)}
            if key not in self._evaluators:
                entries = formulation.entry(FIELDS, fn, self._builder.rows, columns)
                self._evaluators[key] = self._builder.load(formulation.program(entries, state))
            self._evaluators[key].set_state(state)
        return self._evaluators[key]

    def __repr__(self) -> str:
        losses, fresh, spreads = self.losses, self.held_out, self.standard_errors
        width, slabs = max(map(len, losses)), "" if self.slabs is None else f", in {len(self.slabs) - 1} slabs"
        lines = [f"Solution after {self.steps} steps in {self.seconds:.1f} s{slabs}. {self.message}{self._remedies()}"]
        lines.append(f"  {'error':{width}}  {self.error:.1e}  (estimated, relative L2)")
        for name, loss in losses.items():
            held_out = f"  (held out: {fresh[name]:.1e})" if name in fresh else ""
            lines.append(f"  {name:{width}}  {loss:.1e}{held_out}")
        for name, value in self.unknowns.items():
            lines.append(
                f"  {name} = {value} ± {np.array2string(np.array(spreads[name]), formatter={'all': '{:.1e}'.format})}"
            )
        return "\n".join(lines + ([] if self.success else [self._doubt()]))


def _plain(value: np.ndarray) -> Any:
    return value if value.ndim else value.item()
