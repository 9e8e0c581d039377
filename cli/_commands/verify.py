"""`pinnion verify`."""

from __future__ import annotations

import argparse

from pinnion import runtime
from pinnion.runtime.support.progress import Progress


def run(options: argparse.Namespace) -> None:
    with Progress(f"verifying {options.artifact}"):
        net = runtime.load(options.artifact, device=options.device)
        errors = net.verify()
    width = max(map(len, errors), default=0)
    for function, error in errors.items():
        print(f"{function:{width}}  relative error {error:.1e} in {errors.finite[function]:,} finite values")
    print(f"All {len(errors)} functions of {net.target} agree with JAX on {net.device}.")
