"""How many training steps to ask for at once."""

from __future__ import annotations

import math


def steps_within(seconds: float, taken: int, elapsed: float, most: float = math.inf) -> int:
    """As many as fit into `seconds`, if the last `taken` took `elapsed`. At least one, and otherwise at most `most`."""
    return max(1, int(min(taken * seconds / max(elapsed, 1e-9), most)))
