"""Numbers as people, spreadsheets and Fortran write them."""

from __future__ import annotations

import cmath
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from pinnion.runtime.support.errors import PinnionError

# Fortran drops the letter from an exponent of three digits: 0.1234-100.
_REAL = re.compile(r"([+-]?(?:\d+[.,]\d*|[.,]\d+|\d+(?![+-])))(?:[edq]([+-]?\d+)|([+-]\d{3}))?", re.I | re.ASCII)
_FORTRAN_COMPLEX = re.compile(r"\(\s*([^,\s]*\.[^,\s]*)\s*,\s*([^,\s]*\.[^,\s]*)\s*\)")
_COMPLEX = re.compile(r"\(?[\d.eE+-]*[\d.][ij]\)?", re.ASCII)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,' ]\d{3})+([.,]\d+)?")
REPEATED = re.compile(r"[1-9]\d*\*[+-]?[\d.]+(?:[edq][+-]?\d+)?", re.I | re.ASCII)  # Fortran's 3*1.0
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_ORDINARY = re.compile(r"[0-9eE+.\n-]*")
_TO_PYTHON = str.maketrans(",dD\N{MINUS SIGN}", ".ee-")

SPREADSHEET_ERROR = r"#(?:N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|#+(?=[,;\t]\S))"
_MISSING = re.compile(rf"[+-]?(?:nan|inf|infinity)|n/?a|null|none|\*+|{SPREADSHEET_ERROR}", re.I)


def number(cell: str) -> float | complex | None:
    """The value in a cell, whichever its decimal mark is."""
    cell = unicodedata.normalize("NFKC", cell) if cell.isascii() or not re.search("[²³¹⁰-₟]", cell) else cell
    cell = cell.replace("\N{MINUS SIGN}", "-")
    if match := _REAL.fullmatch(cell):
        return None if cell.endswith(",") else float(f"{match[1].replace(',', '.')}e{match[2] or match[3] or 0}")
    if match := _FORTRAN_COMPLEX.fullmatch(cell):
        real, imaginary = number(match[1]), number(match[2])
        return None if real is None or imaginary is None else complex(real, imaginary)
    try:
        return complex(cell.replace("i", "j")) if _COMPLEX.fullmatch(cell) else None
    except ValueError:
        return None


def is_value(cell: str) -> bool:
    """Whether a cell holds a number, or marks the place of one."""
    return number(cell) is not None or bool(_MISSING.fullmatch(cell) or _GROUPED.fullmatch(cell))


def read_column(cells: Sequence[str], lines: Sequence[int], path: str, column: str) -> np.ndarray:
    text = "\n".join(cells).translate(_TO_PYTHON)
    if _ORDINARY.fullmatch(text):
        try:
            if np.isfinite(values := np.array(text.split("\n"), float)).all():
                return values
        except ValueError:
            pass  # cell by cell, below
    numbers = []
    for cell, line in zip(cells, lines, strict=True):
        if (value := number(cell)) is None or not cmath.isfinite(value):
            raise PinnionError(f"{path}, line {line}, column {column}: {_fault(cell)}")
        numbers.append(value)
    return np.array(numbers)


def _fault(cell: str) -> str:
    shown = repr(cell if len(cell) <= 40 else cell[:37] + "...")
    if not cell:
        return "the cell is empty. Fill it in, or delete the row."
    if set(cell) == {"*"}:
        return f"{shown} is a number that overflowed its Fortran format. Write the file again with a wider field."
    if _GROUPED.fullmatch(unicodedata.normalize("NFKC", cell)):
        return f"{shown} has a thousands separator. Save the numbers without one."
    if is_value(cell):
        return f"{shown} is not a finite number. Fill it in, or delete the row."
    return f"{shown} is not a number. Correct it, or put '# ' before the line if it is not data."


def check_decimal_mark(columns: Sequence[Sequence[str]], lines: Sequence[int], path: str, semicolons: bool) -> None:
    """Refuse a table in which a comma or a point could separate thousands."""
    if not semicolons and not any("," in "".join(cells) for cells in columns):
        return
    marked: dict[str, list[tuple[int, str]]] = {",": [], ".": [], "": []}
    for cells in columns:
        for line, cell in zip(lines, cells, strict=True):
            if _REAL.fullmatch(cell.lstrip("\N{MINUS SIGN}")):
                marked["," if "," in cell else "." if "." in cell else ""].append((line, cell))
    if marked[","] and marked["."]:
        (line, comma), (other, point) = min(marked[","]), min(marked["."])
        raise PinnionError(
            f"{path}, line {line} has '{comma}' but line {other} has '{point}', so one may count thousands. "
            "Save the table with one decimal mark and no thousands separators."
        )
    # Semicolons go with decimal commas, and every other separator with decimal points.
    unusual = marked["."] if semicolons else marked[","]
    if unusual and (marked[""] or not semicolons) and all(_THOUSANDS.fullmatch(cell) for _, cell in unusual):
        line, cell = min(unusual)
        raise PinnionError(
            f"{path}, line {line}: '{cell}' could be {cell.replace(',', '.')} or {re.sub('[.,]', '', cell)}. "
            "Save the table with commas between columns, decimal points and no thousands separators."
        )
