"""HDF5 files, through h5py. The NetCDF library refuses many that are valid, and crashes on some."""

from __future__ import annotations

import functools
import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from pinnion.runtime.support.errors import PinnionError

from . import netcdf
from .columns import Table

_SIGNATURE = b"\x89HDF"
_FAULTS = (OSError, KeyError, RuntimeError, TypeError, ValueError)  # h5py has no exception of its own


def is_hdf5(data: bytes) -> bool:
    """A user block of 512, 1024, 2048, ... bytes may come first."""
    return data.startswith(_SIGNATURE) or any(data.startswith(_SIGNATURE + b"\r\n\x1a\n", 512 << n) for n in range(32))


def parse(path: str, data: bytes) -> Table:
    """Each dataset is a column, and so is each field of a compound one."""
    h5py = netcdf.library("h5py")
    try:
        file = h5py.File(io.BytesIO(data))
        members = dict(_members(h5py, file))
        datasets = [member for member in members.values() if not isinstance(member, str)]
        is_netcdf = "_NCProperties" in file.attrs or any("_Netcdf4Dimid" in dataset.attrs for dataset in datasets)
        if is_netcdf and len(datasets) == len(members) and all(map(_suits_netcdf, datasets)):
            return netcdf.parse(path, data)
        variables = [variable for name, member in members.items() for variable in _variables(name, member, is_netcdf)]
    except _FAULTS as error:
        if isinstance(error, PinnionError):
            raise
        raise PinnionError(f"{path} is damaged ({error}). Save or copy it again.") from None
    return netcdf.table(path, variables)


def _members(h5py: Any, group: Any, prefix: str = "", above: tuple[Any, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Each dataset by its path, or else why it has no values. That is no fault until it is wanted."""
    for name in group:
        place = f"{prefix}{name}"
        if isinstance(group.get(name, getlink=True), h5py.ExternalLink):
            yield place, "is a link to another file"
        elif (member := group.get(name)) is None:
            yield place, "is a link to nothing"
        elif isinstance(member, h5py.Group) and member not in (*above, group):
            yield from _members(h5py, member, f"{place}/", (*above, group))
        elif isinstance(member, h5py.Dataset):
            try:
                _ = member.dtype
            except (TypeError, ValueError):
                yield place, "has a type that NumPy lacks"
                continue
            if member.is_virtual and any(source.file_name != "." for source in member.virtual_sources()):
                yield place, "is a view of other files"
            else:
                yield place, "is empty" if member.shape is None else member


def _suits_netcdf(dataset: Any) -> bool:
    """Whether the NetCDF library can read it. h5py can add to a NetCDF-4 file what it cannot."""

    def known(dtype: np.dtype) -> bool:
        return all(known(dtype[name].base) for name in dtype.names) if dtype.names else dtype.char not in "egG"

    return known(dataset.dtype.base) and dataset.compression != "lzf"


def _variables(name: str, dataset: Any, is_netcdf: bool) -> Iterator[netcdf.Variable]:
    if isinstance(dataset, str):
        yield netcdf.Variable(name, False, None, dataset)
    elif "not a netCDF variable" not in str(dataset.attrs.get("NAME")):
        # Only dimension scales tell a grid's axes from a list of points.
        scales = [dataset if dataset.is_scale else next(iter(axis.values()), None) for axis in dataset.dims]
        axes = tuple(scale.name.lstrip("/") if scale else "" for scale in scales)
        dtype = dataset.dtype.base
        for field in dtype.names or [None]:
            numeric = (dtype[field].base if field else dtype).kind in "biufc"
            read = functools.partial(_values, dataset, field, is_netcdf)
            yield netcdf.Variable(f"{name}/{field}" if field else name, numeric, axes if all(axes) else None, read)


def _values(dataset: Any, field: str | None, is_netcdf: bool) -> np.ndarray:
    """With NetCDF's conventions, where attributes ask for them. Without one, no value marks a gap."""
    values, attributes = np.asarray(dataset[field] if field else dataset[()]), dataset.attrs
    if values.dtype.kind not in "iufc":
        return values
    fill = attributes.get("_FillValue", dataset.fillvalue if is_netcdf and not field and dataset.fillvalue else ())
    missing = np.isin(values, fill) | np.isin(values, attributes.get("missing_value", ()))
    if values.dtype.kind == "i" and "true" in str(attributes.get("_Unsigned")).lower():
        values = values.view(values.dtype.str.replace("i", "u"))
    low, high = attributes.get("valid_range", (attributes.get("valid_min"), attributes.get("valid_max")))
    for bound, beyond in ((low, np.less), (high, np.greater)):
        if bound is not None:
            missing = missing | beyond(values, np.squeeze(np.asarray(bound, float)))
    if "scale_factor" in attributes or "add_offset" in attributes:
        scale, offset = (np.asarray(attributes.get(*key), float) for key in (("scale_factor", 1), ("add_offset", 0)))
        values = values * scale.squeeze() + offset.squeeze()
    return np.ma.masked_array(values, missing)
