"""Writes planned functions as kernels in one of IREE's executables, and as schedules of their launches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from iree.compiler import ir, passmanager

from pinnion.export._kernels.expressions import BYTES, Affine, Buffer, apply
from pinnion.export._kernels.memory import ALIGNMENT, lay_out, lifetimes
from pinnion.export._kernels.steps import Block, Loop, Place, Storage
from pinnion.export._kernels.writer import Position
from pinnion.runtime.format.launches import ADD_THREADS, Launch, Repeat, Schedule, add_kernel

from ._jobs import BLOCK, WORK, Job, Together
from ._writer import SHARED, THREAD, THREADS, Gpu, ThreadWriter

_AS_WRITTEN = "#iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline workgroup_size = [{}, 1, 1]>"

Homes = dict[Storage, tuple[int, int]]  # a place in a schedule's list of buffers, and a byte offset
KernelText = tuple[Sequence[str], str, int]  # its parameters, its body, and the threads of a block


class Module:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._kernels: dict[KernelText, str] = {}  # with their names
        self._constants: dict[tuple[str, bytes], tuple[Place, int]] = {}
        self.constants = bytearray()
        for dtype, type in ("float32", "f32"), ("float64", "f64"), ("int32", "i32"):
            self._add_sum(add_kernel(dtype), type)

    def constant(self, type: str, values: bytes) -> Place:
        if (type, values) not in self._constants:
            self._constants[type, values] = Place.new(type, len(values) // BYTES[type]), len(self.constants)
            self.constants += values + bytes(-len(values) % ALIGNMENT)
        return self._constants[type, values][0]

    def add(self, name: str, block: Block, buffers: Sequence[Storage]) -> Schedule:
        offsets, size = lay_out(lifetimes(block))
        homes: Homes = {storage: (number, 0) for number, storage in enumerate(buffers)}
        homes |= {storage: (len(buffers), offset) for storage, offset in offsets.items()}
        homes |= {place.storage: (len(buffers) + 1, offset) for place, offset in self._constants.values()}
        return Schedule(tuple(self._steps(name, block, homes)), size)

    def _steps(self, name: str, block: Block, homes: Homes) -> Iterator[Launch | Repeat]:
        for step in block.steps:
            if isinstance(step, Together):
                yield self._launch(name, step, homes)
                continue
            assert isinstance(step, Loop)
            test, body = (tuple(self._steps(name, inner, homes)) for inner in step.blocks)
            if isinstance(step.turns, int):
                yield Repeat(test, 0, body, step.turns)
            else:
                flag = step.turns.root
                yield Repeat(test, homes[flag.storage][1] + flag.offset.constant, body, None)

    def _launch(self, name: str, launch: Together, homes: Homes) -> Launch:
        out, jobs = ThreadWriter(self._gpu), [job for job in launch.steps if isinstance(job, Job)]
        accesses = [(place.root.storage, writes) for place, writes in launch.accesses()]
        written, used = {storage for storage, writes in accesses if writes}, dict(accesses)
        buffers = sorted({homes[storage][0] for storage in used})
        for storage in used:
            (number, offset), type = homes[storage], storage.type
            buffer = Buffer(f"%buffer{buffers.index(number)}", 0, type)
            out.homes[storage] = buffer, Affine(offset // BYTES[type])
            out.invariant |= set() if storage in written else {buffer}
        block, first = Affine.of(BLOCK.name), 0
        for job in sorted(jobs, key=lambda job: job.count):  # the few that take longest start first
            with out.when(apply("andi", apply(">=", block, first), apply("<", block, first + job.count))):
                job.write(out, block + -first)
            first += job.count
        kernel = self._add_kernel(f"{name}_{len(self._kernels)}", len(buffers), THREADS, out)
        return Launch(kernel, first, THREADS, max(job.shared for job in jobs), tuple(buffers))

    def _add_sum(self, name: str, type: str) -> None:
        out, at = ThreadWriter(self._gpu), Affine.of(BLOCK.name) * ADD_THREADS + THREAD
        total, term = (Place.new(type, 1, Buffer(f"%buffer{number}", 0, type)) for number in range(2))
        with out.when(apply("<", at, Affine.of(WORK[0].name))):
            value = apply("addf" if type[0] == "f" else "addi", total.load(at), term.load(at))
            out.assign([(total.store(at, value), Position({}))])
        self._add_kernel(name, 2, ADD_THREADS, out)

    def _add_kernel(self, name: str, buffers: int, threads: int, out: ThreadWriter) -> str:
        parameters = (*(f"%buffer{n}: !llvm.ptr<1>" for n in range(buffers)), *(f"{work.name}: i32" for work in WORK))
        return self._kernels.setdefault((parameters, out.text, threads), name)

    @property
    def text(self) -> str:
        return executable({name: kernel for kernel, name in self._kernels.items()})


def executable(kernels: Mapping[str, KernelText]) -> str:
    """The kernels have parameters of their own, and no bindings: the host launches them, and IREE does not."""
    lines = ["module @pinnion { hal.executable.source public @kernels {"]
    for number, name in enumerate(kernels):
        lines.append(
            f"hal.executable.export public @{name} ordinal({number}) layout(#hal.pipeline.layout<bindings = []>)"
        )
    lines.append("builtin.module {")
    lines.append("llvm.mlir.global @shared() {addr_space = 3 : i32, alignment = 16 : i64} : !llvm.array<0 x i8>")
    for name, (parameters, body, threads) in kernels.items():
        attributes = f"translation_info = {_AS_WRITTEN.format(threads)}"
        lines.append(f"""llvm.func @{name}({", ".join(parameters)}) attributes {{{attributes}}} {{
            %thread_id = gpu.thread_id x
            %block_id = gpu.block_id x
            %thread = arith.index_cast %thread_id : index to i32
            {BLOCK.name} = arith.index_cast %block_id : index to i32
            {SHARED} = llvm.mlir.addressof @shared : !llvm.ptr<3>
            {body}
            llvm.return }}""")
    with ir.Context() as context:  # IREE would lower loops only in a function whose parameters it chose
        context.enable_multithreading(False)
        module = ir.Module.parse("\n".join([*lines, "} } }"]))
        passmanager.PassManager.parse("builtin.module(convert-scf-to-cf)").run(module.operation)
        return str(module.operation.get_asm(assume_verified=True))
