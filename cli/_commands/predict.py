"""`pinnion predict`."""

from __future__ import annotations

import argparse
import csv
import io
import math
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from pinnion.cli._inputs import column_names, read_inputs
from pinnion.cli._loading import load
from pinnion.runtime import PinnionError
from pinnion.runtime.data import netcdf
from pinnion.runtime.support.files import write_atomically

_SEPARATORS = {".csv": ",", ".tsv": "\t", ".txt": " ", ".dat": " "}
_NETCDF = (".nc", ".h5", ".hdf5")


def run(options: argparse.Namespace) -> None:
    output: Path | None = options.output
    suffix = output.suffix.lower() if output else ".csv"
    if suffix not in (known := (".npy", ".npz", *_NETCDF, *_SEPARATORS)):
        raise PinnionError(f"Cannot tell what to write to {output}. End it in one of {', '.join(known)}.")
    if output and output.exists() and options.input.exists() and output.samefile(options.input):
        raise PinnionError(f"{output} is the input, and would be lost. Give -o another name.")
    net = load(options)
    names = list(outputs := net.manifest.entries["predict"].outputs)
    if suffix == ".npy" and len(names) > 1:
        raise PinnionError(f"A .npy file holds one array, but the model gives {', '.join(names)}. Use .npz or .csv.")
    result = net(**read_inputs(options.input, net.manifest, "predict", options.columns))
    fields = net.manifest.metadata.get("fields", ())  # a PINN's one output is named after its field
    results = result if isinstance(result, dict) else {fields[0] if len(fields) == 1 else names[0]: result}
    for name, values in results.items():
        if not np.isfinite(values).all():
            print(f"pinnion: warning: '{name}' has values that are not finite.", file=sys.stderr)
    if output is None:
        sys.stdout.write(_text(results, ","))
    elif suffix in _SEPARATORS:
        write_atomically(output, _text(results, _SEPARATORS[suffix]).encode())
    elif suffix in _NETCDF:
        write_atomically(output, netcdf.dumped(results, any(array.rows for array in outputs.values())))
    else:
        write_atomically(output, _npy(*results.values()) if suffix == ".npy" else _npz(results))


def _npy(array: np.ndarray) -> bytes:
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def _npz(results: Mapping[str, np.ndarray]) -> bytes:
    """Not by `numpy.savez`, whose own keywords an output could be named after."""
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, array in results.items():
            archive.writestr(f"{name}.npy", _npy(array))
    return file.getvalue()


def _text(results: Mapping[str, np.ndarray], separator: str) -> str:
    """A line for each row, with the fewest digits that give back the same bits."""
    columns: list[tuple[str, np.ndarray]] = []
    for name, values in results.items():
        values = np.atleast_1d(values.astype(np.uint8) if values.dtype == bool else values)
        flat = values.reshape(len(values), math.prod(values.shape[1:]))
        for label, column in zip(column_names(name, values.shape[1:]), flat.T, strict=True):
            is_complex = column.dtype.kind == "c"
            columns += [(f"{label}_re", column.real), (f"{label}_im", column.imag)] if is_complex else [(label, column)]
    if len({len(column) for _, column in columns}) > 1:
        raise PinnionError("The model's outputs differ in length, so they make no table. Write them with -o FILE.npz.")
    text = io.StringIO()
    text.write("# " if separator == " " else "")  # as numpy.loadtxt and gnuplot expect
    writer = csv.writer(text, delimiter=separator, lineterminator="\n")
    # A spreadsheet would take these for formulas.
    writer.writerow(f"'{label}" if label.lstrip().startswith(tuple("=+-@")) else label for label, _ in columns)
    writer.writerows(zip(*(column.astype(str).tolist() for _, column in columns), strict=True))
    return text.getvalue()
