"""Values to try as the inputs of check vectors."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from pinnion.runtime.format.manifest import Array

from .decisions import Decision

Inputs = dict[str, np.ndarray]
Draw = Callable[[tuple[int, ...]], np.ndarray]

MILD = 8  # so many of the first magnitudes stay below a hundred

_MAGNITUDES = [sign * 10.0**power for power in (1, 0, 2, -1, 3, -2, 4, -3, 5, 6, -6, 9, -9) for sign in (1, -1)]
_EXAMPLE_TILES = 64
_MIXTURES = 96


def sample(array: Array, rows: int, seed: int = 0, *, signed: bool = False) -> np.ndarray:
    """Values that most models accept: reals between 0 and 1, and integers 0 or 1. `signed` widens the odd rows."""
    random, shape = np.random.default_rng(seed), array.full_shape(rows)
    if np.dtype(array.dtype).kind not in "fc":
        return np.asarray(random.integers(0, 2, shape), array.dtype)
    parts = random.uniform(0.05, 0.95, (2, *shape))
    if signed and array.rows:
        parts[:, 1::2] = random.normal(size=parts[:, 1::2].shape)
    return np.asarray(parts[0] + 1j * parts[1] if np.dtype(array.dtype).kind == "c" else parts[0], array.dtype)


def starts(arrays: Mapping[str, Array], examples: Mapping[str, np.ndarray], count: int, signed: bool) -> list[Inputs]:
    """The inputs to try first, `count` rows at a time: the user's, from those with a column's extremes; or a sample."""
    usual = {name: sample(array, count, seed, signed=signed) for seed, (name, array) in enumerate(arrays.items())}
    usual |= {name: fitted(examples[name], a) for name, a in arrays.items() if name in examples and not a.rows}
    rows = {name: examples[name] for name, array in arrays.items() if name in examples and array.rows}
    if not rows:
        return [usual]
    tables = [np.real(values).reshape(len(values), -1) for values in rows.values()]
    extremes = np.concatenate([pick(table, 0) for table in tables for pick in (np.argmin, np.argmax)])
    random, most = np.random.default_rng(0), _EXAMPLE_TILES * count
    others = random.choice(len(tables[0]), min(len(tables[0]), most), replace=False)
    order = list(dict.fromkeys([*random.permutation(np.unique(extremes))[: most // 2], *others]))[:most]
    tiles = np.resize(order, (math.ceil(len(order) / count), count))
    return [usual | {name: values[tile] for name, values in rows.items()} for tile in tiles]


def fitted(values: np.ndarray, array: Array) -> np.ndarray:
    """Cut or repeated. A grid keeps its axes."""
    shape = array.shape
    if values.ndim != len(shape):
        return np.resize(values, shape)
    return np.asarray(values[np.ix_(*map(np.mod, map(np.arange, shape), values.shape))])


def moved(inputs: Inputs) -> Inputs:
    """Other inputs of the same size."""
    random = np.random.default_rng(1)
    return {
        name: np.asarray(x * random.uniform(0.5, 1, x.shape) if x.dtype.kind in "fc" else x == 0, x.dtype)
        for name, x in inputs.items()
    }


def others(best: Callable[[], Sequence[Inputs]], decisions: Collection[Decision]) -> Iterator[Inputs]:
    """Every real at one magnitude, or by one of the limits. Then columns of the `best` so far, each by another."""
    random = np.random.default_rng(2)

    def near(limit: float) -> Draw:  # never so near that rounding could decide
        return lambda shape: limit * (1 + random.choice([-1, 1], shape) * 10 ** random.uniform(-3, -1, shape))

    def sized(size: float) -> Draw:
        return lambda shape: size * random.uniform(0.05, 0.95, shape)

    def exactly(limit: float) -> Draw:
        return lambda shape: np.full(shape, limit)

    def limits(exact: bool) -> Iterable[float]:
        return dict.fromkeys(x for each in decisions if each.exact == exact and each.line for x in each.limits)

    def changed(x: np.ndarray, draw: Draw, where: np.ndarray | bool = True) -> np.ndarray:
        new = draw(x.shape)
        if x.dtype.kind in "iu":
            new = np.clip(np.nan_to_num(new).round(), max(np.iinfo(x.dtype).min, -1e9), min(np.iinfo(x.dtype).max, 1e9))
        with np.errstate(all="ignore"):
            return np.where(where, np.asarray(new + 1j * draw(x.shape) if x.dtype.kind == "c" else new, x.dtype), x)

    draws = [*map(sized, _MAGNITUDES[:MILD]), *(near(x) for x in limits(False) if 0 < abs(x) < np.inf)]
    draws += map(sized, [*_MAGNITUDES[MILD:], 0])
    for limit in limits(True):
        for share in 0.1, 0.5:
            yield {name: changed(x, exactly(limit), random.random(x.shape) < share) for name, x in best()[0].items()}
    for draw in draws:
        yield {name: changed(x, draw) if x.dtype.kind in "fc" else x for name, x in best()[0].items()}
    draws += map(exactly, limits(True))
    for _ in range(_MIXTURES):
        mixture = best()[int(random.integers(len(best())))]
        for _ in range(random.integers(1, 4)):
            name = list(mixture)[random.integers(len(mixture))]
            columns = random.random(mixture[name].shape[-1:]) < random.choice([0.2, 0.5, 1])
            small = mixture[name].dtype.kind in "iub" and random.random() < 0.5  # such as a branch's number
            draw = exactly(int(random.integers(4))) if small else draws[random.integers(len(draws))]
            mixture = mixture | {name: changed(mixture[name], draw, columns)}
        yield mixture
