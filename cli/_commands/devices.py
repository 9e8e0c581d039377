"""`pinnion devices`."""

from __future__ import annotations

import argparse

from pinnion import runtime


def run(options: argparse.Namespace) -> None:
    for name, description in runtime.devices().items():
        print(f"{name:9} {description}")
