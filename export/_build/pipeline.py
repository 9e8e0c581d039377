"""From a program to an artifact, and from an artifact to more targets."""

from __future__ import annotations

import dataclasses
import importlib
import importlib.metadata
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import safetensors.numpy

from pinnion.runtime import PinnionError
from pinnion.runtime.format import checkpoint
from pinnion.runtime.format.artifact import check_files
from pinnion.runtime.format.artifact import read_manifest
from pinnion.runtime.format.artifact import write_manifest
from pinnion.runtime.format.manifest import CHECKS
from pinnion.runtime.format.manifest import STATE
from pinnion.runtime.format.manifest import Family
from pinnion.runtime.format.manifest import Manifest
from pinnion.runtime.format.manifest import Target
from pinnion.runtime.support.progress import Progress
from pinnion.runtime.support.processor import allowed_cores

from pinnion.export._compile import compiler
from pinnion.export._compile import cpus
from . import diagnosis
from .folder import digest, require_replaceable, staged
from pinnion.export import _legalise
from . import search
from pinnion.export._compile import stablehlo
from pinnion.export._targets import names
from pinnion.export._trace.bookkeeping import with_bookkeeping
from pinnion.export._trace.precision import warn_of_single_precision
from pinnion.export.program.stages import Program
from pinnion.export._trace.references import check_vectors
from pinnion.export._trace.tracing import trace

from pinnion.runtime import trial

_TOOLS = ("pinnion", "jax", "flax", "optax", "iree-base-compiler")


def build(
    program: Program,
    path: str | os.PathLike[str],
    *,
    targets: Iterable[str] = ("cpu",),
    overwrite: bool = False,
    tune: bool = False,
) -> Path:
    """Compile `program` into the folder `path`, check it against JAX on this CPU, and return the path.

    An earlier artifact there is replaced, unless it holds trained state: that needs `overwrite`. `tune` first builds
    and times a few variants on this CPU, and records the fastest in the manifest.
    """
    return _build(program, Path(path), names.expand(targets), ("cpu", "gpu"), overwrite, tune)


def build_for_this_cpu(program: Program, path: str | os.PathLike[str]) -> Path:
    """The quickest build that runs here. It leaves out the GPU's tiles."""
    return _build(program, Path(path), names.expand(["cpu:host"]), ("cpu",), False)


def rebuild(path: str | os.PathLike[str], targets: Iterable[str] | None = None) -> Path:
    """Compile an artifact again from its stored StableHLO, with this IREE, and add `targets`. It keeps its state."""
    folder = Path(path).resolve()
    manifest = read_manifest(path)
    kept = {name: checksum for name, checksum in manifest.checksums.items() if name.startswith(("stablehlo/", CHECKS))}
    bare = dataclasses.replace(manifest, targets=(), checksums=kept)
    check_files(folder, bare)
    checkpoint.read(folder / STATE, manifest)
    added = names.expand(targets or ())
    replaced = "native" if any(name.startswith("native") for name in added) else None
    wanted = names.expand(
        [*(target.name for target in manifest.targets if target.backend != replaced), *added] or ["cpu"]
    )

    def unchanged(new: Path) -> None:
        if read_manifest(folder) != manifest or digest(folder / STATE) != digest(new / STATE):
            raise PinnionError(
                f"{path} changed while it was being rebuilt, and is left as it is now. Rebuild it again."
            )

    with Progress(f"rebuilding {manifest.name}") as progress, staged(folder, unchanged) as new:
        (new / "stablehlo").mkdir()
        for name in (*kept, STATE):
            shutil.copyfile(folder / name, new / name)
        _compile(new, bare, wanted, progress, {}, lambda: bare)
    return Path(path)


