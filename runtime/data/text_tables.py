"""The layout of a text table: its encoding, its separator, its header, and where the data starts."""

from __future__ import annotations

import csv
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from bs4 import UnicodeDammit

from pinnion.runtime.support.errors import PinnionError

from . import numerals
from .columns import Table, listed, matches
from .numerals import is_value

_SPACES = " "  # as a separator: any run of spaces and tabs
_SAMPLE = 200  # how many lines show what a row looks like
_CORRECT = "Correct it, or put '# ' before it"

_COMMENT = re.compile(rf'\s*"?(?!{numerals.SPREADSHEET_ERROR})(?:#+|%+|!+|//)')
_REMARK = re.compile(rf'\s(?!{numerals.SPREADSHEET_ERROR})[#!](?=\s|[A-Za-z])[^",;\t]*$')
_NOTHING = re.compile(r'[\s,;"\x1a]*|[\s,;+|]*[-=_]{3}[-=_\s,;+|]*|```\w*')  # blank, bare separators, or a rule
_WORD = re.compile(r'"[^"]*"|\([^()]*\)(?![^ \t])|[^ \t]+')
_LABEL = re.compile(r"^\s*(?:\w+ ?){1,2}[:=]\s*")  # as in "columns: x t", and Tecplot's "VARIABLES = x t"
_SUMMARY = re.compile(r"(?:grand |sub)?totals?:?|sum:?|mean:?|average:?", re.I)
_NO_UNIT = re.compile(
    r"\W*(?:true|false|yes|no|on|off|missing|unknown|undefined|nil|void|lost|err(?:or)?|fail(?:ed)?|n\.[ad]|nat|na)\W*"
    r"|[^^*]*(?:\d\.|\.\d).*",  # a truth value, the mark of a gap, or a damaged number
    re.I,
)


class _Line(NamedTuple):
    number: int
    text: str
    comment: bool


def parse(path: str, data: bytes, expected: Sequence[str]) -> Table:
    written = re.split(r"\r\n?|\n", _decode(path, data)) if data else []
    lines = _lines(written)
    content = [line for line in lines if not line.comment]
    separator = _separator(content)
    record = _first_record(path, content, separator)
    preamble = lines[: lines.index(record)]
    header, names = _header(preamble, record.text, separator, expected)
    start = _start(preamble, header, record, separator)
    if header is None:
        _refuse_lost_header(path, [line for line in preamble if line.number < start.number], start, separator, expected)
    content = content[content.index(start) :]
    rows = [_split(line.text, separator) for line in content]
    numbers = [line.number for line in content]
    if names is None and len(rows) > 1 and len(rows[0]) > 1:
        names = _numbered_header(path, rows, numbers[0])
        if names:
            header, rows, numbers = start, rows[1:], numbers[1:]
    columns = _columns(path, rows, numbers, header, names)
    if names is None:
        columns = [cells for cells in columns if any(cells)]
    else:
        names = names[: len(columns)]
    numeric = [index for index, cells in enumerate(columns) if any(map(is_value, cells))]
    numerals.check_decimal_mark([columns[index] for index in numeric], numbers, path, separator == ";")
    skipped = sorted({*range(1, len(written) + 1)} - {*numbers, header.number if header else 0})
    titles = [line for line in preamble if line.number < start.number and header is None]
    # Empty rows set a title or a header apart from what is above it. Further down, they could be data.
    top = header.number if header else numbers[0] - 1 if any(not line.comment for line in titles) else 0
    unused = bool(names and expected) and [0] not in matches(names or (), expected).values()
    left_out = [(number, written[number - 1]) for number in skipped]
    doubts = list(_doubts(left_out, header, top, numbers[0], rows[0], separator, unused))
    if names is None and len(rows) > 1 and rows[0] == [*map(str, range(len(rows[0])))]:
        doubts.insert(
            0,
            f"line {numbers[0]} is read as data, but could be the columns' numbers. "
            "If so, delete it; if not, put a line of names above it",
        )
    if doubts:
        more = f" ({len(doubts) - 1} more like it)" if len(doubts) > 1 else ""
        warnings.warn(f"{path}, {doubts[0]}{more}.", stacklevel=4)
    words = [rows[0][index] for index in numeric if rows[0][index] != "1"]
    units = header is not None and "1" in rows[0] and not any(map(is_value, words)) and _are_units(words)

    def read(index: int) -> np.ndarray:
        column = f"'{names[index]}'" if names and names[index] else str(index + 1)
        if units:
            doubt = f"{path}, line {numbers[0]} could be units or data, as it has both '1' and '{words[0]}'."
            remedy = "If it is units, write '-' for 1; if not, give each cell a number."
            if columns[index][0] != "1":
                raise PinnionError(f"{doubt} {remedy}")
            warnings.warn(f"{doubt} It is read as data. {remedy}", stacklevel=3)
        return numerals.read_column(columns[index], numbers, path, column)

    worded = [(line.number, re.findall(r"[^\s,;]+", _LABEL.sub("", line.text))) for line in titles]
    fitting = [(number, cells) for number, cells in worded if len(cells) == len(columns)]
    header_line = header.number if header else None
    return Table(path, names, len(columns), numeric, read, header_line=header_line, titles=fitting)


