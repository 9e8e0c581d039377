"""What the user reads when a command fails."""

from __future__ import annotations

import os
import sys
import traceback

_RUNTIME = "Install it with: pip install numpy safetensors 'iree-base-runtime==3.14.*'"
_EXPORT = "This command needs the full install. Run this in pinnion's checkout: pip install ."
_REMEDIES = {
    **dict.fromkeys(["numpy", "safetensors", "iree", "iree.runtime"], _RUNTIME),
    **dict.fromkeys(["flax", "iree.compiler", "jax", "jaxlib", "jinja2", "mpmath", "optax", "scipy", "sympy"], _EXPORT),
    "matplotlib": "Install it with: pip install matplotlib",
    "mpi4py": "Install it with: pip install mpi4py",
}


def describe(error: Exception, in_full: bool = False) -> str:
    """A mistake gets its message and the user's own lines. Only a fault in pinnion gets a traceback."""
    trace = "".join(traceback.format_exception(error))
    own = _users_frames(error)
    context = trace if in_full else "".join(traceback.format_list(own[-3:]))
    if isinstance(error, ModuleNotFoundError):
        for package, remedy in _REMEDIES.items():
            if f"{error.name}.".startswith(f"{package}.") and not sys.modules.get(package):
                return f"{context}pinnion: error: {package} is not installed. {remedy}"
    # By name, since the runtime's own import may be what failed.
    if any(kind.__name__ == "PinnionError" for kind in type(error).__mro__):
        return f"{context}pinnion: error: {error}"
    if isinstance(error, SyntaxError) and not in_full:
        return f"{context}{''.join(traceback.format_exception_only(error))}pinnion: error: the script is not Python."
    if own or isinstance(error, OSError | MemoryError):
        return f"{context}pinnion: error: {type(error).__name__}: {error}"
    return f"{trace}pinnion: error: this is a fault in pinnion. Please report it, with the lines above."


def _users_frames(error: Exception) -> list[traceback.FrameSummary]:
    try:
        from pinnion.runtime.support.user_files import is_users
    except ImportError:  # the runtime's own import failed, so none of the user's code has run
        return []
    return [f for f in traceback.extract_tb(error.__traceback__) if os.path.isfile(f.filename) and is_users(f.filename)]
