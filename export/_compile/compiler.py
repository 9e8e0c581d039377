"""IREE's compiler, in a subprocess so that its crashes are not ours, and cached by content."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import re
import signal
import subprocess
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from iree.compiler.tools.binaries import find_tool

from pinnion.export._compile import cache, vulkan
from pinnion.export._kernels import cpu
from pinnion.runtime import PinnionError
from pinnion.runtime.support.files import cache_folder, remember
from pinnion.runtime.support.orphans import if_killed, scratch_folder

FLAGS = (
    "--iree-input-type=stablehlo",
    "--iree-input-demote-f64-to-f32=false",
    # Weights are arguments, so there is little to fold, and folding it can take three times as long as all the rest.
    "--iree-opt-const-eval=false",
    "--iree-opt-const-expr-hoisting=false",
    # When two results of one fused dispatch turn out equal, IREE gives the second one's users result 0.
    "--iree-dispatch-creation-fuse-multi-use=false",
)


class CompileError(PinnionError):
    """The compiler refused a module, or crashed."""

    def __init__(self, cause: str, log: Path) -> None:
        super().__init__(f"{cause}. The full log is in {log}.")
        self.cause, self.log = cause, log


class Output(NamedTuple):
    module: bytes
    coverage: cpu.Coverage  # empty without pinnion's CPU kernels
    code: bytes = b""


def run(text: str, flags: Sequence[str]) -> Output:
    """Compile a module with `FLAGS` and `flags`, which must name the CPU: the cache may be shared between machines."""
    return _cached(text, flags, lambda log: invoke(text, flags, log=log))


def run_for_object(text: str, flags: Sequence[str]) -> Output:
    """`run` for static linking: its `code` is the object file of its kernels, if there are any."""

    def both(log: str) -> Output:
        with scratch_folder() as folder:
            path = folder / "kernels.o"
            output = invoke(text, [*flags, f"--iree-llvmcpu-static-library-output-path={path}"], log=log)
            return output._replace(code=path.read_bytes() if path.exists() else b"")

    return _cached(text, flags, both)


def run_for_binary(text: str, flags: Sequence[str], suffix: str) -> Output:
    """`run` for a GPU: its `code` is that of the one executable, if there is any, whose file name ends in `suffix`."""

    def binary(log: str) -> Output:
        with scratch_folder() as folder:
            output = invoke(text, [*flags, f"--iree-hal-dump-executable-binaries-to={folder}"], log=log)
            (code,) = [path.read_bytes() for path in folder.glob(f"*.{suffix}")] or [b""]
            return output._replace(code=code)

    return _cached(text, [*flags, suffix], binary)


@contextlib.contextmanager
def writing_kernels(text: str, log: str = "last") -> Iterator[None]:
    """A fault in pinnion's writers of kernels is a failure to compile, which a build can go on from."""
    try:
        yield
    except (PinnionError, MemoryError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
        raise CompileError(f"Writing them raised {cause}", _logged(log, traceback.format_exc(), text)) from error


def _cached(text: str, flags: Sequence[str], make: Callable[[str], Output]) -> Output:
    kernels = cache.version_of(Path(cpu.__file__).parents[1]) if _own_kernels(flags) else ""
    key = hashlib.sha256("\0".join([version(), kernels, *FLAGS, *flags, text]).encode()).hexdigest()
    if (kept := cache.recall("modules", key)) is None:
        cache.keep("modules", key, kept := tuple(make(key[:16])))
    return Output(*kept)


def invoke(text: str, flags: Sequence[str], *, log: str = "last") -> Output:
    """`run` with no cache."""
    iree = functools.partial(_iree, text=text, log=log)
    if _own_kernels(flags):
        with writing_kernels(text, log):
            return Output(*cpu.compile(text.encode(), flags, iree))
    return Output(
        vulkan.compile(text.encode(), flags, iree) if vulkan.FLAG in flags else iree(text.encode(), flags), {}
    )


def _own_kernels(flags: Sequence[str]) -> bool:
    return any(flag.startswith(cpu.FLAG) for flag in flags)


def _iree(source: bytes, flags: Sequence[str], text: str, log: str) -> bytes:
    command = [find_tool("iree-compile"), "-", *FLAGS, *flags]
    pipe = subprocess.PIPE
    # It gets its input only once it is guarded: if we are killed sooner, it reads nothing and ends.
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe) as done, if_killed("kill", "-9", done.pid):
        try:
            output, errors = done.communicate(source)
        finally:
            done.kill()  # after an interrupt
    if done.returncode == 0:
        return output
    messages = errors.decode(errors="replace")
    path = _logged(log, f"{' '.join(command)}\n\n{messages}", text)
    if error := re.search(r"(?:error|ERROR): (.*)", messages):
        raise CompileError(f"IREE refused it: {error[1][:200].rstrip('. ')}", path)
    if done.returncode < 0:
        raise CompileError(f"IREE crashed ({signal.Signals(-done.returncode).name})", path)
    raise CompileError(f"IREE failed: {messages.strip().partition(chr(10))[0][:200]}", path)


def _logged(name: str, messages: str, text: str) -> Path:
    path = cache_folder() / "logs" / f"{name}.log"
    remember(path, f"{messages}\nThe input:\n{text}".encode())
    return path


@functools.cache
def version() -> str:
    return importlib.metadata.version("iree-base-compiler")
