"""NetCDF and HDF5 files, through the netCDF4 package. A NetCDF-4 file is an HDF5 file, so it serves for both."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pinnion.runtime.support.errors import PinnionError

from .columns import Table, checked

MAGIC = (b"\x89HDF", b"CDF\x01", b"CDF\x02", b"CDF\x05")


def parse(path: str, data: bytes) -> Table:
    """Each variable is a column, with its `scale_factor` and `add_offset` applied. A fill value is a missing one."""
    try:
        variables = list(_variables(_library().Dataset("data", memory=data, auto_complex=True)))
    except OSError as error:
        raise PinnionError(f"{path} is damaged ({error.strerror}). Save or copy it again.") from None
    short = [variable.name for variable in variables]
    names = [v.name if short.count(v.name) == 1 else f"{v.group().path}/{v.name}".lstrip("/") for v in variables]
    numeric = [index for index, variable in enumerate(variables) if np.dtype(variable.dtype).kind in "biufc"]
    if not numeric:
        raise PinnionError(f"{path} holds no numbers. Save numeric arrays in it.")

    def read(index: int) -> np.ndarray:
        place = f"{path}, variable '{names[index]}'"
        try:
            values = np.ma.asarray(variables[index][...])
        except (IndexError, OSError, RuntimeError) as error:
            raise PinnionError(f"{place} cannot be read ({error}). Save or copy the file again.") from None
        if np.ma.is_masked(values):
            where = np.argwhere(values.mask)[0].tolist()
            raise PinnionError(f"{place} is missing at index {where}. Fill it in, or leave that row out.")
        return checked(values.data, place)

    whole = functools.partial(read, 0) if len(variables) == 1 else None
    return Table(path, names, len(names), numeric, read, whole, axes=[variable.dimensions for variable in variables])


def dumped(arrays: Mapping[str, np.ndarray], has_rows: bool) -> bytes:
    """A NetCDF-4 file with a variable for each array. With `has_rows`, they share their first dimension."""
    with tempfile.TemporaryDirectory() as folder:  # one that is made in memory cannot be added to later
        with _library().Dataset(path := Path(folder, "results"), "w", auto_complex=True) as file:
            for name, array in arrays.items():
                axes = ["row" if has_rows and not axis else f"axis{axis}_of_{name}" for axis in range(array.ndim)]
                stored = {"bool": "uint8", "float16": "float32"}.get(array.dtype.name, array.dtype.name)
                try:
                    for axis, size in zip(axes, array.shape, strict=True):
                        if axis not in file.dimensions:
                            file.createDimension(axis, size)
                    file.createVariable(name, stored, axes, fill_value=False)[...] = array.astype(stored)
                except RuntimeError as error:
                    raise PinnionError(f"NetCDF cannot hold the output '{name}' ({error}). Use .npz.") from None
        return path.read_bytes()


def _variables(group: Any) -> Iterator[Any]:
    yield from group.variables.values()
    for inner in group.groups.values():
        yield from _variables(inner)


def _library() -> Any:
    try:
        import netCDF4
    except ModuleNotFoundError:
        raise PinnionError("NetCDF and HDF5 files need one more package. Run: pip install netCDF4") from None
    return netCDF4
