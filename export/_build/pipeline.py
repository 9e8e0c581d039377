"""From a program to an artifact, and from an artifact to more targets."""

from __future__ import annotations

import dataclasses
import importlib
import importlib.metadata
import os
import shutil
import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import safetensors.numpy

from pinnion.export import _legalise
from pinnion.export._compile import compiler, cpus, stablehlo
from pinnion.export._targets import gpu, names
from pinnion.export._trace.bookkeeping import with_bookkeeping
from pinnion.export._trace.precision import warn_of_single_precision
from pinnion.export._trace.references import check_vectors
from pinnion.export._trace.tracing import trace
from pinnion.export.program.stages import Program
from pinnion.runtime import PinnionError, trial
from pinnion.runtime.format import checkpoint
from pinnion.runtime.format.artifact import check_files, read_manifest, write_manifest
from pinnion.runtime.format.launches import Kernels
from pinnion.runtime.format.manifest import CHECKS, FAMILIES, FORMAT, STATE, Family, Manifest, Target
from pinnion.runtime.support.processor import allowed_cores
from pinnion.runtime.support.progress import Progress

from . import diagnosis, search
from .folder import digest, require_replaceable, staged

_TOOLS = ("pinnion", "jax", "flax", "optax", "iree-base-compiler")


def build(
    program: Program,
    path: str | os.PathLike[str],
    *,
    targets: Iterable[str] = ("cpu",),
    overwrite: bool = False,
    tune: bool = False,
    kernels: str = "pinnion",
) -> Path:
    """Compile `program` into the folder `path`, check it against JAX on this CPU, and return the path.

    An earlier artifact there is replaced, unless it holds trained state: that needs `overwrite`. `tune` first builds
    and times a few variants on this CPU, and records the fastest in the manifest. `kernels="iree"` gives the `cuda`
    and `hip` targets IREE's own kernels in place of pinnion's, to compare the two.
    """
    return _build(program, Path(path), names.expand(targets), ("cpu", "gpu"), overwrite, tune, _are_own(kernels))


def build_for_this_cpu(program: Program, path: str | os.PathLike[str]) -> Path:
    """The quickest build that runs here. It leaves out the GPU's tiles."""
    return _build(program, Path(path), names.expand(["cpu:host"]), ("cpu",), False)


def rebuild(path: str | os.PathLike[str], targets: Iterable[str] | None = None, *, kernels: str | None = None) -> Path:
    """Compile an artifact again from its stored StableHLO, with this IREE, and add `targets`. It keeps its state.

    `kernels` is as in `build`. By default the artifact keeps its choice.
    """
    folder = Path(path).resolve()
    manifest = read_manifest(path)
    kept = {name: checksum for name, checksum in manifest.checksums.items() if name.startswith(("stablehlo/", CHECKS))}
    bare = dataclasses.replace(manifest, targets=(), checksums=kept, format=FORMAT)
    chose_iree = any(len(t.files) > 1 and _is_gpu(t.name) and gpu.OWN_KERNELS not in t.flags for t in manifest.targets)
    own_kernels = not chose_iree if kernels is None else _are_own(kernels)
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
        _compile(new, bare, wanted, progress, {}, lambda: bare, own_kernels)
    return Path(path)


def _build(
    program: Program,
    path: Path,
    targets: list[str],
    families: tuple[Family, ...],
    overwrite: bool,
    tune: bool = False,
    own_kernels: bool = True,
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

            _compile(new, traced.manifest, targets, progress, sources, with_checks, own_kernels)
    return path


def _compile(
    folder: Path,
    manifest: Manifest,
    targets: list[str],
    progress: Progress,
    sources: Mapping[str, str],
    with_checks: Callable[[], Manifest],
    own_kernels: bool,
) -> None:
    """Add the targets and the manifest to a folder that has the StableHLO and the state.

    `with_checks` supplies the check vectors while the compilers run. `sources` is StableHLO that has the user's lines.
    """
    modules = [name for name in targets if names.is_module(name)]
    if targets != ["inline"] and not any(_runs_here(name) for name in modules):  # `inline` runs no code of IREE's
        modules += names.expand(["cpu:host"])  # only to run the check vectors
    progress.update(f"compiling for {', '.join(modules)}")
    built = []
    pool = ThreadPoolExecutor(allowed_cores())
    try:
        jobs = {
            name: pool.submit(gpu.build, name, folder, manifest, own_kernels)
            if _is_gpu(name)
            else pool.submit(_module, name, folder, manifest)
            for name in modules
        }
        manifest = _with_checksums(folder, with_checks())
        for name, job in jobs.items():
            progress.update(
                f"compiling for {', '.join(other for other in jobs if other == name or not jobs[other].done())}"
            )
            try:
                target, contents, kernels = job.result()
            except compiler.CompileError as error:
                pool.shutdown(cancel_futures=True)
                progress.update(f"looking for the operation that fails for {name}", now=True)
                functions = [function for _, function in manifest.functions(names.family(name))]
                texts = {f.name: sources.get(f.name) or stablehlo.read(folder, f) for f in functions}
                raise diagnosis.explain(error, name, texts, names.flags(name)[-1]) from None
            if _runs_here(name):
                trial.verify(folder, manifest, trial.Module(trial.open_device("cpu"), target, contents[0]))
            if name in targets:
                (folder / target.files[0]).parent.mkdir(exist_ok=True)
                for file, data in zip(target.files, contents, strict=True):
                    (folder / file).write_bytes(data)
                if own_kernels and kernels.left_to_iree:
                    function, reason = next(iter(kernels.left_to_iree.items()))
                    warnings.warn(
                        f"On {name}, {function} runs on IREE's kernels, which are slower: {reason}. "
                        "`pinnion inspect` lists all such functions.",
                        stacklevel=4,
                    )
                built.append(target)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    for name in targets:
        if not names.is_module(name):
            progress.update(f"writing the {name} target")
            backend, _, cpu = name.partition(":")
            plugin = importlib.import_module(
                f"pinnion.export._targets.{backend}"
            )  # on demand: most builds need neither
            built.append(
                plugin.build(folder, manifest, cpu or None) if backend == "native" else plugin.build(folder, manifest)
            )
    versions = manifest.versions | {"iree-base-compiler": compiler.version()}
    write_manifest(
        folder, _with_checksums(folder, dataclasses.replace(manifest, targets=tuple(built), versions=versions))
    )
    progress.update("done")


def _module(name: str, folder: Path, manifest: Manifest) -> tuple[Target, list[bytes], Kernels]:
    text = stablehlo.link(folder, manifest, names.family(name))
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
    return target, [code], Kernels({}, {})


def _is_gpu(target: str) -> bool:
    return target.startswith(("cuda", "hip"))


def _are_own(kernels: str) -> bool:
    if kernels not in ("pinnion", "iree"):
        raise PinnionError(f"`kernels` must be 'pinnion' or 'iree', not {kernels!r}.")
    return kernels == "pinnion"


def _runs_here(target: str) -> bool:
    return target.startswith("cpu:") and cpus.named(target.partition(":")[2]).runs_here


def _with_checksums(folder: Path, manifest: Manifest) -> Manifest:
    files = {CHECKS, *(file for target in manifest.targets for file in target.files)}
    files.update(function.file for family in FAMILIES for _, function in manifest.functions(family))
    return dataclasses.replace(manifest, checksums={file: digest(folder / file) for file in sorted(files)})