def _decode(path: str, data: bytes) -> str:
    # A byte-order mark goes before these. Digits are the same in every legacy code page, and Latin-1 takes any byte.
    text = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252", "latin-1"]).unicode_markup or ""
    if "\0" in text:
        raise PinnionError(f"{path} is neither text nor a NumPy file. Save it as UTF-8 text, .npy or .npz.")
    return text.replace("\ufeff", "")


def _lines(written: Sequence[str]) -> list[_Line]:
    lines = []
    for count, line in enumerate(written, 1):
        if comment := _COMMENT.match(line):
            line = line[comment.end() :]
        elif "#" in line or "!" in line:
            line = _REMARK.sub("", line)
        if not _NOTHING.fullmatch(line):
            lines.append(_Line(count, line, comment is not None))
    return lines


def _split(text: str, separator: str) -> list[str]:
    if separator == _SPACES:
        return [word.strip('"') for word in _WORD.findall(text)]
    if '"' not in text:
        return [cell.strip() for cell in text.split(separator)]
    try:
        return [cell.strip() for cell in next(csv.reader([text], delimiter=separator, skipinitialspace=True))]
    except csv.Error:
        return [text]


def _separator(content: Sequence[_Line]) -> str:
    """The separator of the last lines, which are the surest to be data."""
    sample = [line.text for line in content[-_SAMPLE:]]

    def rows_with(separator: str) -> int:
        rows = (_split(text, separator) for text in sample)
        return sum(len(cells) > 1 and any(map(is_value, cells)) for cells in rows)

    spaced = (_split(text, _SPACES) for text in sample)
    only_numbers = [cells for cells in spaced if all(map(is_value, cells))]
    commas = rows_with(",")
    if commas and sum(len(cells) == 1 for cells in only_numbers) >= commas:
        # "1,5" is two numbers, unless it stands under a single name.
        names = [line.text for line in content if not is_value(line.text.strip())]
        if names and "," not in names[-1] and len(_names(names[-1], _SPACES)) == 1:
            return _SPACES
    if sum(len(cells) > 1 for cells in only_numbers) >= commas:
        commas = 0  # as in "1,5 2,5"
    counts = {";": rows_with(";"), "\t": rows_with("\t"), ",": commas}
    if counts["\t"] and all(",\t" in text for text in sample if "\t" in text):
        counts["\t"] = 0
    best = max(counts, key=lambda separator: counts[separator])
    return best if counts[best] and 2 * counts[best] >= len(only_numbers) else _SPACES


def _first_record(path: str, content: Sequence[_Line], separator: str) -> _Line:
    """The first line that is as wide as most rows, and has as many numbers."""

    def shape(line: _Line) -> tuple[int, int]:
        cells = _split(line.text, separator)
        return _filled(cells), sum(map(is_value, cells))

    shapes = Counter(found for found in map(shape, reversed(content[-_SAMPLE:])) if found[1])
    if not shapes:
        last = f": the last, line {content[-1].number}, is {content[-1].text[:60]!r}" if content else ""
        raise PinnionError(f"{path} has no rows of numbers{last}. Check that it is the right file, and is complete.")
    usual = shapes.most_common(1)[0][0]
    return next(line for line in content if shape(line) == usual)


