"""Reading an artifact's manifest, and refusing a damaged artifact before any of its code runs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import types
import typing
from pathlib import Path, PurePosixPath
from typing import Any

from pinnion.runtime.support.errors import PinnionError
from pinnion.runtime.support.files import leftovers

from .launches import Kernels
from .manifest import CHECKS, DTYPES, FAMILIES, FORMAT, MANIFEST, BuiltTarget, Entry, Manifest

_LARGEST_ARRAY = 1 << 38  # bytes; more than any device holds
_LARGEST_FILE = 1 << 35
_LARGEST_MANIFEST = 1 << 26
_REMEDY = "Copy the artifact again, or export it again."


def write_manifest(folder: Path, manifest: Manifest) -> None:
    fields = dataclasses.asdict(manifest)
    fields = json.loads(json.dumps({"format": fields.pop("format"), **fields}))
    text = json.dumps({**fields, "checksum": _digest(fields)}, indent=1) + "\n"
    if len(text) > _LARGEST_MANIFEST:
        raise PinnionError(
            f"The manifest would take {len(text) >> 20} MB, over the limit of {_LARGEST_MANIFEST >> 20}. "
            "Give the program less metadata. A solution with thousands of slabs needs a larger network."
        )
    (folder / MANIFEST).write_text(text)


def read_manifest(folder: str | os.PathLike[str]) -> Manifest:
    """The manifest of an artifact, checked in itself. `check_files` checks the rest of the folder."""
    path = Path(folder) / MANIFEST
    if not os.path.isfile(path):
        raise PinnionError(f"{folder} is not an artifact: {_why_absent(Path(folder))}")
    try:
        if path.stat().st_size > _LARGEST_MANIFEST:
            raise ValueError("it is absurdly large")
        fields = json.loads(path.read_bytes())
        if not isinstance(fields, dict) or not isinstance(fields.get("format"), int) or fields["format"] < 1:
            raise ValueError("it names no format")
        if fields["format"] > FORMAT:
            raise PinnionError(
                f"{folder} has format {fields['format']}, newer than this pinnion's {FORMAT}. Upgrade pinnion."
            )
        checksum = fields.pop("checksum", None)
        manifest: Manifest = _decode(Manifest, fields, "manifest")
        _check_sense(manifest)
        if checksum != _digest(fields):
            raise ValueError("it has been altered: its checksum is wrong")
    except OSError as error:
        raise PinnionError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    except (ValueError, RecursionError) as error:
        raise PinnionError(f"{path} is damaged: {error}. {_REMEDY}") from None
    return manifest


def read_file(folder: Path, manifest: Manifest, name: str) -> bytes:
    """The bytes of one of the artifact's files, which are those that the manifest lists."""
    path = folder / name
    remedy = _REMEDY
    if any(name in target.files for target in manifest.targets):
        remedy = f"Copy the artifact again, or run `pinnion rebuild {folder}`."
    if not os.path.isfile(path):
        raise PinnionError(f"{path} is missing. {remedy}")
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise PinnionError(f"{path} is altered: it is absurdly large. {remedy}")
        data = path.read_bytes()
    except OSError as error:
        raise PinnionError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    if hashlib.sha256(data).hexdigest() != manifest.checksums[name]:
        raise PinnionError(f"{path} is truncated or altered: its checksum is wrong. {remedy}")
    return data


def read_kernels(folder: Path, manifest: Manifest, target: BuiltTarget) -> Kernels:
    """How a `cuda` or `hip` target runs each of its functions."""
    if len(target.files) == 1:
        stages = [stage for entry in manifest.staged for stage in entry.stages]
        names = [function.name for stage in stages for function in stage.functions if "gpu" in function.families]
        return Kernels({}, dict.fromkeys(names, "the target holds only IREE's kernels"))
    try:
        kernels: Kernels = _decode(Kernels, json.loads(read_file(folder, manifest, target.files[-1])), "it")
    except (ValueError, RecursionError) as error:
        raise PinnionError(f"{folder / target.files[-1]} is damaged: {error}. {_REMEDY}") from None
    return kernels


def check_files(folder: Path, manifest: Manifest) -> None:
    for name in manifest.checksums:
        read_file(folder, manifest, name)


