"""IREE's runtime bindings: the extension alone.

`iree.runtime` only adds helpers that are not used here, and importing them takes a sixth of a process's time to its
first result. The extension's path is IREE's own business, which the pin on its minor version makes safe.
"""

import re

from iree._runtime.libs import _runtime as iree

__all__ = ["iree", "reason"]

# The bindings report objects that are alive at exit as leaks, and a loaded model usually is.
iree.disable_leak_checker()


def reason(error: Exception) -> str:
    """The telling part of one of IREE's messages, without its source paths and its stack."""
    return re.sub(r"\S+\.(?:c|cc|h):\d+: ", "", str(error).partition("\n")[0]).strip()[:300]
