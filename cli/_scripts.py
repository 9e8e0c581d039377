"""Importing the user's script, and finding in it what a command names."""

from __future__ import annotations

import difflib
import importlib
import inspect
import os
import sys
import types
from pathlib import Path
from typing import Any

from pinnion.runtime import PinnionError

_MAKERS = {"program": "export.inference(...)", "problem": "train.Problem(...)"}


class Script:
    """SCRIPT[:NAME], where NAME is by default the `kind` of thing wanted."""

    def __init__(self, text: str, kind: str) -> None:
        self.path, colon, self.name = text.rpartition(":")
        if not (colon and self.name.isidentifier()):
            self.path, self.name = text, kind
        self._kind, self._is_file = kind, self.path.endswith(".py") or os.sep in self.path
        if self._is_file and not Path(self.path).is_file():
            raise PinnionError(f"There is no file {self.path}. Give a script and a name in it, as in model.py:{kind}.")
        self.default_output = Path("artifacts", Path(self.path).stem if self._is_file else self.path.rpartition(".")[2])

    def __str__(self) -> str:
        return f"{self.path}:{self.name}"

    def load(self) -> tuple[Any, dict[str, Any]]:
        """What it names, or what that returns if it is a function; and all that the script defines."""
        defined = vars(_import_file(Path(self.path)) if self._is_file else _import_module(self.path, self._kind))
        if self.name not in defined:
            kinds = ("Problem", "ODE", "Program")[: 2 + (self._kind == "program")]
            near = [key for key, value in defined.items() if type(value).__name__ in kinds]
            near = near or difflib.get_close_matches(self.name, defined)
            add = f"Add `{self.name} = {_MAKERS[self._kind]}`, or the like."
            raise PinnionError(
                f"{self.path} defines no '{self.name}'. {f'Did you mean {self.path}:{near[0]}?' if near else add}"
            )
        value = defined[self.name]
        return value() if inspect.isfunction(value) and not _needs_arguments(value) else value, defined


def _import_file(path: Path) -> types.ModuleType:
    """As `python FILE` would run it, beside its neighbours, but not as `__main__`."""
    module = types.ModuleType(path.stem if path.stem not in sys.modules else f"{path.stem}_script")
    module.__file__ = str(path.resolve())
    sys.modules[module.__name__] = module
    sys.path.insert(0, str(path.resolve().parent))
    sys.argv = [str(path)]
    try:
        exec(compile(path.read_bytes(), module.__file__, "exec", dont_inherit=True), vars(module))
    except SystemExit:
        raise PinnionError(f"{path} exits when imported. Put its work under `if __name__ == '__main__':`.") from None
    return module


def _import_module(name: str, kind: str) -> types.ModuleType:
    sys.path.insert(0, os.getcwd())
    absent = PinnionError(f"There is no file or module '{name}'. Give a script and a name, as in model.py:{kind}.")
    if not all(part.isidentifier() for part in name.split(".")):
        raise absent
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise absent from None
        raise


def _needs_arguments(function: types.FunctionType) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    return False
