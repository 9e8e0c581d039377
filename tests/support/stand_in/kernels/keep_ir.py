"""`python keep_ir.py FOLDER COMPILER FLAGS...` runs IREE's compiler, and keeps the LLVM IR of each AMD code object.

No emulator of AMD's machine code is packaged, so the stand-in runs that IR. It finds it by the code object's hash.
"""

import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

kept, *command = sys.argv[1:]
with tempfile.TemporaryDirectory() as spare:
    given = dict(flag.partition("=")[::2] for flag in command)
    flags = [f"--iree-hal-dump-executable-{what}-to" for what in ("binaries", "intermediates")]
    binaries, intermediates = (
        Path(given.get(flag) or given.get("--iree-hal-dump-executable-files-to", spare)) for flag in flags
    )
    status = subprocess.call([*command, f"{flags[0]}={binaries}", f"{flags[1]}={intermediates}"])
    for binary in binaries.glob("*.hsaco") if status == 0 else []:
        path = Path(kept, hashlib.sha256(binary.read_bytes()).hexdigest())
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_bytes((intermediates / f"{binary.stem}.optimized.ll").read_bytes())
        draft.replace(path)
if status < 0:
    os.kill(os.getpid(), -status)
sys.exit(status)
