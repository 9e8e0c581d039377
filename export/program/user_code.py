"""Finding the user's own line behind a failure."""

from __future__ import annotations

import contextlib
import linecache
import traceback
from collections.abc import Iterable, Iterator, Mapping

from pinnion.runtime import PinnionError
from pinnion.runtime.format.manifest import Array
from pinnion.runtime.support.user_files import is_users


def users_line(frames: Iterable[tuple[str, int | None]]) -> str:
    """ " at FILE:LINE (`source`)" for the first (file, line) that is not in a library, or nothing."""
    for file, line in frames:
        if line and is_users(file):
            source = linecache.getline(file, line).strip()
            return f" at {file}:{line}" + (f" (`{source}`)" if source else "")
    return ""


@contextlib.contextmanager
def blamed(inputs: Mapping[str, Array]) -> Iterator[None]:
    """Turn a failure of the user's code under tracing into a message that has their line."""
    try:
        yield
    except (PinnionError, Warning):
        raise
    except MemoryError as error:
        raise PinnionError(f"Tracing ran out of memory ({error}). Make the inputs or the model smaller.") from error
    except Exception as error:
        frames = reversed(traceback.extract_tb(error.__traceback__))
        where = users_line((frame.filename, frame.lineno) for frame in frames)
        given = ", ".join(f"{name}: {array}" for name, array in inputs.items())
        first_line = str(error).strip().partition("\n")[0]
        raise PinnionError(
            f"Tracing failed{where}: {type(error).__name__}: {first_line}\n"
            f"The code must run under jax.jit{f' on the declared inputs ({given})' if given else ''}."
        ) from error
