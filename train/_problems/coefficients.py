"""Known functions in SymPy equations: tabulated data, and those that come with an implementation."""

from __future__ import annotations

import functools
import itertools
import warnings
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import sympy as sp
from scipy.interpolate import make_interp_spline
from sympy.utilities.lambdify import implemented_function

from pinnion.runtime import PinnionError
from pinnion.train._arguments import numbers

_serial = itertools.count()


class Table:
    """Tabulated data as a SymPy function: `Table(grid, values)(x)` is the cubic spline through them.

    Args:
        grid: increasing places; or for several arguments, a list with such places for each. Beyond the grid, a table
            keeps the value at its edge.
        values: real, with an axis for each argument.
    """

    def __init__(self, grid: Any, values: Any) -> None:
        weights = numbers(values, "The values of a Table", real=True)
        several = isinstance(grid, list | tuple) and any(np.ndim(axis) for axis in grid)
        self._grid = [numbers(axis, "The grid of a Table", real=True) for axis in (grid if several else [grid])]
        if (shapes := [axis.shape for axis in self._grid]) != [(size,) for size in weights.shape]:
            raise PinnionError(
                f"A Table has values of shape {weights.shape}, but a grid of {' by '.join(map(str, shapes))}. "
                "Give a 1-D array of places for each axis of the values."
            )
        if any(len(axis) < 2 or (np.diff(axis) <= 0).any() for axis in self._grid):
            raise PinnionError("The grid of a Table must increase, through two places or more. Sort it and its values.")
        # The name is printed, so it carries the data into a problem's identity.
        name = f"table_{zlib.crc32(np.concatenate([*self._grid, weights.ravel()]).tobytes()):08x}"
        splines = []
        for at, axis in enumerate(self._grid):
            splines.append(make_interp_spline(axis, weights, min(3, len(axis) - 1), axis=at))
            weights = np.moveaxis(splines[-1].c, 0, at)

        def interpolate(*place: jax.Array) -> jax.Array:
            rows, bases = zip(*(_basis(s.t, s.k, x) for s, x in zip(splines, place, strict=True)), strict=True)
            near = jnp.asarray(weights, place[0].dtype)[jnp.ix_(*rows)]
            return functools.reduce(lambda near, basis: jnp.sum(near * basis, -1), bases[::-1], near)

        def implementation(*place: Any) -> Any:
            if all(isinstance(x, jax.Array) for x in place):
                return interpolate(*place)
            # SymPy evaluates with its own numbers, and takes the TypeError of a symbol to mean "not yet".
            arrays = [np.asarray(x, float) for x in place]
            with jax.enable_x64(), jax.ensure_compile_time_eval():
                return np.asarray(jnp.vectorize(interpolate)(*arrays))[()]

        self._function = implemented_function(name, implementation)
        self._function.grid = self._grid

    def __call__(self, *arguments: Any) -> sp.Expr:
        """Its value at expressions of coordinates, constants or fields: one for each axis."""
        if len(arguments) != len(self._grid):
            raise PinnionError(f"This Table takes an argument for each of its {len(self._grid)} axes: not {arguments}.")
        return self._function(*arguments)


def _basis(knots: np.ndarray, degree: int, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Which B-splines are not zero at `x`, and their values, by Cox and de Boor's recursion."""
    t = jnp.asarray(knots, x.dtype)
    x = jnp.where(x < t[0], t[0], jnp.where(x > t[-1], t[-1], x))  # `clip` would halve the slope at an end
    first = jnp.searchsorted(t[degree + 1 : -degree - 1], x, side="right", method="scan_unrolled")
    near, values = t[first + np.arange(1, 2 * degree + 1, dtype=np.int32)], [jnp.ones_like(x)]
    for order in range(1, degree + 1):
        low, high = near[degree - order : degree], near[degree : degree + order]
        rising = [value * (x - a) / (b - a) for value, a, b in zip(values, low, high, strict=True)]
        values = [value - up + before for value, up, before in zip(values, rising, [0, *rising], strict=False)]
        values.append(rising[-1])
    return first + np.arange(degree + 1, dtype=np.int32), jnp.stack(values)


def warn_beyond_grid(use: Any, coordinates: Sequence[str], box: np.ndarray) -> None:
    """If `use` is a table of a coordinate whose interval it does not cover."""
    for argument, axis in zip(use.args, getattr(use.func, "grid", ()), strict=False):
        if str(argument) in coordinates:
            low, high = box[coordinates.index(str(argument))]
            if max(axis[0] - low, high - axis[-1]) > 1e-6 * (high - low):
                warnings.warn(
                    f"{use} is tabulated from {axis[0]:g} to {axis[-1]:g}, but {argument} runs from {low:g} to "
                    f"{high:g}. Beyond its grid it keeps the value at the edge.",
                    stacklevel=2,
                )


class Known(sp.Function):
    """A real function that JAX evaluates and differentiates."""

    is_real, is_number = True, False
    scalar: Callable[..., jax.Array]
    evaluate: Callable[..., jax.Array]

    def fdiff(self, argindex: int = 1) -> sp.Expr:
        return _slope(self.func, argindex - 1)(*self.args)


@functools.lru_cache
def known(function: Any, arguments: int) -> Any:
    """The `Known` function for one of SymPy's `implemented_function`s."""
    try:
        with jax.enable_x64():
            found = jax.eval_shape(lambda *x: jnp.asarray(function._imp_(*x)), *np.zeros(arguments))
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        raise PinnionError(
            f"The implementation of {function} does not run under jax.jit ({type(error).__name__}: {first_line}). "
            "Write it with jax.numpy, or give its values as train.Table(grid, values)."
        ) from error
    if found.shape or found.dtype.kind == "c":
        raise PinnionError(
            f"The implementation of {function} gives {found.dtype}{list(found.shape)} at a point, but must give "
            "one real number. Make a function for each part."
        )
    return _known(function._imp_)


def _known(fn: Callable[..., Any]) -> Any:
    def scalar(*place: jax.Array) -> jax.Array:
        if (dtype := jnp.result_type(float, *place)).kind == "c":
            raise PinnionError("A table or an implemented function takes real arguments. Use sp.re, sp.im or sp.Abs.")
        return jnp.asarray(fn(*(jnp.asarray(x, dtype) for x in place)), dtype)

    metaclass: Any = type(Known)
    methods = {"scalar": staticmethod(scalar), "evaluate": staticmethod(jax.jit(jnp.vectorize(scalar)))}
    return metaclass(f"known_{next(_serial)}", (Known,), methods)


@functools.lru_cache
def _slope(function: Any, argument: int) -> Any:
    return _known(jax.jacfwd(function.scalar, argument))
