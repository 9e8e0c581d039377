"""`pinnion rebuild`."""

from __future__ import annotations

import argparse

from pinnion.runtime.format.artifact import read_manifest
from pinnion.runtime.support.progress import Progress


def run(options: argparse.Namespace) -> None:
    read_manifest(options.artifact)  # a wrong path need not wait for the compiler
    with Progress("importing the compiler"):
        from pinnion import export
    export.rebuild(options.artifact, options.target, kernels=options.kernels)
    targets = ", ".join(target.name for target in read_manifest(options.artifact).targets)
    print(f"Rebuilt {options.artifact} for {targets or 'no targets'}")
