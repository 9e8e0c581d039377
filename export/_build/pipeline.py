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

from pinnion.runtime import PinnionError, _checkpoint, _checks, _device
from pinnion.runtime._artifact import check_files, read_manifest, write_manifest
from pinnion.runtime._format import CHECKS, STATE, Family, Manifest, Target
from pinnion.runtime._module import Module
from pinnion.runtime._progress import Progress
from pinnion.runtime._workers import allowed_cores

from . import _compiler, _cpus, _diagnosis, _folder, _legalise, _search, _stablehlo, _targets
from ._bookkeeping import with_bookkeeping
from ._precision import warn_of_single_precision
from ._program import Program
from ._references import check_vectors
from ._tracing import trace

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
    return _build(program, Path(path), _targets.expand(targets), ("cpu", "gpu"), overwrite, tune)


def build_for_device(program: Program, path: str | os.PathLike[str], device: str) -> Path:
    """The quickest build that runs on `device`. For the CPU it leaves out the GPU's tiles."""
    backend, _ = _device.parse(device)
    if backend == "cpu":
        return _build(program, Path(path), _targets.expand(["cpu:host"]), ("cpu",), False)
    _device.open_device(device)  # a missing device is reported before the compile
    return build(program, path, targets=[backend])


def rebuild(path: str | os.PathLike[str], targets: Iterable[str] | None = None) -> Path:
    """Compile an artifact again from its stored StableHLO, with this IREE, and add `targets`. It keeps its state."""
    folder = Path(path).resolve()
    manifest = read_manifest(path)
    kept = {name: checksum for name, checksum in manifest.checksums.items() if name.startswith(("stablehlo/", CHECKS))}
    bare = dataclasses.replace(manifest, targets=(), checksums=kept)
    check_files(folder, bare)
    _checkpoint.read(folder / STATE, manifest)
    added = _targets.expand(targets or ())
    replaced = "native" if any(name.startswith("native") for name in added) else None
    names = _targets.expand(
        [*(target.name for target in manifest.targets if target.backend != replaced), *added] or ["cpu"]
    )

    def unchanged(new: Path) -> None:
        if read_manifest(folder) != manifest or _folder.digest(folder / STATE) != _folder.digest(new / STATE):
            raise PinnionError(
                f"{path} changed while it was being rebuilt, and is left as it is now. Rebuild it again."
            )

    with Progress(f"rebuilding {manifest.name}") as progress, _folder.staged(folder, unchanged) as new:
        (new / "stablehlo").mkdir()
        for name in (*kept, STATE):
            shutil.copyfile(folder / name, new / name)
        _compile(new, bare, names, progress, {}, lambda: bare)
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
    _folder.require_replaceable(folder, overwrite)
    if tune:
        program = _search.tuned(program, lambda trial, where: build_for_device(trial, where, "cpu"))
    with Progress(f"exporting {name}") as progress:
        progress.update("tracing")
        program = with_bookkeeping(program)
        traced = trace(program, name, families)
        warn_of_single_precision(traced)
        sources = {name: _legalise.lower(function.jaxpr) for name, function in traced.functions.items()}
        with _folder.staged(folder, lambda _: _folder.require_replaceable(folder, overwrite)) as new:
            for function_name, text in sources.items():
                _stablehlo.write(new, traced.functions[function_name].function, text)
            _checkpoint.write(new / STATE, traced.manifest, program.state)

            def with_checks() -> Manifest:
                checks, arrays = check_vectors(traced, program.state)
                (new / CHECKS).write_bytes(safetensors.numpy.save(arrays))
                versions = {tool: importlib.metadata.version(tool) for tool in _TOOLS}
                return dataclasses.replace(
                    traced.manifest, checks=checks, versions=versions, exported_state=_folder.digest(new / STATE)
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
    modules = [name for name in targets if _targets.is_module(name)]
    if targets != ["inline"] and not any(_runs_here(name) for name in modules):  # `inline` runs no code of IREE's
        modules += _targets.expand(["cpu:host"])  # only to run the check vectors
    linked = {family: _stablehlo.link(folder, manifest, family) for family in set(map(_targets.family, modules))}
    progress.update(f"compiling for {', '.join(modules)}")
    built = []
    pool = ThreadPoolExecutor(allowed_cores())
    try:
        jobs = {name: pool.submit(_module, name, linked[_targets.family(name)], manifest) for name in modules}
        manifest = _with_checksums(folder, with_checks())
        for name, job in jobs.items():
            progress.update(
                f"compiling for {', '.join(other for other in jobs if other == name or not jobs[other].done())}"
            )
            try:
                target, code = job.result()
            except _compiler.CompileError as error:
                pool.shutdown(cancel_futures=True)
                progress.update(f"looking for the operation that fails for {name}", now=True)
                functions = [function for _, function in manifest.functions(_targets.family(name))]
                texts = {f.name: sources.get(f.name) or _stablehlo.read(folder, f) for f in functions}
                raise _diagnosis.explain(error, name, texts, _targets.flags(name)[-1]) from None
            if _runs_here(name):
                _checks.verify(folder, manifest, Module(_device.open_device("cpu"), target, code))
            if name in targets:
                (folder / target.files[0]).parent.mkdir(exist_ok=True)
                (folder / target.files[0]).write_bytes(code)
                built.append(target)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    for name in targets:
        if not _targets.is_module(name):
            progress.update(f"writing the {name} target")
            backend, _, cpu = name.partition(":")
            plugin = importlib.import_module(f"._{backend}", __package__)  # on demand: most builds need neither
            built.append(
                plugin.build(folder, manifest, cpu or None) if backend == "native" else plugin.build(folder, manifest)
            )
    versions = manifest.versions | {"iree-base-compiler": _compiler.version()}
    write_manifest(
        folder, _with_checksums(folder, dataclasses.replace(manifest, targets=tuple(built), versions=versions))
    )
    progress.update("done")


def _module(name: str, text: str, manifest: Manifest) -> tuple[Target, bytes]:
    _targets.require_types(name, text)
    *hopeful, safe = _targets.flags(name, manifest.metadata)
    for flags in (*hopeful, safe):
        try:
            code = _compiler.run(text, flags)
            break
        except _compiler.CompileError:
            if flags is safe:
                raise
    target = Target(name, (f"modules/{name.replace(':', '-')}.vmfb",), flags=tuple(flags))
    if target.backend == "cpu":
        cpu = _cpus.named(name.partition(":")[2])
        target = dataclasses.replace(target, machine=cpu.machine, features=cpu.features)
    return target, code


def _runs_here(target: str) -> bool:
    return target.startswith("cpu:") and _cpus.named(target.partition(":")[2]).runs_here


def _with_checksums(folder: Path, manifest: Manifest) -> Manifest:
    files = {CHECKS, *(file for target in manifest.targets for file in target.files)}
    files.update(function.file for family in ("cpu", "gpu") for _, function in manifest.functions(family))
    return dataclasses.replace(manifest, checksums={file: _folder.digest(folder / file) for file in sorted(files)})