def _build(
    program: Program, path: Path, targets: list[str], families: tuple[Family, ...], overwrite: bool, tune: bool = False
) -> Path:
    if not isinstance(program, Program):
        raise PinnionError(
            f"build takes a program, not {type(program).__name__}. "
            "Make one with export.inference, export.training or train.program."
        )
    folder, name = path.resolve(), Path(os.path.abspath(path)).name
    require_replaceable(folder, overwrite)
    if tune:
        program = search.tuned(program, build_for_this_cpu)
    with Progress(f"exporting {name}") as progress:
        progress.update("tracing")
        program = with_bookkeeping(program)
        traced = trace(program, name, families)
        warn_of_single_precision(traced)
        sources = {name: _legalise.lower(function.jaxpr) for name, function in traced.functions.items()}
        with staged(folder, lambda _: require_replaceable(folder, overwrite)) as new:
            for function_name, text in sources.items():
                stablehlo.write(new, traced.functions[function_name].function, text)
            checkpoint.write(new / STATE, traced.manifest, program.state)

            def with_checks() -> Manifest:
                checks, arrays = check_vectors(traced, program.state)
                (new / CHECKS).write_bytes(safetensors.numpy.save(arrays))
                versions = {tool: importlib.metadata.version(tool) for tool in _TOOLS}
                return dataclasses.replace(
                    traced.manifest, checks=checks, versions=versions, exported_state=digest(new / STATE)
                )

            _compile(new, traced.manifest, targets, progress, sources, with_checks)
    return path


def _compile(
    folder: Path,
    manifest: Manifest,
    targets: list[str],
    progress: Progress,
    sources: Mapping[str, str],
    with_checks: Callable[[], Manifest],
) -> None:
    """Add the targets and the manifest to a folder that has the StableHLO and the state.

    `with_checks` supplies the check vectors while the compilers run. `sources` is StableHLO that has the user's lines.
    """
    modules = [name for name in targets if names.is_module(name)]
    if targets != ["inline"] and not any(_runs_here(name) for name in modules):  # `inline` runs no code of IREE's
        modules += names.expand(["cpu:host"])  # only to run the check vectors
    linked = {family: stablehlo.link(folder, manifest, family) for family in set(map(names.family, modules))}
    progress.update(f"compiling for {', '.join(modules)}")
    built = []
    pool = ThreadPoolExecutor(allowed_cores())
    try:
        jobs = {name: pool.submit(_module, name, linked[names.family(name)], manifest) for name in modules}
        manifest = _with_checksums(folder, with_checks())
        for name, job in jobs.items():
            progress.update(
                f"compiling for {', '.join(other for other in jobs if other == name or not jobs[other].done())}"
            )
            try:
                target, code = job.result()
            except compiler.CompileError as error:
                pool.shutdown(cancel_futures=True)
                progress.update(f"looking for the operation that fails for {name}", now=True)
                functions = [function for _, function in manifest.functions(names.family(name))]
                texts = {f.name: sources.get(f.name) or stablehlo.read(folder, f) for f in functions}
                raise diagnosis.explain(error, name, texts, names.flags(name)[-1]) from None
            if _runs_here(name):
                trial.verify(folder, manifest, trial.Module(trial.open_device("cpu"), target, code))
            if name in targets:
                (folder / target.files[0]).parent.mkdir(exist_ok=True)
                (folder / target.files[0]).write_bytes(code)
                built.append(target)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    for name in targets:
        if not names.is_module(name):
            progress.update(f"writing the {name} target")
            backend, _, cpu = name.partition(":")
            plugin = importlib.import_module(f"pinnion.export._targets.{backend}")  # on demand: most builds need neither
            built.append(
                plugin.build(folder, manifest, cpu or None) if backend == "native" else plugin.build(folder, manifest)
            )
    versions = manifest.versions | {"iree-base-compiler": compiler.version()}
    write_manifest(
        folder, _with_checksums(folder, dataclasses.replace(manifest, targets=tuple(built), versions=versions))
    )
    progress.update("done")


def _module(name: str, text: str, manifest: Manifest) -> tuple[Target, bytes]:
    names.require_types(name, text)
    *hopeful, safe = names.flags(name, manifest.metadata)
    for flags in (*hopeful, safe):
        try:
            code = compiler.run(text, flags)
            break
        except compiler.CompileError:
            if flags is safe:
                raise
    target = Target(name, (f"modules/{name.replace(':', '-')}.vmfb",), flags=tuple(flags))
    if target.backend == "cpu":
        cpu = cpus.named(name.partition(":")[2])
        target = dataclasses.replace(target, machine=cpu.machine, features=cpu.features)
    return target, code


def _runs_here(target: str) -> bool:
    return target.startswith("cpu:") and cpus.named(target.partition(":")[2]).runs_here


def _with_checksums(folder: Path, manifest: Manifest) -> Manifest:
    files = {CHECKS, *(file for target in manifest.targets for file in target.files)}
    files.update(function.file for family in ("cpu", "gpu") for _, function in manifest.functions(family))
    return dataclasses.replace(manifest, checksums={file: digest(folder / file) for file in sorted(files)})
