"""The constant data that is linked into a library: weights, tables and check vectors."""

from __future__ import annotations

from ._memory import aligned


class Blob:
    """Pieces of data, each aligned for the kernels and each kept once."""

    def __init__(self) -> None:
        self.data = bytearray()
        self._offsets: dict[bytes, int] = {}

    def add(self, piece: bytes) -> int:
        """The offset of `piece`."""
        if piece not in self._offsets:
            self._offsets[piece] = len(self.data)
            self.data += piece.ljust(aligned(len(piece)), b"\0")
        return self._offsets[piece]
