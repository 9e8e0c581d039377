"""The rows of a supervised model's steps."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from pinnion.runtime import PinnionError
from pinnion.runtime.format.manifest import Array


class Batches:
    """Each pass over the data is shuffled. A batch depends only on the seed and the step, so a run can resume.

    Ranks share a batch of `rows` inputs. `fixed` inputs cannot be cut, so there each rank has a batch of its own.
    """

    def __init__(
        self, data: Mapping[str, np.ndarray], inputs: Mapping[str, Array], size: int | None, seed: int
    ) -> None:
        self._data, self._seed = data, seed
        self._by_rows = any(array.rows for array in inputs.values())
        if self._by_rows:
            self._batched = [name for name, array in inputs.items() if array.rows]
        else:
            self._batched = [name for name, array in inputs.items() if data[name].shape != array.shape]
        lengths = {name: len(data[name]) for name in self._batched}
        if len(set(lengths.values())) > 1:
            counts = ", ".join(f"'{name}' has {length}" for name, length in lengths.items())
            raise PinnionError(f"The data's arrays differ in rows: {counts}. Give each input a label.")
        self._count = next(iter(lengths.values()), 1)
        if self._count == 0:
            raise PinnionError("The data has no rows. Check that it is the right file.")
        self._size = min(size or self._count, self._count)
        if not self._by_rows:
            if size is not None:
                raise PinnionError("This model's batch size was fixed when it was exported. Leave out --batch-size.")
            self._size = next((inputs[name].shape[0] for name in self._batched if inputs[name].shape), 1)
            if self._count < self._size:
                raise PinnionError(f"The data has {self._count} rows, but a step takes {self._size}. Give more.")
        self._order = -1, np.arange(0)

    def __call__(self, step: int, rank: int, ranks: int) -> dict[str, np.ndarray]:
        rows: slice | np.ndarray
        if not self._by_rows:
            rows = self._rows(step * ranks + rank, self._count // self._size)
        elif self._size == self._count:
            rows = slice(self._count * rank // ranks, self._count * (rank + 1) // ranks)
        else:
            rows = np.array_split(self._rows(step, -(-self._count // self._size)), ranks)[rank]
        return {name: array[rows] if name in self._batched else array for name, array in self._data.items()}

    def _rows(self, batch: int, per_pass: int) -> np.ndarray:
        epoch, index = divmod(batch, per_pass)
        if self._order[0] != epoch:
            self._order = epoch, np.random.default_rng([self._seed, epoch]).permutation(self._count)
        return self._order[1][index * self._size : (index + 1) * self._size]
