"""Runs a PINN's program in plain JAX, stage by stage, as the reference for the compiled one."""

import jax
import numpy as np

from pinnion.export.program.jaxprs import quick_options
from pinnion.export.program.stages import LOSSES, StageCall
from pinnion.runtime.format.history import ROWS, row_of
from pinnion.runtime.format.manifest import HISTORY, STEP


class InJax:
    def __init__(self, program, workers=1, family="cpu"):
        self.program, self.workers, self.family = program, workers, family
        self.state = {STEP: np.int32(0), HISTORY: np.full((ROWS, 1), np.nan, np.float32), **program.state}
        self._compiled = {}

    def run(self, stage, values, inputs=None):
        def fn(state, inputs, values, work):
            return stage.fn(StageCall(state, inputs, values, work, 0, self.family))

        compiled = self._compiled.setdefault(stage.name, jax.jit(fn, compiler_options=quick_options()))
        workers = self.workers if stage.kind == "split" else 1
        with jax.enable_x64(self.program.x64):
            parts = [compiled(self.state, inputs or {}, values, np.int32([at, workers])) for at in range(workers)]
            given, changes = jax.tree.map(lambda *shares: sum(map(np.asarray, shares)), *parts)
        self.state |= changes
        return values | given

    def step(self):
        entry, values, step = self.program.entries["step"], {}, int(self.state[STEP])
        for stage in entry.stages:
            if stage.first <= step < (stage.until or np.inf) and (step - stage.first) % stage.every == 0:
                values = self.run(stage, values)
        self.state[STEP] = np.int32(step + 1)
        self.state[HISTORY][row_of(step + 1)] = values[LOSSES][0]
        return dict(zip(entry.reports, values[LOSSES].tolist(), strict=True))

    def __call__(self, *columns, entry="predict"):
        found = self.run(self.program.entries[entry].stages[0], {}, {"x": np.stack(columns, 1)})
        return found.get("y", found)
