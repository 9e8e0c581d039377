"""Opening the artifact that a command names."""

from __future__ import annotations

import argparse

from pinnion import runtime
from pinnion.runtime.support.processor import allowed_cores


def load(options: argparse.Namespace) -> runtime.Model:
    """With the command's --device, --threads and --checkpoint."""
    net = runtime.load(options.artifact, device=options.device, threads=options.threads or allowed_cores())
    if options.checkpoint:
        net.restore(options.checkpoint)
    return net
