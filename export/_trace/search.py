"""Finding check vectors that can fail: their answers are finite and vary, and they reach each choice's sides."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from pinnion.runtime.format.checks import largest_error, rounding

from . import samples
from .decisions import Decisions, Reached
from .samples import Inputs

_FLOPS = 2e9  # that a search may spend, once it has made a few tries
_MOST_KEPT = 8


class Search:
    """Keeps those inputs that each show something new. `run` gives a stage's results, of which `moving` can vary."""

    def __init__(
        self,
        decisions: Decisions,
        moving: Collection[str],
        run: Callable[[Inputs], tuple[Mapping[str, np.ndarray], Reached]],
        may_not_end: bool,
    ) -> None:
        self._decisions, self._moving, self._run, self._may_not_end = decisions, moving, run, may_not_end
        self._kept: list[Inputs] = []
        self.constant = set(moving)  # the results that have not yet been finite and varied
        self._unreached = {(place, side) for place, each in decisions.found.items() for side in range(each.sides)}

    @property
    def lines(self) -> list[str]:
        """The user's lines that have a side which is not yet reached."""
        lines = (self._decisions.found[place].line for place, _ in sorted(self._unreached))
        return list(dict.fromkeys(filter(None, lines)))

    def inputs(self, given: Sequence[Inputs], flops: Callable[[], float]) -> list[Inputs]:
        """It tries those `given` first, and no others if a loop may not end on them. `flops` is the cost of a try."""
        others = samples.others(lambda: (self._kept or given)[0], self._decisions.found.values())
        for tries, inputs in enumerate(itertools.chain(given, () if self._may_not_end else others), 1 - len(given)):
            self._try(inputs, trusted=tries <= 0)
            affordable = _FLOPS / max(flops(), 1)
            if self.constant or self.lines:
                most = max(affordable, 3 * samples.MILD)
            else:  # a library's own decisions are not worth extreme values, or much time
                most = min(affordable - 1, samples.MILD) if self._unreached else -len(given)
            if tries >= most or len(self._kept) == _MOST_KEPT:
                break
        return self._kept or [given[0]]

    def _try(self, inputs: Inputs, trusted: bool) -> None:
        """Made-up inputs must not overflow, since other code may then give NaN where JAX gives infinity."""
        results, reached = self._run(inputs)
        finite = {name: mask for name in self._moving if (mask := np.isfinite(results[name])).any()}
        clean = all(np.isfinite(results[name]).all() or np.isnan(results[name]).all() for name in self._moving)
        if not finite or not (trusted or clean):
            return
        varied = self.constant & finite.keys()
        if varied and not self._may_not_end:
            other = self._run(samples.moved(inputs))[0]
            change = {name: largest_error(other[name][finite[name]], results[name][finite[name]]) for name in varied}
            varied = {name for name in varied if change[name] > rounding(results[name])}
        sides = {(place, side) for place, side in self._unreached if reached[place][side]}
        if varied or sides:
            self._kept.append(inputs)
            self.constant -= varied
            self._unreached -= sides
