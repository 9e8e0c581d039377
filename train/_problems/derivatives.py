"""Partial derivatives, by their orders."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

Index = tuple[int, ...]  # the order of the derivative along each coordinate


def closure(wanted: Iterable[Index]) -> list[Index]:
    """The derivatives that `wanted` depend on, themselves included, lowest order first."""
    found = {lower for index in wanted for lower in itertools.product(*(range(order + 1) for order in index))}
    return sorted(found, key=lambda index: (sum(index), index))
