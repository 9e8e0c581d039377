"""Running one command, and turning its failure into a message and an exit code."""

from __future__ import annotations

import importlib
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from ._failures import describe
from ._parser import parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run `pinnion` with these arguments, or the process's own, and return its exit code."""
    options = parser().parse_args(argv)
    try:
        # Each command is a module, imported only now, so that it pays for no other command's packages.
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"pinnion: warning: {message}", file=sys.stderr)
            code = importlib.import_module(f"{__package__}._commands.{options.command}").run(options)
        sys.stdout.flush()
        return code or 0
    except KeyboardInterrupt:
        print("pinnion: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `pinnion predict ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:
        print(describe(error, options.traceback), file=sys.stderr)
        return 1
