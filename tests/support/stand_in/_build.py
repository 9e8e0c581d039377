"""Compiles the drivers, once for each version of their source."""

import fcntl
import functools
import hashlib
import shlex
import subprocess
import sys
from pathlib import Path

from iree.compiler.tools.binaries import find_tool

from pinnion.runtime.support.files import cache_folder

HERE = Path(__file__).resolve().parent
CORE = "libstand_in.so"
# Each is an empty library of that name, which depends on the core: a symbol is looked for there too.
NAMES = ["libcuda.so.1", "libcuda.so", "libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"]


@functools.cache
def home() -> Path:
    """The stand-ins' part of pinnion's cache. A process under them has its own cache inside that."""
    cache = cache_folder().resolve()
    return cache if cache.name == "stand_in" else cache / "stand_in"


@functools.cache
def folder() -> Path:
    """Where the libraries are, and the kernels that they have translated."""
    sources = sorted(path for path in HERE.glob("*/*") if path.suffix in (".cpp", ".h", ".py"))
    content = [f"{HERE}{sys.executable}".encode(), *(path.read_bytes() for path in [Path(__file__), *sources])]
    built = home() / hashlib.sha256(b"".join(content)).hexdigest()[:16]
    built.mkdir(parents=True, exist_ok=True)
    with (built / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (built / "built").exists():
            _compile([path for path in sources if path.suffix == ".cpp"], built)
            _wrap_compiler(built)
            (built / "built").touch()
    return built


def _compile(sources: list[Path], built: Path) -> None:
    def link(name: str, *arguments: str, source: str = "") -> None:
        command = ["g++", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", name, "-xc++", "-", "-xnone", *arguments]
        subprocess.run(command, input=source.encode(), cwd=built, check=True)

    paths = {"CACHE": built, "PYTHON": sys.executable, "TRANSLATOR": HERE / "kernels"}
    defines = [f'-D{name}="{path}"' for name, path in paths.items()]
    # As one unit it compiles in a third of the time. It is never unloaded, as its memory outlives a host's handle.
    unit = "".join(f'#include "{path}"\n' for path in sources)
    link(CORE, "-std=c++17", "-O1", "-Wall", "-Wl,-Bsymbolic,-z,nodelete", *defines, source=unit)
    for name in NAMES:
        link(name, "-Wl,--no-as-needed,-rpath,$ORIGIN", CORE)


def _wrap_compiler(built: Path) -> None:
    """An iree-compile that keeps the IR of what it compiles for gfx90a."""
    (kept := home() / "ir").mkdir(exist_ok=True)
    compiler = shlex.quote(find_tool("iree-compile"))
    keep = shlex.join([sys.executable, str(HERE / "kernels" / "keep_ir.py"), str(kept)])
    script = built / "iree-compile"
    script.write_text(f'#!/bin/sh\ncase "$*" in *=gfx90a*) exec {keep} {compiler} "$@";; esac\nexec {compiler} "$@"\n')
    script.chmod(0o755)
