"""Terms at the user's own points: observations, and residuals in plain JAX."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import sympy as sp

from pinnion.export.program.user_code import blamed
from pinnion.runtime import PinnionError
from pinnion.train._arguments import numbers

from .regions import VALUES, Constants, FunctionRegion, System, as_reals, check_points, named_by


@dataclass(frozen=True, eq=False)
class Observed:
    """Measured `values` of `expression`, a field or any expression in fields, at `points`.

    `points` maps each coordinate to a 1-D array, or to one number for all the values.
    """

    expression: sp.Expr
    points: Mapping[sp.Symbol | str, Any]
    values: Any
    _: KW_ONLY
    name: str | None = None


@dataclass(frozen=True, eq=False)
class Residual:
    """A term that SymPy cannot say, over the user's own `points`, (n, coordinates).

    `fn(u, point, data)` is plain JAX for one point, and returns a number or a vector that should vanish. `u` maps a
    point to the field, or to a dict of several. `data` is this point's row of an array, or of each in a dict. With no
    data, `fn(u, point)` will do. `fn` also gets, by keyword, each unknown and parameter that it names.
    """

    name: str
    fn: Callable[..., Any]
    points: Any
    _: KW_ONLY
    data: Any = None


def observed_place(system: System, name: str, parts: list[sp.Expr], given: Observed) -> dict[str, Any]:
    """The fields of its `Region`, all but its terms. `parts` are the real parts of its expression."""
    values = numbers(given.values, f"The values of {name}")
    if values.ndim > 1:
        raise PinnionError(
            f"The values of {name} have shape {values.shape}, which would broadcast against the field's "
            f"({values.size},). Give a 1-D array, with .ravel()."
        )
    values = np.atleast_1d(values)
    if not isinstance(given.points, Mapping):
        raise PinnionError(f"The points of {name} must be a dict from each coordinate to its values: {{x: xs}}.")
    columns = {str(key): numbers(v, f"The {key} of {name}", real=True) for key, v in given.points.items()}
    needed = {symbol.name for part in parts for symbol in part.free_symbols} & set(system.coordinates)
    if stray := sorted(set(columns) - set(system.coordinates)):
        raise PinnionError(f"{name} gives {stray[0]}, which is in no domain: {', '.join(system.coordinates)}.")
    if missing := sorted(needed - set(columns)):
        raise PinnionError(f"{name} does not say at which {missing[0]} it was observed. Add it to its points.")
    for key, column in columns.items():
        if column.shape not in ((), values.shape):
            raise PinnionError(
                f"{name} has {len(values)} values, but its {key} has shape {column.shape}. Give 1-D arrays of the "
                "same length."
            )
    middle = system.values().uniform(np.random.default_rng(0), 1)[0] if system.part else system.box.mean(1)
    filled = [columns.get(key, place) for key, place in zip(system.coordinates, middle, strict=True)]
    points = check_points(np.stack([np.broadcast_to(column, values.shape) for column in filled], 1), name, system)
    reals = np.stack([values.real, values.imag], 1)[:, : len(parts)]
    return {"name": name, "role": "observation", "box": system.box, "points": points, "data": {VALUES: reals}}


def function_region(system: System, name: str, given: Residual, is_equation: bool) -> FunctionRegion:
    points = check_points(given.points, name, system)
    is_dict = isinstance(given.data, Mapping)
    columns = given.data if is_dict else {} if given.data is None else {"values": given.data}
    data = {}
    for key, column in columns.items():
        found = numbers(column, f"The data of {name}")
        if found.shape[:1] != points.shape[:1]:
            raise PinnionError(
                f"{name} has {len(points)} points, but its data{f' {key!r}' * is_dict} has shape {found.shape}. "
                "Give a row for each point."
            )
        is_index = np.asarray(column).dtype.kind in "iu" and np.abs(found).max(initial=0) < 2**31
        data[str(key)] = found.astype(np.int32) if is_index else found

    def raw(outputs: Callable[..., Any], point: jax.Array, constants: Constants, row: Mapping[str, Any]) -> Any:
        def u(at: Any) -> Any:
            at = jnp.asarray(at, point.dtype)
            if at.size != point.size:
                raise PinnionError(f"{name} calls u on shape {at.shape}, but u takes one point, {point.shape}.")
            at = at.reshape(point.shape)
            return system.present(system.shown(at, outputs(at), constants))

        own, named = row if is_dict else row.get("values"), named_by(given.fn, constants)
        takes_data = given.data is not None or _wants_third(given.fn, named)
        return jnp.asarray(given.fn(u, point, *[own] * takes_data, **named))

    with jax.enable_x64(), blamed({}):
        shape = jax.eval_shape(
            lambda *given: raw(lambda at: jnp.full(system.outputs, at.sum()), *given),
            points[0],
            system.unknowns | system.parameters,
            {key: column[0] for key, column in data.items()},
        )
    if sum(size > 1 for size in shape.shape) > 1 or shape.size == 0:
        raise PinnionError(
            f"{name} returns shape {shape.shape} for one point, but must return a number or a vector. A shape "
            "(n,) against (n, 1) broadcasts to (n, n): look for one in its data."
        )
    return FunctionRegion(
        name=name,
        role="equation" if is_equation else "condition",
        terms={name: shape.size * (1 + (shape.dtype.kind == "c"))},
        box=system.box,
        points=points,
        data=data,
        residual=lambda *given: as_reals(raw(*given)),
    )


def _wants_third(fn: Callable[..., Any], named: Constants) -> bool:
    """Whether `fn` has a third positional parameter, which neither a default nor one of the `named` fills."""
    return any(
        p.kind is p.VAR_POSITIONAL
        or (at == 2 and p.kind < p.KEYWORD_ONLY and p.default is p.empty and p.name not in named)
        for at, p in enumerate(inspect.signature(fn).parameters.values())
    )
