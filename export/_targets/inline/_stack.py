"""Lets arrays that are never needed together share their space: a GPU thread has little stack."""

from __future__ import annotations

from collections.abc import Sequence

from ._code import Array, Assign, Expr, Loop, Statement, assignments, nodes


def share(statements: Sequence[Statement]) -> dict[Array, Array]:
    """For each array on the stack, the array whose space it uses."""
    space: dict[Array, Array] = {}
    _assign(statements, {array for statement in statements for array in _arrays(statement)}, [], space)
    return space


def _assign(statements: Sequence[Statement], own: set[Array], free: list[Array], space: dict[Array, Array]) -> None:
    """Find space for the arrays in `own`, which nothing outside these statements touches."""
    touched = [[array for array in _arrays(statement) if array in own] for statement in statements]
    last = {array: k for k, arrays in enumerate(touched) for array in arrays}
    for k, statement in enumerate(statements):
        new = [array for array in touched[k] if array not in space]
        ending = [array for array in touched[k] if last[array] == k and array in space]
        inner = [array for array in new if last[array] == k and isinstance(statement, Loop)]
        for array in new:
            if array in inner:
                continue
            if old := next((old for old in ending if _can_overwrite(statement, old, array)), None):
                ending.remove(old)
                space[array] = space[old]
            else:
                space[array] = _take(free, array)
        if isinstance(statement, Loop) and inner:
            # An array is filled before it is read, so one that only a loop touches carries nothing between passes.
            _assign(statement.body, set(inner), free, space)
        free += [space[array] for array in ending + [a for a in new if last[a] == k and a not in inner]]


def _take(free: list[Array], array: Array) -> Array:
    fitting = [old for old in free if old.dtype == array.dtype and old.size >= array.size]
    if not fitting:
        return array
    best = min(fitting, key=lambda old: old.size)
    if best.size > 4 * array.size:  # leave it for a larger one, and let a small array live in registers
        return array
    free.remove(best)
    return best


def _loads(assign: Assign) -> list[Expr]:
    return [node for node in nodes([*assign.values, *assign.places]) if node.op == "load"]


def _arrays(statement: Statement) -> list[Array]:
    found = (load.data[0] for assign in assignments([statement]) for load in _loads(assign))
    return [array for array in dict.fromkeys(found) if array.on_stack]


def _can_overwrite(statement: Statement, old: Array, new: Array) -> bool:
    """Whether the statement writes each element of `new` once, having read only that element of `old`."""
    passes = 1
    while isinstance(statement, Loop) and len(statement.body) == 1:
        passes, statement = passes * statement.count, statement.body[0]
    if isinstance(statement, Loop) or (old.dtype, old.size, passes) != (new.dtype, new.size, new.size):
        return False
    index = statement.places[0].args[0]
    return len(statement.places) == 1 and all(x.args[0] is index for x in _loads(statement) if x.data[0] in (old, new))