def _filled(cells: Sequence[str]) -> int:
    """The width without empty cells at the end."""
    return next((count for count in range(len(cells), 0, -1) if cells[count - 1]), 0)


def _fits(cells: Sequence[str], row: Sequence[str]) -> bool:
    return _filled(cells) <= len(row) and _filled(row) <= len(cells)


def _is_data(cells: Sequence[str]) -> bool:
    """Whether a line is a row, perhaps a damaged one, and not names or units."""
    return any(map(is_value, cells)) or all(re.match(r"(?!\W*1 ?/ ?\(?[^\W\d]|\[1\])\W*\d", c) for c in cells if c)


def _are_units(cells: Sequence[str]) -> bool:
    """Whether cells with no numbers look like units, and not like truth values, gaps or damaged numbers."""
    flags = len(cells) > 1 and {*cells} in ({"T", "F"}, {"Y", "N"}, {"T"}, {"F"}, {"Y"})
    worded = any(re.search(r"[^\W\d_]|[%‰°(\[]", cell) for cell in cells)
    return worded and not flags and not any(map(_NO_UNIT.fullmatch, cells))


def _names(text: str, separator: str) -> list[str]:
    if separator == _SPACES:
        return [name.strip('"') for name in re.findall(r'"[^"]*"|\S+(?:\s+(?:\([^()]*\)|\[[^\[\]]*\]))?', text)]
    return _split(text, separator)


def _header(
    preamble: Sequence[_Line], record: str, separator: str, expected: Sequence[str]
) -> tuple[_Line | None, list[str] | None]:
    """The line with the most expected names, or else the nearest that could name the columns.

    It may be a comment, and have another separator, since `numpy.savetxt` writes it so.
    """
    best: tuple[_Line | None, list[str] | None] = None, None
    best_rank, row = (0, False, False, False), _split(record, separator)
    for line in reversed(preamble):
        for text in dict.fromkeys((line.text, _LABEL.sub("", line.text))):
            for between in dict.fromkeys((separator, ",", ";", "\t", _SPACES)):
                names = _names(text, between)
                if text.startswith('"') and record.startswith('"') and len(names) + 1 == len(row):
                    names = ["", *names]  # R does not name its column of row names
                if not _fits(names, row) or any(name.endswith((":", "=")) for name in names):
                    continue
                known = sum(map(bool, matches(names, expected).values()))
                complete = any(names) and all(names[1 : _filled(row)])  # pandas leaves its index without a name
                wordy = not _is_data(names) and not any("=" in name for name in names)
                # With no name to go by, prose is not taken for names.
                prose = len(row) == 1 and line.comment and len(_names(text, _SPACES)) > 1
                plausible = complete and wordy and not prose and text == line.text and between == separator
                units = all(re.fullmatch(r"[(\[].*|-?", name) for name in names)
                rank = (known, plausible, not line.comment, not units)
                if (known or plausible) and rank > best_rank:
                    best, best_rank = (line, names), rank
    return best


def _start(preamble: Sequence[_Line], header: _Line | None, record: _Line, separator: str) -> _Line:
    """The first row of data. Damage to a row must not make it pass for a title."""
    row = _split(record.text, separator)
    units_may_follow = True
    for line in preamble:
        cells = _split(line.text, separator)
        if line.comment or line == header:
            continue
        if header is not None and line.number < header.number:
            if _fits(cells, row) and all(map(is_value, filter(None, cells))):
                return line
        elif header is not None and not header.comment:
            units = [cell for cell, below in zip(cells, row, strict=False) if is_value(below)]
            if _is_data(cells) or not (units_may_follow and any(unit.strip("?") for unit in units)):
                return line
            units_may_follow = False
        elif _is_data(cells) and (_fits(cells, row) or is_value(cells[0]) or numerals.REPEATED.fullmatch(cells[0])):
            return line
    return record


