"""`python kernels MODULE NAME LIBRARY` compiles one kernel for the host. The driver runs it, and loads the library."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

import ptx

FLAGS = ["-O1", "-march=x86-64-v3", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-fwrapv", "-w"]


def main(module: Path, name: str, library: Path) -> None:
    source = ptx.to_c(module.read_text(), name)
    # Many modules have the same kernel.
    built = library.with_name(hashlib.sha256(source.encode()).hexdigest()[:32] + ".so")
    if not built.exists():
        draft = built.with_suffix(f".{os.getpid()}")
        command = ["gcc", *FLAGS, "-shared", "-fPIC", "-pipe", f"-I{Path(__file__).parent}", "-xc", "-", "-lm"]
        subprocess.run([*command, "-o", draft], input=source.encode(), check=True)
        draft.replace(built)
    try:
        library.symlink_to(built.name)
    except FileExistsError:
        return


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
    except ptx.Untranslatable as error:
        sys.exit(f"stand-in: {sys.argv[2]}: {error}")
