"""What can be known of a GPU's code without the GPU. None of it shows that the results are right."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from pinnion.export import _legalise
from pinnion.export._compile import compiler, stablehlo
from pinnion.export._targets import gpu, registry
from pinnion.export._trace import tracing
from pinnion.export._trace.bookkeeping import with_bookkeeping

LOWER_PRECISION = re.compile(r"tf32|xf32|bf16|[._]f16|fp8|bf8")


def assert_sound(program, target, folder, assemblers=(), kernels="pinnion"):
    """Compile for `target` as a build does. The kernels assemble, lack no symbol, and keep their precision."""
    traced, invoke = tracing.trace(with_bookkeeping(program), "net", ["gpu"]), compiler.invoke
    for function in traced.functions.values():
        stablehlo.write(folder, function.function, _legalise.lower(function.jaxpr))

    def dumping(text, flags, **options):
        kinds = [kind for kind in ("binaries", "intermediates") if kind not in " ".join(flags)]
        return invoke(text, [*flags, *(f"--iree-hal-dump-executable-{kind}-to={folder}" for kind in kinds)], **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "invoke", dumping)
        patch.setenv("PINNION_CACHE", str(folder / "cache"))
        built, contents, _ = gpu.build(*registry.expand(target), folder, traced.manifest, "asked" * (kernels == "iree"))
    (folder / Path(built.files[1]).name).write_bytes(contents[1])
    backend, _, architecture = target.partition(":")
    listings = sorted(folder.glob("*.ptx" if backend == "cuda" else "*.rocmasm"))
    assert listings
    assembly = "\n".join(path.read_text() for path in listings)
    instructions = set(re.findall(r"^\s+(?:@!?%\w+\s+)?([a-z][\w.]+)\s", assembly, re.MULTILINE))
    assert [name for name in instructions if LOWER_PRECISION.search(name)] == []
    if backend == "cuda":
        assert ".extern .func" not in assembly
        for path in listings if shutil.which("ptxas") else ():
            for chip in (architecture, *assemblers):
                subprocess.run(["ptxas", "-O0", f"-arch={chip}", path, "-o", folder / "cubin"], check=True)
    else:
        binaries = sorted(folder.glob("*.hsaco"))
        assert binaries
        symbols = subprocess.run(["readelf", "-W", "--dyn-syms", *binaries], check=True, capture_output=True, text=True)
        assert re.findall(r"\bUND +(\S+)", symbols.stdout) == []
    return instructions