def _refuse_lost_header(
    path: str, titles: Sequence[_Line], start: _Line, separator: str, expected: Sequence[str]
) -> None:
    """Columns are about to be taken in the file's order: make sure that no line above says otherwise."""
    for line in titles:
        found = matches(re.findall(r"\w+", line.text), expected)
        order = [places[0] for places in found.values() if places]
        cells = _split(line.text, separator)
        separated = separator != _SPACES and _filled(cells) > 1 and line.number + 1 == start.number
        if (separated and not line.comment) or (len(order) == len(expected) and order != sorted(order)):
            raise PinnionError(
                f"{path}, line {line.number} seems to name columns ({listed(cells)}), but not the "
                f"{_filled(_split(start.text, separator))} of line {start.number}. "
                "Give each column one name, or delete the line. Decimal commas need semicolons between columns."
            )


def _doubts(
    skipped: Sequence[tuple[int, str]],
    header: _Line | None,
    top: int,
    first: int,
    row: Sequence[str],
    separator: str,
    unused: bool,
) -> Iterator[str]:
    """Why skipped lines could be data, which may start below the line `top`.

    `row` is the first that is data, on the line `first`. `unused` says that its first column is not asked for.
    """
    spaced = separator == _SPACES
    rules = {text for number, text in skipped if spaced and number < first and _NOTHING.fullmatch(text)}
    for number, text in skipped:
        cells = _split(text, separator)
        if comment := _COMMENT.match(text):
            touches = text[comment.end() :][:1].strip()
            labelled = not is_value(row[0]) or (row[0].isdigit() and (touches or unused))
            values, usual = list(map(is_value, cells[1:])), list(map(is_value, row[1:]))
            alike = any(values) and (values == usual if spaced else _fits(cells, row))
            if labelled and alike and (header is None or number > top):
                yield (
                    f"line {number} is skipped as a comment, but could be a row. "
                    f"If so, rename '{cells[0]}'; if not, delete it"
                )
        elif not any(cell.strip("-=_") for cell in cells):
            blank = not cells or not text.strip(" ")
            if number > top and not blank and _fits(cells, row) and (text not in rules or '"' in text):
                yield f"line {number} is skipped as it holds no values, so later rows move up. Fill it in, or delete it"
        elif header is None:
            if re.fullmatch(r"[\s\d.,;+edED-]*\d[\s,;]*", text):
                yield f"line {number} is skipped as a title, but could be a damaged row. {_CORRECT}"
        elif number > top and not _NOTHING.fullmatch(text):
            above_numbers = [cell for cell, below in zip(cells, row, strict=False) if is_value(below)]
            if not _are_units(above_numbers or cells):
                yield f"line {number} is skipped as units, but could be a damaged row. {_CORRECT}"


def _numbered_header(path: str, rows: Sequence[list[str]], line: int) -> list[str] | None:
    """The "0,1,2" that pandas writes above columns that have no names."""
    first = rows[0]
    if first == ["", *map(str, range(len(first) - 1))]:
        return first
    if first == [*map(str, range(len(first)))] and all(re.search("[.e]", cell) for row in rows[1:] for cell in row):
        raise PinnionError(
            f"{path}, line {line} could be data or the columns' numbers. "
            "Delete it if it is not data; if it is, put a line of names above it."
        )
    return None


def _columns(
    path: str, rows: Sequence[list[str]], lines: Sequence[int], header: _Line | None, names: Sequence[str] | None
) -> list[tuple[str, ...]]:
    if header is not None and names is not None:
        width, model = max(_filled(names), min(len(names), _filled(rows[0]))), header.number
    else:
        widths = [_filled(row) for row in rows[:_SAMPLE]]
        width = Counter(widths).most_common(1)[0][0]
        model = lines[widths.index(width)]
    for row, line in zip(rows, lines, strict=True):
        if len(row) != width and (len(row) < width or any(row[width:])):
            if repeated := next(filter(numerals.REPEATED.fullmatch, row), None):
                raise PinnionError(
                    f"{path}, line {line} has '{repeated}', a repeat count. Write the file with a format, not with *."
                )
            raise PinnionError(
                f"{path}, line {line} has {_filled(row)} column(s), but line {model} has {width}. "
                "Correct the line, or put '# ' before it if it is not data."
            )
    if label := next(filter(_SUMMARY.fullmatch, rows[-1]), None):
        raise PinnionError(
            f"{path}, line {lines[-1]} is a summary ('{label}'), not data. Delete it, or put '# ' before it."
        )
    return list(zip(*rows, strict=False))[:width]
