"""Checkpoints: a program's state as one safetensors file that carries its own checksum.

The metadata holds "format", "identity" (the manifest's) and "crc32": eight hex digits, the CRC-32 of every array's
bytes, taken in the bytewise order of their UTF-8 names. The native library reads and writes the same file.
Both also read a file in which another tool has put bfloat16, by its names and shapes alone.
"""

from __future__ import annotations

import os
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from pinnion.runtime.support.errors import PinnionError
from pinnion.runtime.support.files import write_atomically

from .manifest import STEP, Array, Manifest, from_stored, to_stored
from .slots import TRAINING_ONLY, is_under

FORMAT = 1  # of checkpoints, which is apart from that of artifacts

_READABLE = ("BF16", "F16", "F32", "F64", "I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64")


def write(path: str | os.PathLike[str], manifest: Manifest, state: Mapping[str, np.ndarray]) -> None:
    stored = {name: to_stored(state[name]) for name in manifest.state}
    metadata = {"format": str(FORMAT), "identity": manifest.identity, "crc32": _checksum(stored)}
    write_atomically(Path(path), safetensors.numpy.save(stored, metadata))


def read(path: str | os.PathLike[str], manifest: Manifest) -> dict[str, np.ndarray]:
    """The state in a checkpoint. A program that does not train also takes its weights from one that does."""
    stored, metadata, widened = _load(Path(path), manifest.state)
    remedy = "Use a checkpoint that was saved from this model, or set_state() to copy chosen arrays."
    foreign = f"{path} is a checkpoint of another model than '{manifest.name}'"
    if manifest.identity and metadata.get("identity", "") not in ("", manifest.identity):
        raise PinnionError(f"{foreign}: it was trained on a different problem. {remedy}")
    for name, array in manifest.state.items():
        if name not in stored:
            raise PinnionError(f"{foreign}: it has no '{name}'. {remedy}")
        if name in widened and array.stored.dtype == "float64":
            stored[name] = stored[name].astype("float64")
        if (found := Array(stored[name].shape, stored[name].dtype.name)) != array.stored:
            raise PinnionError(f"{foreign}: its '{name}' is {found}, not {array.stored}. {remedy}")
    for name in sorted(stored.keys() - manifest.state.keys()):
        if STEP in manifest.state or not is_under(name, TRAINING_ONLY):
            raise PinnionError(f"{foreign}: it also holds '{name}'. {remedy}")
    return {name: from_stored(stored[name], array.dtype) for name, array in manifest.state.items()}


def steps_taken(path: Path) -> int:
    """The step count in a checkpoint of any model."""
    return int(_load(path, {})[0].get(STEP, 0))


def _load(path: Path, expected: Mapping[str, Array]) -> tuple[dict[str, np.ndarray], dict[str, str], set[str]]:
    """The arrays, the metadata, and the names of the arrays that were bfloat16 and are now float32."""
    if not os.path.isfile(path):
        raise PinnionError(f"The checkpoint {path} is missing. Check the path, or copy the file again.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            types = {name: file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118 (not iterable)
            for name, dtype in types.items():
                if dtype not in _READABLE:
                    raise PinnionError(f"{path} holds '{name}' as {dtype}. Convert it, and give it to set_state().")
            stored = {name: file.get_tensor(name) for name in types if types[name] != "BF16"}
        widened = _bfloat16(path) if "BF16" in types.values() else {}
    except OSError:
        raise PinnionError(f"Cannot read the checkpoint {path}. Check its permissions and its size.") from None
    except (safetensors.SafetensorError, TypeError, ValueError, AttributeError) as error:
        raise PinnionError(
            f"The checkpoint {path} is damaged ({error}). Copy it again, or use an earlier one."
        ) from None
    ours = "crc32" in metadata and metadata.get("format", "").isdecimal()
    if not ours and not widened:
        raise PinnionError(
            f"{path} is not a pinnion checkpoint. Read its arrays yourself and give them to set_state()."
        )
    if ours and int(metadata["format"]) > FORMAT:
        raise PinnionError(
            f"{path} has format {metadata['format']}, newer than this pinnion's {FORMAT}. Upgrade pinnion."
        )
    if not widened and metadata["crc32"] != _checksum(stored):  # else it is of the arrays before they were rounded
        for name, array in expected.items():
            if name in stored and stored[name].dtype != array.stored.dtype:
                raise PinnionError(
                    f"The checkpoint {path} was converted after it was saved: its '{name}' is {stored[name].dtype}, "
                    f"where the model has {array.stored.dtype}. Use the original, or read its arrays yourself and "
                    "give them to set_state()."
                )
        raise PinnionError(f"The checkpoint {path} is damaged (wrong checksum). Copy it again, or use an earlier one.")
    return stored | widened, metadata, set(widened)


def _bfloat16(path: Path) -> dict[str, np.ndarray]:
    """NumPy has no such type. It is the upper half of a float32."""
    return {
        name: (np.frombuffer(tensor["data"], "<u2").astype("uint32") << 16).view("float32").reshape(tensor["shape"])
        for name, tensor in safetensors.deserialize(path.read_bytes())
        if tensor["dtype"] == "BF16"
    }


def _checksum(stored: Mapping[str, np.ndarray]) -> str:
    crc = 0
    for name in sorted(stored, key=str.encode):
        crc = zlib.crc32(stored[name].reshape(-1).data, crc)
    return f"{crc:08x}"
