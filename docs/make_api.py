"""Writes `api.md` from the docstrings of the public API. Run it with `make docs`."""

import inspect
import re
from pathlib import Path

from pinnion import export, runtime, train

PAGE = Path(__file__).with_name("api.md")
GUIDES = {
    export: "[Exporting](exporting.md)",
    train: "[Differential equations](pinns.md)",
    runtime: "[The runtime](runtime.md)",
}
NOT_CONSTRUCTED = (runtime.DeviceArray, runtime.Model, runtime.PinnionError, train.Solution)
INHERITED = {"terms"}  # public, though a private base has it
TOP = """\
# API reference

<!-- `make docs` writes this page. To change it, change the docstrings. -->

Every public name of the Python packages. The calls for C and Fortran are in [Embedding](embedding.md#calls)."""


class Source(str):
    """A default value, as it would be typed."""

    __repr__ = str.__str__


def signature(function):
    """With no annotations, which name private types and print differently in each Python."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        if default is not parameter.empty:
            default = Source(default.__name__ if callable(default) else repr(default).replace("'", '"'))
        if parameter.name != "self":
            parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters))


def prose(thing):
    """A docstring, in which each section such as `Args:` becomes a list."""

    def listed(section):
        items = re.findall(r"^    (\w[\w, ]*): (.*(?:\n     .*)*)", section[2], re.MULTILINE)
        lines = [f"- `{names.replace(', ', '`, `')}`: {' '.join(text.split())}" for names, text in items]
        return "\n".join(["Attributes:", ""] * (section[1] == "Attributes") + lines)

    if not thing.__doc__:
        raise ValueError(f"{getattr(thing, 'fget', thing).__qualname__} is public, and has no docstring")
    return re.sub(r"^(Args|Attributes):((?:\n    .*)+)", listed, inspect.cleandoc(thing.__doc__), flags=re.MULTILINE)


def members(cls):
    """Its methods and properties, less those of its private base, which are for the package's own use."""
    internal = {name for base in cls.__mro__[1:] for name in vars(base)} - INHERITED
    for base in cls.__mro__:
        for name, member in vars(base).items():
            public = (name == "__call__" or not name.startswith("_")) and name not in internal
            if public and (inspect.isfunction(member) or isinstance(member, property)):
                yield name, member


def entry(package, name):
    thing = getattr(package, name)
    full = f"{package.__name__.removeprefix('pinnion.')}.{name}"
    yield f"### {full}"
    if thing not in NOT_CONSTRUCTED:
        yield f"`{full}{signature(thing)}`"
    yield prose(thing)
    for key, member in members(thing) if inspect.isclass(thing) else ():
        call = "" if isinstance(member, property) else signature(member)
        yield f"#### `{name}.{key}{call}`"
        yield prose(member)


def page():
    parts = [TOP]
    for package, guide in GUIDES.items():
        parts += [f"## {package.__name__}", f"{prose(package)} The guide is {guide}."]
        for name in sorted(package.__all__, key=lambda name: (name[0].isupper(), name.lower())):
            parts += entry(package, name)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
