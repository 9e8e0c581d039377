"""A sum over ranks may hold more numbers than MPI can count."""

import numpy as np
import pytest

from pinnion.runtime.support import ranks


class TwoEqualRanks:
    """A communicator whose counts overflow above 7."""

    def Get_rank(self):
        return 0

    def allgather(self, value):
        return [value, value]

    def Allreduce(self, local, total):
        assert len(local) <= 7
        total[:] = 2 * local


def test_a_long_sum_is_reduced_in_pieces(monkeypatch):
    assert ranks._PIECE * 8 < 2**31
    monkeypatch.setattr(ranks, "_PIECE", 7)
    group, arrays = ranks.Ranks(TwoEqualRanks()), [np.arange(25.0).reshape(5, 5), np.arange(3.0)]
    like = [(array.shape, "float64") for array in arrays]
    for total, array in zip(group.sum(lambda: arrays, like), arrays, strict=True):
        np.testing.assert_array_equal(total, 2 * array)
    with pytest.raises(ZeroDivisionError):
        group.sum(lambda: 1 / 0, like)
