"""From a program to an artifact, and from an artifact to more targets."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import os
import shutil
import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import safetensors.numpy

from pinnion.export import _legalise
from pinnion.export._compile import compiler, stablehlo
from pinnion.export._targets.base import ASKED, Compiled, ModuleTarget, Request, Target
from pinnion.export._targets.registry import expand
from pinnion.export._trace.bookkeeping import with_bookkeeping
from pinnion.export._trace.packing import with_packing
from pinnion.export._trace.precision import warn_of_single_precision
from pinnion.export._trace.references import check_vectors
from pinnion.export._trace.tracing import trace
from pinnion.export.program.stages import Program
from pinnion.runtime import PinnionError
from pinnion.runtime.format import checkpoint
from pinnion.runtime.format.artifact import check_files, read_manifest, write_manifest
from pinnion.runtime.format.manifest import CHECKS, FAMILIES, FORMAT, STATE, Family, Manifest
from pinnion.runtime.support.errors import FailedCheck
from pinnion.runtime.support.garbage import seldom_collected
from pinnion.runtime.support.processor import allowed_cores
from pinnion.runtime.support.progress import Progress

from . import autotune, diagnosis, reuse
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
    return _build(program, Path(path), expand(targets), ("cpu", "gpu"), overwrite, tune, _are_own(kernels))


def build_here(program: Program, path: str | os.PathLike[str], backend: str = "cpu", reuses: bool = False) -> Path:
    """The quickest build that runs on a device of this machine. It `reuses` an earlier one, with whatever state."""
    is_cpu = backend == "cpu"
    targets = expand(["cpu:host" if is_cpu else backend])
    return _build(program, Path(path), targets, ("cpu",) if is_cpu else ("cpu", "gpu"), False, reuses=reuses)


def rebuild(path: str | os.PathLike[str], targets: Iterable[str] | None = None, *, kernels: str | None = None) -> Path:
    """Compile an artifact again from its stored StableHLO, with this IREE, and add `targets`. It keeps its state.

    `kernels` is as in `build`. By default the artifact keeps its choice.
    """
    folder = Path(path).resolve()
    manifest = read_manifest(path)
    kept = {name: checksum for name, checksum in manifest.checksums.items() if name.startswith(("stablehlo/", CHECKS))}
    bare = dataclasses.replace(manifest, targets=(), checksums=kept, format=FORMAT)
    own_kernels = all(target.why_iree != ASKED for target in manifest.targets) if kernels is None else _are_own(kernels)
    check_files(folder, bare)
    checkpoint.read(folder / STATE, manifest)
    added = expand(targets or ())
    replaced = {target.backend for target in added if target.sole}
    earlier = [target.name for target in manifest.targets if target.backend not in replaced]
    wanted = expand([*earlier, *(target.name for target in added)] or ["cpu"])

    def unchanged(new: Path) -> None:
        if read_manifest(folder) != manifest or digest(folder / STATE) != digest(new / STATE):
            raise PinnionError(
                f"{path} changed while it was being rebuilt, and is left as it is now. Rebuild it again."
            )

    with Progress(f"rebuilding {manifest.name}") as progress, staged(folder, unchanged) as new:
        (new / "stablehlo").mkdir()
        for name in (*kept, STATE):
            shutil.copyfile(folder / name, new / name)
        _compile(Request(new, bare), wanted, own_kernels, progress, {}, lambda: bare)
    return Path(path)


def _build(
    program: Program,
    path: Path,
    targets: list[Target],
    families: tuple[Family, ...],
    overwrite: bool,
    tune: bool = False,
    own_kernels: bool = True,
    reuses: bool = False,
) -> Path:
    if not isinstance(program, Program):
        raise PinnionError(
            f"build takes a program, not {type(program).__name__}. "
            "Make one with export.inference, export.training or train.program."
        )
    folder, name = path.resolve(), Path(os.path.abspath(path)).name
    require_replaceable(folder, overwrite)
    if tune:
        program = autotune.tuned(program, build_here)
    with Progress(f"exporting {name}") as progress, seldom_collected():
        progress.update("tracing")
        program = with_bookkeeping(program)
        traced = with_packing(trace(program, name, families))
        warn_of_single_precision(traced)
        key = reuse.key_of(traced, targets) if reuses else ""
        with staged(folder, lambda _: require_replaceable(folder, overwrite)) as new:
            checkpoint.write(new / STATE, traced.manifest, program.state)
            if key and reuse.recall(key, new, traced.manifest):
                progress.update("done, with the code of an earlier build")
                return path
            sources = {name: _legalise.lower(function.jaxpr) for name, function in traced.functions.items()}
            for function_name, text in sources.items():
                stablehlo.write(new, traced.functions[function_name].function, text)

            def with_checks() -> Manifest:
                checks, arrays = check_vectors(traced, program.state, program.examples)
                (new / CHECKS).write_bytes(safetensors.numpy.save(arrays))
                versions = {tool: importlib.metadata.version(tool) for tool in _TOOLS}
                return dataclasses.replace(
                    traced.manifest, checks=checks, versions=versions, exported_state=digest(new / STATE)
                )

            finished = _compile(Request(new, traced.manifest), targets, own_kernels, progress, sources, with_checks)
            if key and not any(each.built.why_iree or each.kernels.left_to_iree for each in finished):  # these warn
                reuse.keep(key, new)
    return path


def _compile(
    job: Request,
    targets: list[Target],
    own_gpu_kernels: bool,
    progress: Progress,
    sources: Mapping[str, str],
    with_checks: Callable[[], Manifest],
) -> list[Compiled]:
    """Add the targets and the manifest to a folder that has the StableHLO and the state.

    `with_checks` supplies the check vectors while the compilers run. `sources` is StableHLO that has the user's lines.
    """
    checked = list(targets)
    if any(target.uses_iree for target in targets) and not any(target.runs_here for target in targets):
        checked += expand(["cpu:host"])  # only to run the check vectors
    checked.sort(key=lambda target: not isinstance(target, ModuleTarget))  # a module's failure is the best explained
    progress.update(f"compiling for {', '.join(target.name for target in checked)}")
    reasons = {
        target: ASKED * (target.has_kernels and target.family == "gpu" and not own_gpu_kernels) for target in checked
    }
    finished: list[Compiled] = []

    def finish(target: Target, compiled: Compiled) -> None:
        request = job._replace(why_iree=reasons[target], earlier=tuple(finished))
        target.check(request, compiled)
        if target in targets:
            built = dataclasses.replace(target.write(request, compiled), why_iree=request.why_iree)
            finished.append(compiled._replace(built=built))

    def without_our_kernels(target: Target, error: PinnionError) -> None:
        what = "a check" if isinstance(error, FailedCheck) else "to compile"
        reasons[target] = f"pinnion's kernels failed {what}"
        progress.update(f"compiling for {target.name} again, with IREE's kernels", now=True)
        finish(target, target.compile(job._replace(why_iree=reasons[target])))
        warnings.warn(
            f"On {target.name}, {reasons[target]}, so it has IREE's, which are slower. Please report this: "
            + str(error).partition("\n")[0],
            stacklevel=5,
        )

    pool = ThreadPoolExecutor(allowed_cores())
    try:
        futures = {target: pool.submit(target.compile, job._replace(why_iree=reasons[target])) for target in checked}
        if allowed_cores() == 1:  # taking turns, they would only empty each other's caches
            wait(futures.values())
        job = job._replace(manifest=_with_checksums(job.folder, with_checks()))
        for target, future in futures.items():
            waiting = (other.name for other in futures if other == target or not futures[other].done())
            progress.update(f"compiling for {', '.join(waiting)}")
            try:
                try:
                    finish(target, future.result())
                except (compiler.CompileError, FailedCheck) as error:
                    if reasons[target] or not target.has_kernels:
                        raise
                    without_our_kernels(target, error)
            except compiler.CompileError as error:
                if not isinstance(target, ModuleTarget):
                    raise
                pool.shutdown(cancel_futures=True)
                progress.update(f"looking for the operation that fails for {target.name}", now=True)
                functions = [function for _, function in job.manifest.functions(target.family)]
                texts = {f.name: sources.get(f.name) or stablehlo.read(job.folder, f) for f in functions}
                raise diagnosis.explain(error, target.name, texts, target.flags(own_kernels=False)) from None
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    versions = job.manifest.versions | {"iree-base-compiler": compiler.version()}
    manifest = dataclasses.replace(job.manifest, targets=tuple(each.built for each in finished), versions=versions)
    write_manifest(job.folder, _with_checksums(job.folder, manifest))
    progress.update("done")
    return finished


def _are_own(kernels: str) -> bool:
    if kernels not in ("pinnion", "iree"):
        raise PinnionError(f"`kernels` must be 'pinnion' or 'iree', not {kernels!r}.")
    return kernels == "pinnion"


def _with_checksums(folder: Path, manifest: Manifest) -> Manifest:
    files = {CHECKS, *(file for target in manifest.targets for file in target.files)}
    files.update(function.file for family in FAMILIES for _, function in manifest.functions(family))
    return dataclasses.replace(manifest, checksums={file: digest(folder / file) for file in sorted(files)})
