"""What can be known of a GPU's code without the GPU. None of it shows that the results are right."""

import re
import shutil
import subprocess

from pinnion.export import _legalise
from pinnion.export._compile import compiler, stablehlo
from pinnion.export._targets import names
from pinnion.export._trace import tracing
from pinnion.export._trace.bookkeeping import with_bookkeeping

LOWER_PRECISION = re.compile(r"tf32|xf32|bf16|[._]f16|fp8|bf8")


def assert_sound(program, target, folder, assemblers=()):
    """Compile for `target` as a build does. The kernels assemble, lack no symbol, and keep their precision."""
    traced = tracing.trace(with_bookkeeping(program), "net", ["gpu"])
    for function in traced.functions.values():
        stablehlo.write(folder, function.function, _legalise.lower(function.jaxpr))
    dump = [f"--iree-hal-dump-executable-{what}-to={folder}" for what in ("binaries", "intermediates")]
    compiler.invoke(stablehlo.link(folder, traced.manifest, "gpu"), [*names.flags(target)[0], *dump])
    backend, _, architecture = target.partition(":")
    listings = sorted(folder.glob("*.ptx" if backend == "cuda" else "*.rocmasm"))
    assert listings
    assembly = "\n".join(path.read_text() for path in listings)
    instructions = set(re.findall(r"^\s+(?:@!?%\w+\s+)?([a-z][\w.]+)\s", assembly, re.MULTILINE))
    assert [name for name in instructions if LOWER_PRECISION.search(name)] == []
    if backend == "cuda":
        assert ".extern .func" not in assembly
        for path in listings if shutil.which("ptxas") else ():
            for gpu in (architecture, *assemblers):
                subprocess.run(["ptxas", "-O0", f"-arch={gpu}", path, "-o", folder / "cubin"], check=True)
    else:
        binaries = sorted(folder.glob("*.hsaco"))
        assert binaries
        symbols = subprocess.run(["readelf", "-W", "--dyn-syms", *binaries], check=True, capture_output=True, text=True)
        assert re.findall(r"\bUND +(\S+)", symbols.stdout) == []
    return instructions
