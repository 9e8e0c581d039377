"""Whole builds, kept for programs that differ only in their state. Their code has passed its check vectors."""

from __future__ import annotations

import dataclasses
import importlib.metadata
from collections.abc import Sequence
from pathlib import Path

from pinnion.export._compile import cache
from pinnion.export._targets.base import Target
from pinnion.export._trace.tracing import TracedProgram
from pinnion.export.program.jaxprs import fingerprint
from pinnion.runtime.format import artifact
from pinnion.runtime.format.manifest import MANIFEST, STATE, Manifest

from .folder import digest

_KIND = "programs"


def key_of(traced: TracedProgram, targets: Sequence[Target]) -> str:
    tools = [importlib.metadata.version(tool) for tool in ("jax", "jaxlib", "iree-base-compiler")]
    own = cache.version_of(Path(__file__).parents[1], Path(artifact.__file__).parent)
    jaxprs = [function.jaxpr for function in traced.functions.values()]
    return fingerprint(tools, own, targets, traced.manifest.state, traced.manifest.entries, jaxprs)


def keep(key: str, folder: Path) -> None:
    files = (MANIFEST, *artifact.read_manifest(folder).checksums)
    cache.keep(_KIND, key, {name: (folder / name).read_bytes() for name in files})


def recall(key: str, folder: Path, manifest: Manifest) -> bool:
    """Fills a folder that has only its state, if there was such a build."""
    if (files := cache.recall(_KIND, key)) is None:
        return False
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)
    built = artifact.read_manifest(folder)
    own = dataclasses.replace(built, name=manifest.name, identity=manifest.identity, metadata=manifest.metadata)
    artifact.write_manifest(folder, dataclasses.replace(own, exported_state=digest(folder / STATE)))
    return True
