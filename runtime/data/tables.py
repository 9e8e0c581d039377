"""Users' data: NumPy's files, NetCDF, HDF5 and text tables, read rightly or refused with the cause."""

from __future__ import annotations

import gzip
import io
import os
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pinnion.runtime.support.errors import PinnionError

from . import hdf5, netcdf
from .columns import Table, checked

_OTHER_FORMATS = {
    b"MATLAB 5": "a MATLAB file",
    b"MATLAB 7": "a MATLAB file",
    b"PAR1": "a Parquet file",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
}
_CONVERT = "Save the data as CSV, or with numpy.savez."


def read_table(path: str | os.PathLike[str], columns: Sequence[object] | None = None) -> dict[str, np.ndarray]:
    """Read a `.npy`, `.npz`, NetCDF or HDF5 file, or a text table, as a dict of columns by name.

    `columns` gives the names that you want, as strings or SymPy symbols. The file may have them in any order or letter
    case, with units in brackets, and among others. A file that names no columns must have exactly these, in this order.
    Without `columns`, the result has every numeric column, under the file's name for it, or else "1", "2", ...

    Text may be separated by commas, semicolons, tabs or spaces, and have decimal commas, Fortran's exponents, titles,
    comments and blank lines. Whatever is missing, not finite or open to two readings is an error that gives the line.
    """
    if columns is None:
        table = open_table(path)
        names = table.names or [""] * table.width
        labels = {index: names[index] or str(index + 1) for index in table.numeric}
        return {label: table.read(table.find([label])[0] if names[index] else index) for index, label in labels.items()}
    wanted = [columns] if isinstance(columns, str) else [str(name) for name in columns]
    table = open_table(path, wanted)
    return {name: table.read(index) for name, index in zip(wanted, table.find(wanted), strict=True)}


def open_table(path: str | os.PathLike[str], expected: Sequence[str] = ()) -> Table:
    """The columns of a file of any kind, known by its content. `expected` names help to tell a header from a title."""
    try:
        data = Path(path).read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise PinnionError(f"Cannot read {path}: {cause}. Check the path, or copy the file again.") from None
    if data.startswith((b"\x93NUMPY", b"PK\x03\x04")):
        return _from_arrays(str(path), _load_arrays(str(path), data))
    if data.startswith(netcdf.MAGIC):
        return netcdf.parse(str(path), data)
    for magic, kind in _OTHER_FORMATS.items():
        if data.startswith(magic):
            raise PinnionError(f"{path} is {kind}, which pinnion does not read. {_CONVERT}")
    if hdf5.is_hdf5(data):  # MATLAB's are too, but hold their arrays transposed
        return hdf5.parse(str(path), data)
    try:
        from . import text_tables  # slow to import, and most hosts read no text
    except ModuleNotFoundError as error:
        raise PinnionError(
            f"{path} is text, and {error.name} is not installed. Run: pip install beautifulsoup4"
        ) from None
    return text_tables.parse(str(path), data, expected)


def _load_arrays(path: str, data: bytes) -> dict[str, np.ndarray]:
    """By name, where "arr_0", "arr_1", ... were saved without one. What is pickled is not opened, and comes empty."""

    def unless_pickled(load: Callable[..., Any], source: Any) -> Any:
        try:
            return load(source)
        except ValueError as error:
            if "allow_pickle" not in str(error):
                raise
            return np.empty(0, object)

    try:
        loaded = unless_pickled(np.load, io.BytesIO(data))
        single = isinstance(loaded, np.ndarray)
        arrays = {"arr_0": loaded} if single else {name: unless_pickled(loaded.get, name) for name in loaded.files}
    except (ValueError, OSError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise PinnionError(f"{path} is damaged ({error}). Save or copy it again.") from None
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise PinnionError(f"{path} is a spreadsheet or another archive, which pinnion does not read. {_CONVERT}")
    return arrays


def _from_arrays(path: str, arrays: dict[str, np.ndarray]) -> Table:
    names = None if all(name == f"arr_{index}" for index, name in enumerate(arrays)) else list(arrays)
    columns = list(arrays.values())
    whole = columns[0] if len(columns) == 1 else None
    if whole is not None and whole.dtype.names:
        names, columns, whole = list(whole.dtype.names), [whole[name] for name in whole.dtype.names], None
    elif whole is not None and names is None and whole.ndim == 2:
        columns = list(whole.T)

    def read(index: int) -> np.ndarray:
        return checked(columns[index], f"{path}, " + (f"array '{names[index]}'" if names else f"column {index + 1}"))

    numeric = [index for index, column in enumerate(columns) if column.dtype.kind in "biufc"]
    if not numeric:
        raise PinnionError(f"{path} holds no numbers, only text or pickled objects. Save numeric arrays in it.")
    return Table(path, names, len(columns), numeric, read, None if whole is None else lambda: checked(whole, path))
