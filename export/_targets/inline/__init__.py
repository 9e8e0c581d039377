"""The `inline` target: a program's stored StableHLO for one row, as source that a host compiles into its own kernel.

_graph     StableHLO text -> operations on tensors
_lower     those -> loops and scalar expressions (`_code`), fused as `_fusion` decides
_printers  that one form, printed for the header, the module and Numba
"""

from __future__ import annotations

from pinnion.export._targets.base import Compiled, Request, Target
from pinnion.runtime.format.manifest import BuiltTarget


class Inline(Target):
    backend = folder = forms = "inline"
    uses_iree = False

    def write(self, request: Request, compiled: Compiled) -> BuiltTarget:
        from ._build import build  # on demand: most builds do not need it

        return build(request.folder, request.manifest)
