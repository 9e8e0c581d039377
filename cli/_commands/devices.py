"""`pinnion devices`."""

from __future__ import annotations

import argparse
import sys

from pinnion import runtime
from pinnion.runtime import trial


def run(options: argparse.Namespace) -> None:
    for name, description in runtime.devices().items():
        print(f"{name:9} {description}")
    for why in trial.unavailable().values():
        print(why, file=sys.stderr)
