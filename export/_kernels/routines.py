"""Linear algebra that has kernels of its own. The legaliser puts each in a function whose name `ROUTINE` matches."""

from __future__ import annotations

import re
from collections.abc import Callable

ROUTINE = re.compile(r"pinnion_(cholesky|solve_(lower|upper)(_transposed)?)")

_DEFINITION = re.compile(
    rf'func\.func private @"?(?P<name>[\w.]*{ROUTINE.pattern}\w*)"?\((?P<arguments>.*)\) -> (?P<result>\S+)'
    r" {\n(?:   .*\n)*  }\n"
)


def without_routines(text: str, has_kernel: Callable[[str, str], bool] = lambda name, result: True) -> str:
    """StableHLO in which they are declared, and not defined. `has_kernel` takes a name and the result's type."""

    def declared(match: re.Match[str]) -> str:
        name, arguments, result = match["name"], match["arguments"], match["result"]
        if not has_kernel(name, result):
            return match[0]
        values, types = ", ".join(re.findall(r"%\w+", arguments)), re.sub(r"%\w+: ", "", arguments)
        return f"""flow.func private @{name}_kernel({arguments}) -> {result}
            func.func private @{name}({arguments}) -> {result} {{
              %result = flow.call @{name}_kernel({values}) : ({types}) -> {result}
              return %result : {result}
            }}\n"""

    return _DEFINITION.sub(declared, text)
