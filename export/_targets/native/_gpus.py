"""What a library holds of each `cuda` and `hip` target: its kernels, and each function's launches as C."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pinnion.export._compile import compiler
from pinnion.export._kernels.gpu import executable
from pinnion.export._targets.base import Compiled, Request
from pinnion.export._targets.gpu import Cuda, GpuTarget, Hip, source_for_iree
from pinnion.runtime.format import checks
from pinnion.runtime.format.launches import ADD_THREADS, Launch, Repeat, add_kernel
from pinnion.runtime.format.manifest import Function

from . import _hal, _kernels, _mover, _schedule
from ._blob import Blob

_MOVER, _OURS, _IREES = range(3)  # a target's images


class Kernel(NamedTuple):
    image: int
    threads: tuple[int, ...]
    shared: int = 0


@dataclass(frozen=True)
class GpuCode:
    target: GpuTarget
    images: list[bytes]  # as the driver loads them
    kernels: dict[str, Kernel]  # in the order of their numbers
    constants: bytes
    schedule: _schedule.Schedule
    cases: list[checks.Case]  # for each of its functions
    in_place: set[str]  # the functions that have pinnion's kernels
    any_rows: set[str]


def gather(request: Request, axes: int) -> list[GpuCode]:
    """For each GPU target that the artifact has, newest first. The caller's arrays have so many `axes` at most."""
    found = [
        _code(kind(compiled.built.name.partition(":")[2]), compiled, request, axes)
        for compiled in request.earlier
        for kind in (Cuda, Hip)
        if compiled.built.backend == kind.backend
    ]
    return sorted(found, key=lambda code: (len(code.target.name), code.target.name), reverse=True)


def _code(target: GpuTarget, compiled: Compiled, request: Request, axes: int) -> GpuCode:
    folder, manifest, (_, image, own_constants, _) = request.folder, request.manifest, compiled.contents
    own, left = compiled.kernels.schedules, compiled.kernels.left_to_iree
    cases = [
        case
        for family in ("block", "gpu")
        for case in checks.cases(folder, manifest, family)
        if case.function.name in {*own, *left}
    ]
    firsts = {case.function.name: case for case in checks.first_of_each(cases)}
    any_rows = {name for name in own if name in manifest.mapped() and "block" in firsts[name].function.families}
    cases += [checks.with_more_rows(firsts[name], manifest) for name in sorted(any_rows)]

    mover = executable({_mover.NAME: (*_mover.kernel(axes + 1), _mover.THREADS)})
    images = [compiler.run_for_binary(mover, target.flags(), target.suffix).code, image]
    kernels = {_mover.NAME: Kernel(_MOVER, (_mover.THREADS, 1, 1))}
    kernels |= {add_kernel(dtype): Kernel(_OURS, (ADD_THREADS, 1, 1)) for dtype in ("float32", "float64", "int32")}
    for launch in sorted((launch for each in own.values() for launch in each.launches()), key=lambda each: each.shared):
        kernels[launch.kernel] = Kernel(_OURS, (launch.threads, 1, 1), launch.shared)
    constants = Blob()
    constants.add(own_constants)

    schedule = _schedule.Schedule(kernels=[("", name) for name in kernels])
    if left:
        source, flags = source_for_iree(target, folder, manifest, left), [*target.flags(), *_kernels.SCHEDULE_FLAGS]
        lowered = compiler.run(source, [*flags, "--compile-to=executable-targets"]).module.decode()
        flags += ["--compile-from=executable-targets", "--compile-to=hal"]
        output = compiler.run_for_binary(lowered, flags, target.suffix)
        signatures = {name: _schedule.Signature.of(firsts[name]) for name in left}
        _schedule.translate(_hal.read(output.module.decode()), signatures, constants, schedule)
        exports = dict(_exports(lowered))
        kernels |= {name: exports[name] for _, name in schedule.kernels[len(kernels) :]}
        images += [output.code] * bool(output.code)

    numbers = {name: number for number, name in enumerate(kernels)}
    for name, launches in own.items():
        writer = _Writer(firsts[name].function, numbers, launches.steps[-1:] if name in any_rows else ())
        schedule.functions[name] = [*writer.statements(launches.steps), "return 0;"]
        schedule.scratch = max(schedule.scratch, launches.scratch)
    images = [image + b"\0" for image in images]  # which ends PTX
    return GpuCode(target, images, kernels, bytes(constants.data), schedule, cases, set(own), any_rows)


def _exports(lowered: str) -> Iterator[tuple[str, Kernel]]:
    """The blocks of IREE's kernels, which its schedule does not give."""
    for export in re.split(r"hal\.executable\.export public @", lowered)[1:]:
        name, facts = export.partition(" ")[0], export.partition("builtin.module")[0]
        if not (threads := re.search(r"workgroup_size = \[(\d+) : index, (\d+) : index, (\d+) : index\]", facts)):
            raise _hal.unsupported(f"the kernel {name}, which has no size")
        shared = re.search(r"workgroup_local_memory = (\d+)", facts)
        yield name, Kernel(_IREES, tuple(map(int, threads.groups())), int(shared[1]) if shared else 0)


class _Writer:
    """Writes a function of pinnion's kernels. `by_rows` holds the launch, if any, that has a block for each tile."""

    def __init__(self, function: Function, numbers: Mapping[str, int], by_rows: Sequence[Launch | Repeat]) -> None:
        self._numbers, self._by_rows, self._tile = numbers, by_rows, function.rows
        self._buffers = [
            *(f"arguments[{i}]" for i in range(len(function.inputs))),
            *(f"results[{i}]" for i in range(len(function.outputs))),
            *("context->scratch", "context->constants"),
        ]

    def statements(self, steps: Sequence[Launch | Repeat]) -> Iterator[str]:
        for step in steps:
            if isinstance(step, Launch):
                blocks = str(step.blocks)
                if any(step is launch for launch in self._by_rows):
                    blocks = f"least((context->work[0] + {self._tile - 1}) / {self._tile}, {blocks})"
                buffers = _schedule.array("void *const", [self._buffers[place] for place in step.buffers])
                kernel = self._numbers[step.kernel]
                yield f"if (dispatch(context, {kernel}, {blocks}, 1, 1, 2, context->work, {buffers})) return 1;"
            elif step.turns is not None:
                yield from [f"for (int64_t turn = 0; turn < {step.turns}; turn++) {{", *self.statements(step.body), "}"]
            else:
                stop = f"if (!load(context, context->scratch + {step.condition}, 1)) break;"
                yield from ["for (;;) {", *self.statements(step.test), stop, *self.statements(step.body), "}"]
