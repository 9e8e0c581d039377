"""IREE's compiler, in a subprocess so that its crashes are not ours, and cached by content."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import re
import signal
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from iree.compiler.tools.binaries import find_tool

from pinnion.export._compile import vulkan
from pinnion.export._kernels import cpu
from pinnion.runtime import PinnionError
from pinnion.runtime.support.files import cache_folder, remember

FLAGS = (
    "--iree-input-type=stablehlo",
    "--iree-input-demote-f64-to-f32=false",
    # Weights are arguments, so there is little to fold, and folding it can take three times as long as all the rest.
    "--iree-opt-const-eval=false",
    "--iree-opt-const-expr-hoisting=false",
    # When two results of one fused dispatch turn out equal, IREE gives the second one's users result 0.
    "--iree-dispatch-creation-fuse-multi-use=false",
)

_Result = TypeVar("_Result")


class CompileError(PinnionError):
    """The compiler refused a module, or crashed."""

    def __init__(self, cause: str, log: Path) -> None:
        super().__init__(f"IREE {cause}. Its full log is in {log}.")
        self.cause, self.log = cause, log


def first_to_compile(
    choices: Sequence[list[str]], attempt: Callable[[list[str]], _Result]
) -> tuple[list[str], _Result]:
    """The first of these sets of flags that compiles, and its result. Only the last one's failure is raised."""
    for flags in choices[:-1]:
        with contextlib.suppress(CompileError):
            return flags, attempt(flags)
    return choices[-1], attempt(choices[-1])


def run(text: str, flags: Sequence[str]) -> bytes:
    """Compile a module with `FLAGS` and `flags`, which must name the CPU: the cache may be shared between machines."""
    return _cached(text, flags, lambda log: invoke(text, flags, log=log))


def run_for_object(text: str, flags: Sequence[str]) -> tuple[bytes, bytes]:
    """`run` for static linking: its output, and the object file of its kernels (empty if there are none)."""

    def both(log: str) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "kernels.o"
            output = invoke(text, [*flags, f"--iree-llvmcpu-static-library-output-path={path}"], log=log)
            return len(output).to_bytes(8) + output + (path.read_bytes() if path.exists() else b"")

    data = _cached(text, flags, both)
    end = 8 + int.from_bytes(data[:8])
    return data[8:end], data[end:]


def run_for_binary(text: str, flags: Sequence[str], suffix: str) -> bytes:
    """The machine code of a module's one executable, whose file name ends in `suffix`."""

    def binary(log: str) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            invoke(text, [*flags, f"--iree-hal-dump-executable-binaries-to={folder}"], log=log)
            (path,) = Path(folder).glob(f"*.{suffix}")
            return path.read_bytes()

    return _cached(text, [*flags, suffix], binary)


def _cached(text: str, flags: Sequence[str], make: Callable[[str], bytes]) -> bytes:
    key = hashlib.sha256(
        "\0".join([version(), cpu.version() * _own_kernels(flags), *FLAGS, *flags, text]).encode()
    ).hexdigest()
    cached = cache_folder() / "modules" / key
    with contextlib.suppress(OSError):
        data = cached.read_bytes()
        if data[:32] == hashlib.sha256(data[32:]).digest():
            return data[32:]
    output = make(key[:16])
    remember(cached, hashlib.sha256(output).digest() + output)
    return output


def invoke(text: str, flags: Sequence[str], *, log: str = "last") -> bytes:
    """`run` with no cache."""
    iree = functools.partial(_iree, text=text, log=log)
    if vulkan.FLAG in flags:
        return vulkan.compile(text.encode(), flags, iree)
    try:
        return cpu.compile(text.encode(), flags, iree) if _own_kernels(flags) else iree(text.encode(), flags)
    except cpu.InvalidModule as error:
        raise CompileError("gave an invalid module", _logged(log, str(error), text)) from None


def _own_kernels(flags: Sequence[str]) -> bool:
    return any(flag.startswith(cpu.FLAG) for flag in flags)


def _iree(source: bytes, flags: Sequence[str], text: str, log: str) -> bytes:
    command = [find_tool("iree-compile"), "-", *FLAGS, *flags]
    done = subprocess.run(command, input=source, capture_output=True, check=False)
    if done.returncode == 0:
        return done.stdout
    messages = done.stderr.decode(errors="replace")
    path = _logged(log, f"{' '.join(command)}\n\n{messages}", text)
    if error := re.search(r"(?:error|ERROR): (.*)", messages):
        raise CompileError(f"refused it: {error[1][:200].rstrip('. ')}", path)
    if done.returncode < 0:
        raise CompileError(f"crashed ({signal.Signals(-done.returncode).name})", path)
    raise CompileError(f"failed: {messages.strip().partition(chr(10))[0][:200]}", path)


def _logged(name: str, messages: str, text: str) -> Path:
    path = cache_folder() / "logs" / f"{name}.log"
    remember(path, f"{messages}\nThe input:\n{text}".encode())
    return path


@functools.cache
def version() -> str:
    return importlib.metadata.version("iree-base-compiler")
