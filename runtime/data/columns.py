"""A file's columns, and how they are found by name."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from pinnion.runtime.support.errors import PinnionError


@dataclass(frozen=True)
class Table:
    """Columns are read on demand, so a fault in one that nobody wants is no error."""

    path: str
    names: Sequence[str] | None  # None: the file does not name its columns
    width: int
    numeric: Sequence[int]  # the columns that are not labels or remarks
    read: Callable[[int], np.ndarray]
    array: Callable[[], np.ndarray] | None = None  # for a file of one array: that array, in its own shape
    header_line: int | None = None
    axes: Sequence[tuple[str, ...] | None] | None = None  # each column's dimensions, where the file names them
    paths: Sequence[str] = ()  # for a file with groups: each column's "group/name"
    titles: Sequence[tuple[int, list[str]]] = ()  # for text with no header: lines above it with a word for each column

    @property
    def place(self) -> str:
        return self.path if self.header_line is None else f"{self.path}, line {self.header_line}"

    def find(self, wanted: Sequence[str]) -> list[int]:
        """Where each wanted column is."""
        if self.names is None:
            if self.width != len(wanted):
                raise PinnionError(
                    f"{self.path} has {self.width} unnamed column(s), but {len(wanted)} are needed: {listed(wanted)}. "
                    "Give exactly those, in that order, or name the columns."
                )
            return list(range(self.width))
        found = matches(self.names, wanted)
        for name in wanted:
            if "/" in name and name.lstrip("/") in self.paths:
                found[name] = [self.paths.index(name.lstrip("/"))]
            if not found[name]:
                raise PinnionError(
                    f"{self.place}: no column is named '{name}', only {listed(self.names)}. "
                    "Rename the column, or if that line is a title, delete it."
                )
            if len(found[name]) > 1:
                numbers = " and ".join(str(index + 1) for index in found[name])
                raise PinnionError(f"{self.place}: columns {numbers} could each be '{name}'. Rename all but one.")
        return [found[name][0] for name in wanted]

    @property
    def numeric_names(self) -> dict[int, str]:
        return {index: self.names[index] for index in self.numeric if self.names and self.names[index]}

    def refuse_titles(self, inputs: Iterable[str], outputs: Iterable[str]) -> None:
        """If a line that was too unlike a header to be taken for one gives every column the name of an output."""
        own, others = ({plain(name).casefold() for name in group} for group in (inputs, outputs))
        for line, words in self.titles:
            names = [plain(word).casefold() for word in words]
            if all({name, name.rstrip("0123456789")} & (others - own) for name in names):
                raise PinnionError(
                    f"{self.path}, line {line} has {listed(words)}, which are the model's outputs, not its inputs. "
                    "Check that it is the right file. If so, delete the line."
                )

    def series(self, inputs: Iterable[str], outputs: Iterable[str]) -> list[int]:
        """The named numeric columns, if only one order makes sense: there is one, or they are a1, a2, ... Else none.

        Nor any if they contradict a model's names: they are its outputs', or an input's with other numbers.
        """
        names = {index: plain(name).casefold() for index, name in self.numeric_names.items()}
        parts = {index: found for index, name in names.items() if (found := re.fullmatch(r"(\D*)(\d+)", name))}
        stems, numbers = {m[1] for m in parts.values()}, {int(m[2]): index for index, m in parts.items()}
        own, others = ({plain(name).casefold() for name in group} for group in (inputs, outputs))
        counted = sorted(numbers) in ([*range(len(names))], [*range(1, len(names) + 1)])
        if {*stems, *names.values()} & (others - own) or (stems & own and not counted):
            return []
        if len(names) == 1:
            return list(names)
        return [numbers[number] for number in sorted(numbers)] if len(stems) == 1 and len(numbers) == len(names) else []


def matches(names: Sequence[str], wanted: Sequence[str]) -> dict[str, list[int]]:
    """The columns that each wanted name could mean. The closest spelling wins, since T is not always t."""
    found: dict[str, list[int]] = {name: [] for name in wanted}
    free = dict(enumerate(names))
    for spelling in (str, plain, lambda name: plain(name).casefold()):
        spelled: dict[str, list[int]] = {}
        for index, name in free.items():
            spelled.setdefault(spelling(name), []).append(index)
        for name in found:
            if not found[name]:
                found[name] = spelled.pop(spelling(name), [])
                for index in found[name]:
                    del free[index]
    return found


def plain(name: str) -> str:
    """A name without its unit or punctuation: "Wind speed (m/s)" is "Windspeed", and "x[0]" is "x0"."""
    name = re.sub(r"(?<=\S)\s*[(\[](?!\d+[)\]])[^(\[]*[)\]]$", "", unicodedata.normalize("NFKC", name).strip())
    return re.sub(r"[\s_()\[\]-]", "", name)


def listed(names: Sequence[str]) -> str:
    quoted = [f"'{name}'" for name in names]
    return ", ".join(quoted if len(quoted) <= 12 else [*quoted[:10], "...", quoted[-1]])


def checked(array: np.ndarray, place: str) -> np.ndarray:
    if array.dtype.kind not in "biufc":
        held = "pickled objects" if array.dtype == object else array.dtype
        raise PinnionError(f"{place} holds {held}, not numbers. Save it as numbers.")
    if not (finite := np.isfinite(array)).all():
        where = tuple(int(axis) for axis in np.argwhere(~finite)[0])
        raise PinnionError(f"{place} holds {array[where]} at index {list(where)}. Fill it in, or leave that row out.")
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")