def _why_absent(folder: Path) -> str:
    remedy = "Give a folder that `pinnion export` made."
    if os.path.isdir(folder):
        return (
            f"it has no {MANIFEST}. {remedy}" if os.access(folder, os.X_OK) else "you may not open it. Ask its owner."
        )
    if os.path.exists(folder):
        return f"it is a file. {remedy}"
    with contextlib.suppress(OSError):
        for old in leftovers(folder, ".old"):
            return f"a build was killed while replacing it. Rename {old}, which is the earlier artifact."
    return f"there is no such folder. {remedy}"


def _digest(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def _check_sense(manifest: Manifest) -> None:
    functions = [pair for family in FAMILIES for pair in manifest.functions(family)]
    files = {CHECKS, *(function.file for _, function in functions)}
    files.update(file for target in manifest.targets for file in target.files)
    for file in files | manifest.checksums.keys():
        if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts or "\\" in file:
            raise ValueError(f"'{file}' points outside the artifact's folder")
    if unlisted := files - manifest.checksums.keys():
        raise ValueError(f"it has no checksum for {min(unlisted)}")
    for target in manifest.targets:
        if not target.files:
            raise ValueError(f"the target {target.name} has no files")

    arrays = list(manifest.state.items())
    tiles = [(name, tile.entry) for name, entry in manifest.entries.items() for tile in entry.tiles]
    for name, entry in (*manifest.entries.items(), *tiles):
        if not (entry.stages or entry.tiles):
            raise ValueError(f"'{name}' has no stages")
        if not all([stage.functions for stage in entry.all_stages] + [loop.functions for loop in entry.loops]):
            raise ValueError(f"a stage of '{name}' has no function")
        arrays += [*entry.inputs.items(), *entry.outputs.items(), *entry.values.items()]
        if any(stage.every < 1 for stage in entry.stages):
            raise ValueError("a stage has an absurd schedule")
        if not _fits_its_grid(entry):
            raise ValueError(f"'{name}' has an absurd grid")
    for name, array in arrays:
        if array.dtype not in DTYPES:
            raise ValueError(f"'{name}' has the unknown dtype '{array.dtype}'")
        if len(array.shape) > 30 or min(array.shape, default=0) < 0 or array.nbytes > _LARGEST_ARRAY:
            raise ValueError(f"'{name}' declares the absurd size {array}")
    for entry, function in functions:
        check = manifest.checks.get(function.name)
        counts = check and (len(check.inputs), len(check.answers), len(check.tolerances))
        if counts != (len(function.inputs), len(function.outputs), len(function.outputs)):
            raise ValueError(f"{function.name} has no check vectors")
        for slot in (*function.inputs, *function.outputs):
            try:
                array = manifest.slot(entry, slot)
            except KeyError:
                raise ValueError(f"{function.name} uses the unknown slot '{slot}'") from None
            if array.rows and not 0 < function.tile <= function.rows <= _LARGEST_ARRAY // max(array.nbytes, 64):
                raise ValueError(f"{function.name} declares the absurd size of {function.rows} rows")


def _fits_its_grid(entry: Entry) -> bool:
    arrays, axes = [*entry.inputs.values(), *entry.outputs.values()], dict(enumerate(entry.axes))
    extents = [(extent, array) for array in arrays for extent in array.extents]
    return (
        bool(axes) == bool(entry.tiles)
        and all(any(axis.least) and axis.fewest > axis.lead + axis.trail for axis in entry.axes)
        and all(len(tile.periods) == len(axes) for tile in entry.tiles)
        and all(e.dim < len(a.shape) and e.axis in axes and len(e.offsets) == axes[e.axis].period for e, a in extents)
    )


_hints = functools.cache(typing.get_type_hints)


def _decode(kind: Any, value: Any, where: str) -> Any:
    """JSON as an instance of `kind`, one of the format's types."""
    if kind is Any or type(value) is kind or (kind is float and type(value) is int):
        return value
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is tuple and isinstance(value, list):
        return tuple(_decode(arguments[0], item, where) for item in value)
    if origin is dict and isinstance(value, dict):
        return {key: _decode(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    if origin is typing.Literal and value in arguments:
        return value
    if origin is types.UnionType:
        for member in arguments[:-1]:
            with contextlib.suppress(ValueError):
                return _decode(member, value, where)
        return _decode(arguments[-1], value, where)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        hints = _hints(kind)
        try:
            return kind(**{key: _decode(hints[key], item, f"{where}.{key}") for key, item in value.items()})
        except (KeyError, TypeError):
            raise ValueError(f"{where} has missing or unknown fields") from None
    raise ValueError(f"{where} has the wrong type")
