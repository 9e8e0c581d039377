"""Initial-value problems, written in plain JAX."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pinnion.export.program.user_code import blamed
from pinnion.runtime import PinnionError
from pinnion.train._arguments import interval, numbers

from .numerals import Numerals, with_numerals
from .regions import INTERIOR, Constants, JetRegion, Jets, Scales, System, as_reals, check_points, derivative, named_by

VALUE, SLOPE = derivative((0,)), derivative((1,))


class ODE(System):
    """du/dt = f(u, t) on `span`, from `u0`, which is held exactly. A complex `u0` makes the problem complex.

    Args:
        f: plain JAX. It also gets each parameter and unknown by keyword.
        u0: a number or an array; `f` returns the same shape.
        parameters: known constants, which can change after compiling, as the state "parameters/NAME".
        unknowns: constants to be found, each with its first guess.
        observations: `(ts, values)` to fit, where `values` has shape `(len(ts), *u0.shape)`.
    """

    def __init__(
        self,
        f: Callable[..., Any],
        u0: Any,
        span: tuple[float, float],
        *,
        parameters: Mapping[str, Any] | None = None,
        unknowns: Mapping[str, Any] | None = None,
        observations: tuple[Any, Any] | None = None,
    ) -> None:
        self._f, self._u0 = f, numbers(u0, "u0")
        if not self._u0.size:
            raise PinnionError("u0 is empty. Give the initial value of at least one variable.")
        self.coordinates, self.box = ("t",), interval(span, "t")[None]
        self.axes, self.is_complex = ((0,),) * self._u0.size, np.iscomplexobj(self._u0)
        self.parameters = {str(k): numbers(v, f"The parameter {k}") for k, v in (parameters or {}).items()}
        self.unknowns = {str(k): numbers(v, f"The unknown {k}") for k, v in (unknowns or {}).items()}
        self._check_f()
        self._rates = jax.jit(jax.vmap(self._rate, (0, 0, None)))
        numerals, example = Numerals(), (np.zeros(self.outputs), self.box[0, 0], self.unknowns | self.parameters)
        rate, self.numbers = with_numerals(self._rate, example, numerals), tuple(numerals)

        def equation(xp: ModuleType, x: Any, jets: Jets, constants: Constants, data: Any) -> list[Any]:
            if xp is np:
                with jax.enable_x64():
                    return [jets[0][SLOPE] - np.asarray(self._rates(jets[0][VALUE], x[:, 0], constants))]
            return [jets[0][SLOPE] - rate(constants, jets[0][VALUE], x[0], named_by(self._f, constants))]

        here, width = (lambda xp, x: x,), self.outputs
        self.regions = [
            JetRegion(
                name=INTERIOR,
                role="equation",
                terms={"equation": width},
                box=self.box,
                data={},
                operators=(VALUE, SLOPE),
                sites=here,
                residual=equation,
            )
        ]
        self.held = [
            JetRegion(
                name="start",
                role="condition",
                terms={"start": width},
                box=self.box[:, [0, 0]],
                data={},
                operators=(VALUE,),
                sites=here,
                residual=lambda xp, x, jets, constants, data: [jets[0][VALUE]],
            )
        ]
        if observations is not None:
            points, values = self._observed(observations)
            self.regions.append(
                JetRegion(
                    name="observation",
                    role="observation",
                    terms={"observation": width},
                    box=self.box,
                    points=points,
                    data={"values": values},
                    operators=(VALUE,),
                    sites=here,
                    residual=lambda xp, x, jets, constants, data: [jets[0][VALUE] - data["values"]],
                )
            )

    def _check_f(self) -> None:
        constants = self.unknowns | self.parameters
        if both := sorted(set(self.unknowns) & set(self.parameters)):
            raise PinnionError(f"{both[0]} is both a parameter and an unknown. Make it one or the other.")
        if missed := sorted(set(constants) - set(named_by(self._f, constants))):
            raise PinnionError(f"f does not take {missed[0]}. It gets each parameter and unknown by keyword.")
        with jax.enable_x64(), blamed({}):
            rate = jax.eval_shape(lambda u, t, c: jnp.asarray(self._f(u, t, **c)), self._u0, self.box[0, 0], constants)
        if rate.shape != self._u0.shape:
            raise PinnionError(
                f"f returns shape {rate.shape}, but u0 has shape {self._u0.shape}, and the residual would broadcast. "
                "Make them the same."
            )
        if rate.dtype.kind == "c" and not self.is_complex:
            raise PinnionError("f returns complex values, but u0 is real. Give a complex u0: np.asarray(u0, complex).")

    def _observed(self, observations: Any) -> tuple[np.ndarray, np.ndarray]:
        if not isinstance(observations, tuple | list) or len(observations) != 2:
            raise PinnionError("The observations of an ODE must be a pair, (ts, values).")
        points = check_points(observations[0], "observation", self)
        values = numbers(observations[1], "The values of observation", real=not self.is_complex)
        if values.shape != (expected := (len(points), *self._u0.shape)):
            raise PinnionError(
                f"The values of observation have shape {values.shape}, but {len(points)} times and this u0 need "
                f"{expected}. Give one row for each time."
            )
        return points, self._as_outputs(values.reshape(len(points), -1))

    def _as_outputs(self, values: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(values, complex).view(float) if self.is_complex else values

    def _rate(self, outputs: jax.Array, t: jax.Array, constants: Constants) -> jax.Array:
        u = self.present(outputs)
        return as_reals(jnp.asarray(self._f(u, t, **constants)).astype(u.dtype))

    def present(self, outputs: jax.Array) -> jax.Array:
        return self._fields(outputs).reshape(*outputs.shape[:-1], *self._u0.shape)

    def _rates_near_start(self, amplitude: np.ndarray | float) -> np.ndarray:
        """At some fixed times, and states within `amplitude` of the first."""
        random = np.random.default_rng(0)
        states = self._as_outputs(self._u0.ravel()) + amplitude * random.uniform(-1, 1, (64, self.outputs))
        with jax.enable_x64():
            ts = self.regions[0].uniform(random, 64)[:, 0]
            return np.asarray(self._rates(states, ts, self.unknowns | self.parameters))

    def identity(self) -> str:
        return " ".join([str(self), *(f"{rate:.5g}" for rate in self._rates_near_start(0.1)[0])])

    def scales(self) -> Scales:
        """A variable's amplitude is how far its first rate would carry it, or its own size if that is less."""
        start, span = self._as_outputs(self._u0.ravel()), np.ptp(self.box)

        def size(outputs: np.ndarray) -> np.ndarray:
            fields = np.nan_to_num(outputs, posinf=0, neginf=0).reshape(len(outputs), self._u0.size, -1)
            return np.repeat(np.sqrt(np.mean(np.sum(fields**2, 2), 0)), 1 + self.is_complex)

        def travel(amplitude: np.ndarray) -> np.ndarray:
            return span * size(self._rates_near_start(amplitude))

        own, first = size(start[None]), travel(0 * start)
        amplitude = np.where((own > 0) & ((first == 0) | (first > own)), own, first)
        for region in self.regions[1:]:
            seen = size(region.data["values"] - start)
            amplitude = np.where(seen > 0, seen, amplitude)
        while not amplitude.all():  # those at rest are driven by the others
            driven = np.where(amplitude > 0, amplitude, travel(amplitude))
            stuck = np.array_equal(driven, amplitude)
            amplitude = np.where(driven > 0, driven, driven.max() or 1.0) if stuck else driven
        return Scales(start, amplitude, {INTERIOR: 2 * amplitude / span, "observation": amplitude})

    def __str__(self) -> str:
        low, high = self.box[0]
        lines = [f"equation: du/dt = f(u, t), u of shape {self._u0.shape}  for {low:g} <= t <= {high:g}"]
        return "\n".join(lines + [f"observation: u at {len(r.data['values'])} times" for r in self.regions[1:]])
