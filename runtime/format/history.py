"""The loss history, which is part of the state, so that it is in every checkpoint and costs no memory as a run grows.

Each step writes its reports into the row `row_of(step)`. The first 64 steps have a row each. After that each doubling
of the step count has 32 rows, and a row keeps the last step that fell in it.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

BITS = 5  # a doubling has 2**BITS rows


def row_of(step: int) -> int:
    shift = max(step.bit_length() - BITS - 1, 0)
    return (shift << BITS) + (step >> shift)


ROWS = row_of(2**31 - 1) + 1


def unpack(history: np.ndarray, steps: int, reports: Sequence[str]) -> dict[str, np.ndarray]:
    """The rows that have been written, by name. Steps count from 1; a step's loss is that before its update."""
    rows = np.arange(1, row_of(steps) + 1)
    shift = np.maximum((rows >> BITS) - 1, 0)
    last_steps = np.minimum(((rows - (shift << BITS) + 1) << shift) - 1, steps)
    written = ~np.isnan(history[rows, 0])  # `apply` takes a step and knows no loss
    return {"step": last_steps[written], **dict(zip(reports, history[rows[written]].T, strict=True))}
