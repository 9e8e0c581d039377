"""A GPU's memory, reused in the order of its one stream: what is dropped may be given out again with no wait."""

from __future__ import annotations

import collections
from ctypes import byref, c_void_p

from .driver import OUT_OF_MEMORY, Driver, DriverError
from .interface import ALIGNMENT


class Allocation:
    """A block of memory. Dropping it only puts it on a list, so any thread may do that, with any GPU current."""

    __slots__ = ("address", "home", "size")

    def __init__(self, address: int, size: int, home: list[int]) -> None:
        self.address, self.size, self.home = address, size, home

    def __del__(self) -> None:
        self.home.append(self.address)


def rounded(nbytes: int) -> int:
    """One of four sizes for each doubling, so that varying requests share blocks, and waste at most a fifth."""
    unit = max(ALIGNMENT, 1 << max(nbytes.bit_length() - 3, 0))
    return max(-(-nbytes // unit), 1) * unit


class Pool:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._idle: dict[int, list[int]] = collections.defaultdict(list)  # addresses, by size
        self._returned: dict[int, list[int]] = collections.defaultdict(list)  # those that another library has held

    def take(self, size: int) -> Allocation:
        """A block of a `rounded` size."""
        idle = self._idle[size]
        if not idle and (returned := self._returned.get(size)):
            count = len(returned)
            self._driver.wait_for_all()  # its work on them may still be queued, on any stream
            idle += [returned.pop(0) for _ in range(count)]
        return Allocation(idle.pop() if idle else self._allocate(size), size, idle)

    def lend(self, block: Allocation) -> None:
        block.home = self._returned[block.size]

    def release(self) -> None:
        """Give the driver back all that is not in use."""
        lists = [*self._idle.values(), *self._returned.values()]
        addresses = [unused.pop() for unused in lists for _ in range(len(unused))]
        self._driver.wait_for_all()
        for address in addresses:
            self._driver.free(address)

    def _allocate(self, size: int) -> int:
        address = c_void_p()
        try:
            self._driver.allocate(byref(address), size)
        except DriverError as error:
            if error.status != OUT_OF_MEMORY:
                raise
            self.release()
            self._driver.allocate(byref(address), size)
        return address.value or 0
