"""The estimated error that a solution leaves in its artifact's metadata. It holds only for the state that it judged."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .slots import TRAINING_ONLY, is_under

VERDICT = "solution"


def verdict(error: float, doubt: str, state: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """`doubt` is empty for a success. JSON has no infinity, so an error that cannot be estimated is null."""
    known = error if math.isfinite(error) else None
    return {"error": known, "success": not doubt, "warning": doubt, "state": _digest(state)}


def current_verdict(metadata: Mapping[str, Any], state: Mapping[str, np.ndarray]) -> dict[str, Any] | None:
    """None if there is none, or if the state has been trained or changed since."""
    found = metadata.get(VERDICT)
    return found if found and found["state"] == _digest(state) else None


def stated_error(found: Mapping[str, Any]) -> str:
    size = "unknown" if found["error"] is None else f"{found['error']:.1e}"
    return f"estimated error: {size}" + ("" if found["success"] else ", not to be trusted")


def _digest(state: Mapping[str, np.ndarray]) -> str:
    names = sorted(name for name in state if not is_under(name, TRAINING_ONLY))
    return hashlib.sha256(b"".join(state[name].tobytes() for name in names)).hexdigest()[:16]
