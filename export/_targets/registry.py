"""All the targets, and the one place that reads their names."""

from __future__ import annotations

import re
from collections.abc import Iterable

from pinnion.runtime import PinnionError

from .base import Target
from .cpu import Cpu
from .gpu import Cuda, Hip
from .inline import Inline
from .native import Native
from .vulkan import Vulkan

TARGETS: dict[str, type[Target]] = {kind.backend: kind for kind in (Cpu, Cuda, Hip, Vulkan, Native, Inline)}
_ALIASES = {"rocm": "hip"}


def expand(names: Iterable[str]) -> list[Target]:
    """The targets that these names stand for, each once."""
    names = [names] if isinstance(names, str) else names
    targets = list(dict.fromkeys(target for name in names for target in _parse(str(name))))
    for target in targets:
        if target.sole and len(rivals := [other.name for other in targets if other.backend == target.backend]) > 1:
            raise PinnionError(
                f"An artifact holds one {target.sole}, not {' and '.join(rivals)}. Build one artifact for each."
            )
    return targets


def _parse(name: str) -> list[Target]:
    backend, colon, architecture = name.partition(":")
    kind = TARGETS.get(_ALIASES.get(backend, backend))
    if kind is None or (colon and not (architecture and re.fullmatch(kind.architectures, architecture, re.ASCII))):
        *most, last = (kind.forms for kind in TARGETS.values())
        raise PinnionError(f"Unknown target '{name}'. The targets are {', '.join(most)} and {last}.")
    return [kind.of(each) for each in ([architecture] if colon else kind.defaults)]
