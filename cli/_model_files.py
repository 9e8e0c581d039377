"""An ONNX or PyTorch file as a program, for `pinnion export`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pinnion.runtime import PinnionError

from ._parser import Declaration

_SUFFIXES = (".onnx", ".pt", ".pt2", ".pth", ".ts", ".torchscript", ".ckpt", ".keras", ".h5")


class ModelFile:
    def __init__(self, text: str) -> None:
        self.path = Path(text)
        self.default_output = Path("artifacts", self.path.stem)

    @staticmethod
    def is_one(text: str) -> bool:
        return Path(text).suffix.lower() in _SUFFIXES

    def program(self, given: Sequence[Declaration], derivatives: bool) -> Any:
        from pinnion import export

        if len({each.name for each in given}) < len(given):
            raise PinnionError("Two of the --input options have the same name. Give each input once.")
        suffix = self.path.suffix.lower()
        if suffix in (".onnx", ".keras", ".h5"):  # which says how to convert the last two
            model = export.from_onnx(self.path)
        elif suffix == ".pt2" or not given:
            model = export.from_torch(self.path)
        else:
            model = export.from_torch(self.path, {each.name: _declared(each, None) for each in given})
        inputs = model.inputs
        if unknown := [each.name for each in given if each.name not in inputs]:
            if len(given) != len(inputs) or len(unknown) < len(given):
                raise PinnionError(
                    f"{self.path} has no input '{unknown[0]}'. Name one of its own ({', '.join(inputs)}), "
                    "or give all of them in order under new names."
                )
            inputs = {each.name: array for each, array in zip(given, inputs.values(), strict=True)}
        inputs |= {each.name: _declared(each, inputs[each.name].dtype) for each in given}
        try:
            return export.inference(model, inputs, derivatives=derivatives)
        except PinnionError as error:
            if "--input" in str(error):
                raise
            name = next(iter(inputs))
            raise PinnionError(
                f"{error}\nThe inputs were {', '.join(f'{key}: {array}' for key, array in inputs.items())}. To declare "
                f"others, give their sizes, as in --input {name}=n,60,4 for rows or --input {name}=1,60,4 for one size."
            ) from error


def _declared(given: Declaration, dtype: str | None) -> Any:
    from pinnion import export

    declare: Any = export.rows if given.rows else export.grid if None in given.shape else export.fixed
    return declare(*given.shape, dtype=given.dtype or dtype or "float32")
