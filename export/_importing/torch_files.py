"""Reading PyTorch's files without unpickling arbitrary objects."""

from __future__ import annotations

import ast
import io
import json
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from pinnion.runtime import PinnionError

from .extras import first_line

_SAVE = "Give export.from_torch the module itself, or save it with torch.jit.script(model).save(path)"
_PARTS = re.compile(
    r"archive_format|archive_version|byteorder|\.data/.*|models/model\.json|data/(weights|constants)/.*"
)
_SAMPLES = "data/sample_inputs/model.pt"
_OPERATOR = re.compile(r"torch\.ops\.\w+\.\w+(\.\w+)?|torch\._?sym_\w+|(_operator|math)\.[a-z_]+")
_NAME = re.compile(r"[\w.\-]*")
_ARITHMETIC = ast.Expression, ast.Call, ast.keyword, ast.Name, ast.Load, ast.Constant, ast.UnaryOp, ast.unaryop


def load(path: Path) -> torch.jit.ScriptModule | torch.export.ExportedProgram:
    try:
        if not zipfile.is_zipfile(path):
            raise _not_a_model(path)
        with zipfile.ZipFile(path) as archive:
            parts = {name.partition("/")[2]: name for name in archive.namelist()}
            if "archive_format" in parts:
                return _program(path, {part: archive.read(name) for part, name in parts.items()})
            if "constants.pkl" not in parts:
                raise _not_a_model(path)
            if damaged := archive.testzip():
                raise ValueError(f"{damaged} fails its checksum")
        return torch.jit.load(path, map_location="cpu")  # its reader builds only tensors and TorchScript's own types
    except PinnionError:
        raise
    except Exception as error:
        raise _damaged(path, error) from None


def _damaged(path: Path, error: Exception) -> PinnionError:
    return PinnionError(
        f"{path} is damaged, or is not a model that this PyTorch reads ({first_line(error)}). Copy or save it again."
    )


def _not_a_model(path: Path) -> PinnionError:
    if path.suffix.lower() == ".onnx":
        return PinnionError(f"{path} is not a PyTorch file. Give an ONNX file to export.from_onnx.")
    with path.open("rb") as file:
        if not file.read(4).startswith((b"\x80", b"PK")):
            return _damaged(path, ValueError("it is neither TorchScript nor a .pt2"))
    try:
        held = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        return PinnionError(
            f"{path} holds pickled Python objects, as from torch.save(model). Reading it could run any code, so "
            f"pinnion does not. If you trust it, load it yourself. {_SAVE}."
        )
    what = "a state_dict: weights" if isinstance(held, Mapping) else "data"
    return PinnionError(f"{path} holds {what} with no model. Make the module, and call its load_state_dict. {_SAVE}.")


def _program(path: Path, parts: dict[str, bytes]) -> torch.export.ExportedProgram:
    """`torch.export.load` would unpickle objects, evaluate text and load libraries. It gets a copy with none."""

    def refuse(what: str) -> PinnionError:
        return PinnionError(f"{path} holds {what}. Reading it could run any code, so pinnion does not. {_SAVE}.")

    if "models/model.json" not in parts:
        raise refuse("compiled code, and no exported program")
    kept = {part: data for part, data in parts.items() if _PARTS.fullmatch(part)}
    for part, data in kept.items():
        if part.endswith(".json"):
            kept[part] = json.dumps(json.loads(data, object_hook=_on_cpu)).encode()
        if part.endswith("_config.json"):
            for name, payload in json.loads(data)["config"].items():
                if payload["use_pickle"] or not re.fullmatch(r"(weight|tensor)_\d+", payload["path_name"]):
                    raise refuse(f"'{name}' as a pickled object")
    for part in [part for part in parts if part == _SAMPLES or (part in kept and part.endswith(".pt"))]:
        try:
            held = torch.load(io.BytesIO(parts[part]), map_location="cpu", weights_only=True) if parts[part] else ()
        except pickle.UnpicklingError:
            raise refuse(f"pickled objects in {part}") from None
        torch.save(held, tensors := io.BytesIO())
        kept[part] = tensors.getvalue()
    for key, text in _texts(json.loads(kept["models/model.json"])):
        if not _is_plain(key, text):
            raise refuse(f"code ({text[:80]!r})")
    with zipfile.ZipFile(copy := io.BytesIO(), "w") as archive:
        for part, data in kept.items():
            archive.writestr(f"model/{part}", data)
    copy.seek(0)
    return torch.export.load(copy)


def _on_cpu(record: dict[str, Any]) -> dict[str, Any]:
    """A program that was saved on a GPU is read without one."""
    return {"type": "cpu", "index": None} if record.keys() == {"type", "index"} else record


def _texts(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict | list):
        for inner, each in value.items() if isinstance(value, dict) else ((key, each) for each in value):
            yield from _texts(each, inner)


def _is_plain(key: str, text: str) -> bool:
    """Whether text that PyTorch will evaluate, or write into Python source, is only what it should be."""
    if key in ("target", "as_operator"):
        return bool(_OPERATOR.fullmatch(text))
    if key == "expr_str":  # SymPy's spelling, as in Mul(Integer(2), Symbol('s0', integer=True))
        nodes = list(ast.walk(ast.parse(text, mode="eval")))
        names = all(
            node.id[0].isupper() or node.id in ("oo", "true", "false") for node in nodes if isinstance(node, ast.Name)
        )
        words = all(_NAME.fullmatch(str(node.value)) for node in nodes if isinstance(node, ast.Constant))
        return names and words and all(isinstance(node, _ARITHMETIC) for node in nodes)
    return not key.endswith(("name", "names")) or bool(_NAME.fullmatch(text))
