"""The names of slots, and the prefixes that say what a piece of state is for. `manifest.py` says what a slot is.

A manifest holds a slot as text, and the runtime uses that text as a key. Only this module spells or splits it.
"""

from __future__ import annotations

import functools
from typing import Literal, NamedTuple, cast

PARAMS = "params/"  # the trained weights
OPTIMIZER, TRAINING, RANDOM = "optimizer/", "training/", "random/"
TRAINING_ONLY = (OPTIMIZER, TRAINING, RANDOM)  # state that an inference program does without
# What `train.solve` would compile in, but for sharing its code between problems. A model neither gives nor saves it.
HIDDEN = "_hidden/"

Space = Literal["state", "input", "value", "work"]


def is_under(name: str, prefixes: str | tuple[str, ...]) -> bool:
    """A tree that is one bare array is named by its prefix alone, without the slash."""
    return f"{name}/".startswith(prefixes)


class Slot(NamedTuple):
    space: Space
    name: str = ""  # "work" has none

    def __str__(self) -> str:
        return self.space if self.space == "work" else f"{self.space}/{self.name}"


# These are cached, so that a call which needs a key builds no string.


@functools.cache
def parse_slot(text: str) -> Slot:
    space, _, name = text.partition("/")
    return Slot(cast(Space, space), name)


@functools.cache
def state_slot(name: str) -> str:
    return str(Slot("state", name))


@functools.cache
def input_slot(name: str) -> str:
    return str(Slot("input", name))


@functools.cache
def value_slot(name: str) -> str:
    return str(Slot("value", name))
