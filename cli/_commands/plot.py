"""`pinnion plot`."""

from __future__ import annotations

import argparse
from pathlib import Path

from pinnion.cli._loading import load
from pinnion.runtime.plot import plot
from pinnion.runtime.support.progress import Progress


def run(options: argparse.Namespace) -> None:
    with Progress(f"plotting {options.artifact}"):
        net = load(options)
        folder = options.artifact if options.artifact.name not in ("", "..") else options.artifact.resolve()
        output = options.output or Path(f"{folder}.png")
        plot(net, output)
    print(f"Wrote {output}")
