"""`python kernels MODULE NAME LIBRARY` compiles one kernel for the host. The driver runs it, and loads the library."""

import contextlib
import hashlib
import subprocess
import sys
import tempfile
from pathlib import Path

import ptx

FLAGS = ["-O1", "-march=x86-64-v3", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-fwrapv", "-w"]
LINKING = ["-shared", "-fPIC", "-fno-semantic-interposition", "-Wl,-z,defs", "-lm"]


def main(module: Path, name: str, library: Path) -> None:
    if module.suffix == ".ptx":
        code, source = "", ptx.to_c(module.read_text(), name)
    else:
        import amdgpu  # LLVM is slow to load

        kept = module.parents[1] / "ir" / hashlib.sha256(module.read_bytes()).hexdigest()
        if not kept.exists():
            sys.exit("stand-in: this code object's LLVM IR was not kept. Build it under the stand-in too.")
        code, source = amdgpu.translate(kept.read_text(), name)
    # Many modules have the same kernel.
    built = library.with_name(hashlib.sha256((code + source).encode()).hexdigest()[:32] + ".so")
    if not built.exists():
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            files = {"kernel.c": source.encode()} | ({"kernel.o": amdgpu.to_object(code)} if code else {})
            for file, content in files.items():
                Path(folder, file).write_bytes(content)
            command = ["gcc", *FLAGS, "-pipe", f"-I{Path(__file__).parent}", *files, *LINKING, "-o", "kernel.so"]
            subprocess.run(command, cwd=folder, check=True)
            Path(folder, "kernel.so").replace(built)
    with contextlib.suppress(FileExistsError):
        library.symlink_to(built.name)


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
    except ptx.Untranslatable as error:
        sys.exit(f"stand-in: {sys.argv[2]}: {error}")
