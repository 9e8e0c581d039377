"""Known functions in SymPy equations: tabulated data, and those that come with an implementation."""

from __future__ import annotations

import functools
import itertools
import warnings
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import sympy as sp
from sympy.core.function import AppliedUndef
from sympy.utilities.lambdify import implemented_function

from pinnion.runtime import PinnionError
from pinnion.train._arguments import numbers
from pinnion.train._geometry.shapes import Shape

_serial = itertools.count()


class Table:
    """Tabulated data as a SymPy function: `Table(grid, values)(x)` passes through them, with two smooth derivatives.

    Its values can change after compiling, as the state "parameters/NAME".

    Args:
        grid: increasing places; or for several arguments, a list with such places for each. Beyond the grid, a table
            keeps the value at its edge.
        values: real, with an axis for each argument.
        name: by default "table"; or for several in a problem, "table_1" and so on, in the order that they were made.
    """

    def __init__(self, grid: Any, values: Any, *, name: str | None = None) -> None:
        self._values, self._name = numbers(values, "The values of a Table", real=True), name
        several = isinstance(grid, list | tuple) and any(np.ndim(axis) for axis in grid)
        self._grid = [numbers(axis, "The grid of a Table", real=True) for axis in (grid if several else [grid])]
        if (shapes := [axis.shape for axis in self._grid]) != [(size,) for size in self._values.shape]:
            raise PinnionError(
                f"A Table has values of shape {self._values.shape}, but a grid of {' by '.join(map(str, shapes))}. "
                "Give a 1-D array of places for each axis of the values."
            )
        if any(len(axis) < 2 or (np.diff(axis) <= 0).any() for axis in self._grid):
            raise PinnionError("The grid of a Table must increase, through two places or more. Sort it and its values.")

        def implementation(*place: Any) -> Any:
            # SymPy evaluates with its own numbers, and takes the TypeError of a symbol to mean "not yet".
            arrays = [np.asarray(x, float) for x in place]
            with jax.enable_x64(), jax.ensure_compile_time_eval():
                return np.asarray(self._known.evaluate(self._values, *arrays))[()]

        # The name is printed, so it carries the data into a problem's identity.
        checksum = zlib.crc32(np.concatenate([*self._grid, self._values.ravel()]).tobytes())
        self._known, self._serial = _known(self._interpolate, arrays=1), next(_serial)
        self._function = implemented_function(f"{name or 'table'}_{checksum:08x}", implementation)
        self._function.table = self

    def __call__(self, *arguments: Any) -> sp.Expr:
        """Its value at expressions of coordinates, constants or fields: one for each axis."""
        if len(arguments) != len(self._grid):
            raise PinnionError(f"This Table takes an argument for each of its {len(self._grid)} axes: not {arguments}.")
        return self._function(*arguments)

    def _at(self, values: sp.Symbol | None, arguments: Sequence[sp.Expr]) -> sp.Expr:
        """With the `values` of a parameter, or else its own."""
        if values is None:
            return _known(functools.partial(self._known.scalar, self._values))(*arguments)
        return self._known(values, *arguments)

    def _interpolate(self, values: jax.Array, *place: jax.Array) -> jax.Array:
        rows, shares = zip(*map(_shares, self._grid, place), strict=True)
        return functools.reduce(lambda near, own: jnp.sum(near * own, -1), shares[::-1], values[jnp.ix_(*rows)])


def _shares(grid: np.ndarray, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Which values count at `x`, and for how much.

    It blends the quartics through the five places around each end of an interval. A spline would need a solve over the
    whole grid each time that the values might have changed.
    """
    t, size = jnp.asarray(grid, x.dtype), min(5, len(grid))
    x = jnp.where(x < t[0], t[0], jnp.where(x > t[-1], t[-1], x))  # `clip` would halve the slope at an end
    cell = jnp.searchsorted(t[1:-1], x, side="right", method="scan_unrolled")
    firsts = [jnp.clip(cell + end - size // 2, 0, len(grid) - size) for end in (0, 1)]
    along, rows = (x - t[cell]) / (t[cell + 1] - t[cell]), firsts[0] + np.arange(size + 1, dtype=np.int32)
    rows, inside = jnp.minimum(rows, len(grid) - 1), rows

    def lagrange(first: jax.Array) -> jax.Array:
        found = ((first <= inside) & (inside < first + size)).astype(x.dtype)
        for other in (first + n for n in range(size)):
            found *= jnp.where(rows == other, 1, (x - t[other]) / jnp.where(rows == other, 1, t[rows] - t[other]))
        return found

    left, right = map(lagrange, firsts)
    return rows, left + along**2 * (3 - 2 * along) * (right - left)


def find_tables(expressions: Iterable[sp.Basic]) -> dict[Table, str]:
    """Each with the name of its values."""
    uses = [use.func for whole in expressions for use in whole.atoms(AppliedUndef)]
    tables = sorted({use.table for use in uses if hasattr(use, "table")}, key=lambda table: table._serial)
    unnamed = [table for table in tables if not table._name]
    numbered = {table: f"table_{at}" if len(unnamed) > 1 else "table" for at, table in enumerate(unnamed, 1)}
    return {table: numbered.get(table, str(table._name)) for table in tables}


def warn_beyond_grid(use: Any, coordinates: Sequence[str], box: np.ndarray) -> None:
    """If a table is of a coordinate whose interval it does not cover."""
    for argument, axis in zip(use.args, use.func.table._grid, strict=False):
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
    arrays: int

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


def _known(fn: Callable[..., Any], arrays: int = 0) -> Any:
    """Its first so many arguments are whole arrays, and the rest are numbers."""

    def scalar(*given: jax.Array) -> jax.Array:
        if (dtype := jnp.result_type(float, *given)).kind == "c":
            raise PinnionError("A table or an implemented function takes real arguments. Use sp.re, sp.im or sp.Abs.")
        return jnp.asarray(fn(*(jnp.asarray(x, dtype) for x in given)), dtype)

    metaclass: Any = type(Known)
    evaluate = jax.jit(jnp.vectorize(scalar, excluded=set(range(arrays))))
    members = {"scalar": staticmethod(scalar), "evaluate": staticmethod(evaluate), "arrays": arrays}
    return metaclass(f"known_{next(_serial)}", (Known,), members)


@functools.lru_cache
def side(shape: Shape, region: str) -> Any:
    """The `Known` function of a shape's coordinates that is 1 in this region, and -1 elsewhere."""
    indicator = shape.indicator(region)
    return _known(lambda *x: jnp.where(indicator(jnp.stack(x)), 1.0, -1.0))


@functools.lru_cache
def _slope(function: Any, argument: int) -> Any:
    return _known(jax.jacfwd(function.scalar, argument), function.arrays)
