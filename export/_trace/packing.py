"""Takes the rearranging of weights out of the CPU's `predict`, into a function that runs when the state has changed.

PyTorch's layers transpose their weights, and its recurrent ones reorder their gates. For one row of a dense network,
that is half of a call. Only operations that move numbers are taken out, so no bit of an answer changes.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var

from pinnion.export.program.jaxprs import fingerprint
from pinnion.runtime.format.manifest import Array, Function, Stage
from pinnion.runtime.format.slots import HIDDEN, state_slot, value_slot

from .tracing import Traced, TracedProgram

_ENTRY, _NAME = "predict", "pack"
_COPIES = ("transpose", "concatenate", "stack", "rev")
_VIEWS = ("broadcast_in_dim", "reshape", "slice", "split", "squeeze")
_MOST_BYTES = 1 << 21  # each handle in C takes twice this, and beyond a core's own cache a call waits for memory anyway


def with_packing(traced: TracedProgram) -> TracedProgram:
    """The same, if there is nothing to take out."""
    manifest = traced.manifest
    entry = manifest.entries.get(_ENTRY)
    if not entry or [stage.kind for stage in entry.stages] != ["map"]:
        return traced
    (stage,) = entry.stages
    tiles = [traced.functions[function.name] for function in stage.functions if "cpu" in function.families]
    room = min(_MOST_BYTES, sum(array.nbytes for array in manifest.state.values()))
    digests, rests = set[str](), []
    for pack, rest in map(_split, tiles):
        digests.add(fingerprint(pack.function.inputs, pack.jaxpr))
        if not 0 < sum(array.nbytes for array in pack.values.values()) <= room or len(digests) > 1:
            return traced
        rests.append(rest)

    functions = {each.function.name: each for each in (*traced.functions.values(), *rests, pack)}
    for whole in tiles:
        families = tuple(family for family in whole.function.families if family != "cpu")
        families += ("inline",) if whole is tiles[0] else ()
        functions[whole.function.name] = replace(whole, function=replace(whole.function, families=families))
    variants = [functions[f.name].function for f in (*stage.functions, *(rest.function for rest in rests))]
    variants.sort(key=lambda f: ("block" in f.families, f.rows, "inline" not in f.families))  # inline takes the first
    entry = replace(
        entry,
        stages=(replace(stage, functions=tuple(function for function in variants if function.families)),),
        values=entry.values | pack.values,
        packing=Stage(_NAME, "once", (pack.function,)),
    )
    return TracedProgram(
        replace(manifest, entries=manifest.entries | {_ENTRY: entry}),
        {name: each for name, each in functions.items() if each.function.families},
        traced.references | {_NAME: pack},
    )


def _split(whole: Traced) -> tuple[Traced, Traced]:
    """The copies that it makes of the state, and the rest of it, which takes those too."""
    jaxpr, slots = whole.jaxpr.jaxpr, whole.function.inputs
    taken = _copies(jaxpr, {v for v, slot in zip(jaxpr.invars, slots, strict=True) if slot.startswith(state_slot(""))})
    first = [equation for at, equation in enumerate(jaxpr.eqns) if at in taken]
    later = [equation for at, equation in enumerate(jaxpr.eqns) if at not in taken]
    needed = {id(atom) for atom in (*jaxpr.outvars, *(atom for equation in later for atom in equation.invars))}
    packed = [variable for equation in first for variable in equation.outvars if id(variable) in needed]
    values = {f"{HIDDEN}{n}": Array(v.aval.shape, v.aval.dtype.name) for n, v in enumerate(packed)}
    handed = tuple(map(value_slot, values))

    def part(function: Function, values: dict[str, Array], **changes: Any) -> Traced:
        return Traced(function, ClosedJaxpr(jaxpr.replace(**changes), whole.jaxpr.consts), values).pruned()

    rest = replace(whole.function, name=f"{whole.function.name}_packed", inputs=(*slots, *handed), families=("cpu",))
    return (
        part(Function(_NAME, slots, handed, ("cpu",)), values, eqns=first, outvars=packed),
        part(rest, whole.values, eqns=later, invars=[*jaxpr.invars, *packed]),
    )


def _copies(jaxpr: Jaxpr, state: set[Var]) -> set[int]:
    """The numbers of the equations that copy only the state, and of those that lead to them."""
    sources: dict[Var, set[int]] = {variable: set() for variable in state}
    taken = set[int]()
    for at, equation in enumerate(jaxpr.eqns):
        name = equation.primitive.name
        if name in _COPIES + _VIEWS and all(not isinstance(v, Literal) and v in sources for v in equation.invars):
            own = {at}.union(*(sources[variable] for variable in equation.invars))  # type: ignore[index]
            sources |= dict.fromkeys(equation.outvars, own)
            taken |= own if name in _COPIES else set()
    return taken
