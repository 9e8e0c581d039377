"""What every training step does besides training: count itself, write the history, and say whether it was finite."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from pinnion.export.program.stages import LOSSES, Arrays, Entry, Program, Stage, StageCall, history_row
from pinnion.runtime.format.history import ROWS
from pinnion.runtime.format.manifest import HISTORY, REPORT, STEP
from pinnion.runtime.format.slots import PARAMS, is_under

Carry = tuple[jax.Array, Arrays, jax.Array]  # the steps taken, the state that they changed, and the last report


def with_bookkeeping(program: Program) -> Program:
    training = {name: entry for name, entry in program.entries.items() if entry.returns == "report"}
    if not training:
        return program
    dtype = np.float64 if program.x64 else np.float32
    state = {STEP: np.zeros((), np.int32)}
    if "step" in training:  # `apply` alone knows no loss
        state[HISTORY] = np.full((ROWS, len(training["step"].reports)), np.nan, dtype)
    return dataclasses.replace(
        program,
        state={**state, **program.state},
        entries={
            **program.entries,
            **{
                name: dataclasses.replace(entry, stages=[_recorded(s, dtype) for s in entry.stages], outputs=[REPORT])
                for name, entry in training.items()
            },
        },
    )


def looped(entry: Entry, names: tuple[str, ...]) -> Stage:
    """The named stages, repeated `work[0]` times or until a step is not finite."""
    stages = [stage for stage in entry.stages if stage.name in names]

    def run(call: StageCall) -> tuple[Arrays, Arrays]:
        def one_step(changed: Arrays) -> tuple[Arrays, jax.Array]:
            changed, values = dict(changed), dict[str, jax.Array]()
            for stage in stages:
                inner = StageCall({**call.state, **changed}, {}, values, jnp.array([0, 1], jnp.int32), 0, call._family)
                given, changes = stage.fn(inner)
                values = {**values, **given}
                changed |= {name: jnp.asarray(value, call.state[name].dtype) for name, value in changes.items()}
            return changed, values[REPORT]

        step = jax.jit(one_step, inline=True)
        changed, report = jax.eval_shape(step, {})

        def body(carry: Carry) -> Carry:
            changed, report = step(carry[1])
            return carry[0] + 1, changed, report

        start: Carry = (
            jnp.int32(0),
            {name: call.state[name] for name in changed},
            jnp.ones(report.shape, report.dtype),
        )
        taken, changed, report = jax.lax.while_loop(
            lambda carry: (carry[0] < call.work[0]) & (carry[2][-1] > 0), body, start
        )
        good = taken.astype(report.dtype) - 1 + report[-1]
        return {REPORT: jnp.concatenate([report[:-1], good[None]])}, changed

    return Stage("loop_" + "_".join(names), run)


def _recorded(stage: Stage, dtype: type) -> Stage:
    if stage.kind != "once":
        return stage

    def run(call: StageCall) -> tuple[Arrays, Arrays]:
        values, changes = map(dict, stage.fn(call))
        if LOSSES not in values:
            return values, changes
        step, losses = call.state[STEP] + 1, values.pop(LOSSES).astype(dtype)
        trained = [weights for name, weights in changes.items() if is_under(name, PARAMS)]
        finite = jnp.stack([jnp.isfinite(array).all() for array in (losses, *trained)]).all()
        values[REPORT] = jnp.concatenate([losses, finite[None].astype(losses.dtype)])
        changes[STEP] = step
        if len(losses):
            history, row = call.state[HISTORY], history_row(step)
            changes[HISTORY] = jnp.where(jnp.arange(len(history), dtype=np.int32)[:, None] == row, losses, history)
        return values, changes

    return dataclasses.replace(stage, fn=run)
