"""NetCDF files, through the netCDF4 package, and the table that their variables or HDF5's make."""

from __future__ import annotations

import functools
import importlib
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pinnion.runtime.support.errors import PinnionError

from .columns import Table, checked

MAGIC = (b"CDF\x01", b"CDF\x02", b"CDF\x05")  # NetCDF-4 has HDF5's


class Variable(NamedTuple):
    path: str  # as in "group/name"
    numeric: bool
    axes: tuple[str, ...] | None
    values: Callable[[], np.ndarray] | str  # masked where they are missing; or else why there are none


def parse(path: str, data: bytes) -> Table:
    """Each variable is a column, with its `scale_factor` and `add_offset` applied. A fill value is a missing one."""
    try:
        return table(path, list(_variables(library("netCDF4").Dataset("data", memory=data, auto_complex=True))))
    except OSError as error:
        raise PinnionError(f"{path} is damaged ({error.strerror}). Save or copy it again.") from None


def table(path: str, variables: list[Variable]) -> Table:
    paths = [variable.path for variable in variables]
    short = [full.rpartition("/")[2] for full in paths]
    names = [name if short.count(name) == 1 else full for name, full in zip(short, paths, strict=True)]

    def read(index: int) -> np.ndarray:
        place, source = f"{path}, variable '{names[index]}'", variables[index].values
        if isinstance(source, str):
            raise PinnionError(f"{place} {source}. Save its numbers in this file.")
        try:
            values = np.ma.asarray(source())
        except (IndexError, OSError, RuntimeError, TypeError, ValueError) as error:
            raise PinnionError(
                f"{place} cannot be read ({error}). Save or copy the file again, with gzip's compression or none."
            ) from None
        if np.ma.is_masked(values):
            where = np.argwhere(values.mask)[0].tolist()
            raise PinnionError(f"{place} is missing at index {where}. Fill it in, or leave that row out.")
        return checked(values.data, place)

    numeric = [index for index, variable in enumerate(variables) if variable.numeric]
    if not numeric:
        causes = "".join(f": '{v.path}' {v.values}" for v in variables[:1] if isinstance(v.values, str))
        raise PinnionError(f"{path} holds no numbers{causes}. Save numeric arrays in it.")
    whole = functools.partial(read, 0) if len(variables) == 1 else None
    return Table(path, names, len(names), numeric, read, whole, axes=[v.axes for v in variables], paths=paths)


def dumped(arrays: Mapping[str, np.ndarray], has_rows: bool) -> bytes:
    """A NetCDF-4 file with a variable for each array. With `has_rows`, they share their first dimension."""
    with tempfile.TemporaryDirectory() as folder:  # one that is made in memory cannot be added to later
        with library("netCDF4").Dataset(path := Path(folder, "results"), "w", auto_complex=True) as file:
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


def _variables(group: Any) -> Iterator[Variable]:
    for name, variable in group.variables.items():
        numeric, read = np.dtype(variable.dtype).kind in "biufc", functools.partial(variable.__getitem__, ...)
        yield Variable(f"{group.path}/{name}".lstrip("/"), numeric, variable.dimensions, read)
    for inner in group.groups.values():
        yield from _variables(inner)


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        raise PinnionError(f"NetCDF and HDF5 files need {name}. Run: pip install netCDF4 h5py") from None
