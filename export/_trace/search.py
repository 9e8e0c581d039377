"""Finding check vectors that can fail, and only on wrong code: their answers vary, and they reach a choice's sides."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from pinnion.runtime.format.checks import largest_error, magnitude, rounding

from . import samples
from .decisions import Decisions, Reached
from .samples import Inputs

Results = Mapping[str, np.ndarray]

_FLOPS = 2e9  # that a search may spend, once it has made a few tries
_MOST_KEPT = 8
_MOST_KEPT_FOR_COLUMNS = 3
_ULPS = 5  # the largest error of an elementary function


class Search:
    """Keeps those inputs that each show something new.

    `run` gives a stage's results, with its elementary functions off by so many ulp, and `tolerances` what a check
    would allow them. `columns` has the results that can vary, each with the number of columns that should.
    """

    def __init__(
        self,
        decisions: Decisions,
        columns: Mapping[str, int],
        run: Callable[[Inputs, float], tuple[Results, Reached]],
        tolerances: Callable[[Inputs, Results], Mapping[str, float]],
        may_not_end: bool,
    ) -> None:
        self._decisions, self._run, self._tolerances, self._may_not_end = decisions, run, tolerances, may_not_end
        self._kept: list[Inputs] = []
        self._columns, self._same = columns, set(columns)  # those that have not yet been seen to vary
        self._nan = {(name, column) for name, count in columns.items() for column in range(count)}
        self._dull = set(self._nan)  # the columns of which most rows have not yet varied by more than is allowed
        self._unreached = {(place, side) for place, each in decisions.found.items() for side in range(each.sides)}

    @property
    def constant(self) -> set[str]:
        """The results that have not yet varied, or that have a column of nothing but NaN."""
        return self._same | {name for name, _ in self._nan}

    @property
    def lines(self) -> list[str]:
        """The user's lines that have a side which is not yet reached."""
        lines = (self._decisions.found[place].line for place, _ in sorted(self._unreached))
        return list(dict.fromkeys(filter(None, lines)))

    def inputs(self, given: Sequence[Inputs], flops: Callable[[], float]) -> list[Inputs]:
        """It tries those `given` first, and no others if a loop may not end on them. `flops` is the cost of a try."""
        others = samples.others(lambda: self._kept or given, self._decisions.found.values())
        for tries, inputs in enumerate(itertools.chain(given, () if self._may_not_end else others), 1 - len(given)):
            self._try(inputs, trusted=tries <= 0)
            affordable = _FLOPS / max(flops(), 1)
            if self.constant or self.lines:
                most = max(affordable, 3 * samples.MILD)
            elif self._dull or self._unreached:  # neither is worth extreme values, or much time
                most = min(affordable - 1, samples.MILD * (2 if self._dull else 1))
            else:
                break
            if tries >= most or len(self._kept) == _MOST_KEPT:
                break
        return self._kept or [given[0]]

    def _try(self, inputs: Inputs, trusted: bool) -> None:
        """Made-up inputs must not overflow, since other code may then give NaN where JAX gives infinity."""
        results, reached = self._run(inputs, 0)
        tables = {name: results[name].reshape(-1, count) for name, count in self._columns.items()}
        finite = {name: table for name, table in tables.items() if np.isfinite(table).any()}
        clean = all((np.isfinite(table).all(0) | np.isnan(table).all(0)).all() for table in tables.values())
        sides = {(place, side) for place, side in self._unreached if reached[place][side]}
        if not finite or not (trusted or clean) or not (sides or self._dull or self.constant):
            return
        allowed = self._tolerances(inputs, results)
        telling = {name: t for name, t in finite.items() if allowed[name] - rounding(t) <= magnitude(t) / 4}
        other = None if self._may_not_end else self._run(samples.moved(inputs), 0)[0]
        varied, numbers, lively = set(), set(), set()
        for name, table in telling.items():
            varies = np.isfinite(table)
            if other is not None:
                with np.errstate(all="ignore"):
                    varies &= ~(abs(other[name].reshape(table.shape) - table.astype(float)) <= allowed[name])
            switches = table.dtype.kind != "f" and (table != table[0]).any()  # `moved` keeps each input's sign
            varied |= {name} if varies.any() or switches else set()
            numbers |= {(name, column) for column in np.flatnonzero(~np.isnan(table).all(0)).tolist()}
            lively |= {(name, column) for column in np.flatnonzero(varies.mean(0) > 0.25).tolist()}
        needed = (sides and telling) or varied & self._same or (self._kept and numbers & self._nan)
        wanted = needed or (lively & self._dull and len(self._kept) < _MOST_KEPT_FOR_COLUMNS)
        if wanted and (trusted or not self._is_fragile(inputs, results, allowed)):
            self._kept.append(inputs)
            self._same -= varied
            self._nan -= numbers
            self._dull -= lively
            self._unreached -= sides

    def _is_fragile(self, inputs: Inputs, results: Results, allowed: Mapping[str, float]) -> bool:
        """Whether right code could fail on them, as it could on `log(1 - tanh(x))` where `tanh` is all but 1.

        So it could where a result all but underflows: XLA flushes a step's subnormal values to zero, and others do not.
        """
        limits = {name: np.finfo(np.promote_types(result.dtype, np.float32)) for name, result in results.items()}
        if any(0 < magnitude(results[name]) < each.tiny / each.eps for name, each in limits.items()):
            return True
        others = (self._run(inputs, ulps)[0] for ulps in (-_ULPS, _ULPS))
        return any(largest_error(other[name], results[name]) > allowed[name] for other in others for name in results)
