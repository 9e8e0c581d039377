"""Writes a folder that checks and times pinnion on a GPU machine with no network. `run.py` is what runs there.

python benchmarks/gpu/gpu_bundle.py                    # everything, into build/gpu-bundle
python benchmarks/gpu/gpu_bundle.py mlp --no-iree      # one artifact again, in the folder that is there
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.extend.core import jaxpr_as_fun

from pinnion import export, train
from pinnion.export._trace.bookkeeping import with_bookkeeping
from pinnion.export._trace.tracing import trace

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT / folder) for folder in ("examples", "examples/lorenz96", "tests")]

MOST_BYTES, NATIVE = 50_000_000, "native:x86-64-v3"
SCRIPTS = ("run.py", "gpu_checks.py", "gpu_kernels.py", "gpu_library.py", "gpu_peers.py", "gpu_times.py")
WHEELS = ("iree-base-runtime", "safetensors", "beautifulsoup4", "soupsieve", "typing-extensions")


def poisson(small):
    from poisson import problem, program

    return train.program(problem, network=train.MLP(8, 2), points=train.Sobol(128)) if small else program


def burgers(small):
    from burgers import problem

    width, depth, points = (16, 2, 100) if small else (64, 4, 2540)
    options = {"network": train.MLP(width, depth), "points": train.Sobol(points), "dtype": "float32", "scaling": False}
    return train.program(problem, optimizer=optax.adam(1e-3), **options)


def mlp(small):
    from real_networks import ReluNetwork

    return export.inference(ReluNetwork((27, *([16] if small else [128] * 4), 3)), {"x": export.rows(27)})


def trainer(small):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(3, 8, rngs=rngs), jnp.tanh, nnx.Linear(8, 2, rngs=rngs))

    def loss(model, x, y):
        return ((model(x) - y) ** 2).mean(-1)

    return export.training(model, loss, optax.adam(1e-2), {"x": export.rows(3)}, {"y": export.rows(2)})


PROGRAMS = {make.__name__: make for make in (poisson, burgers, mlp, trainer)}


def write_own_graph(program, folder):
    """The stages that a whole GPU runs in every step, as one function in StableHLO for each of JAX's platforms."""
    program = with_bookkeeping(program)
    with jax.enable_x64(program.x64), jax.default_matmul_precision("highest"):
        traced = trace(program, "step", ["gpu"])
        stages = [stage for stage in traced.manifest.entries["step"].stages if stage.every == 1]
        names = sorted(program.state)

        def step(*state):
            slots = {f"state/{name}": array for name, array in zip(names, state, strict=True)}
            slots["work"] = jnp.array([0, 1], jnp.int32)
            for stage in stages:
                function = next(function for function in stage.functions if "gpu" in function.families)
                results = jaxpr_as_fun(traced.functions[function.name].jaxpr)(*map(slots.get, function.inputs))
                slots.update(zip(function.outputs, results, strict=True))
            return *(slots[f"state/{name}"] for name in names), slots["value/report"][0]

        for platform in ("cuda", "rocm", "cpu"):
            jitted = jax.jit(step, keep_unused=True)
            exported = jax.export.export(jitted, platforms=[platform])(*map(program.state.get, names))
            (folder / f"{platform}.mlirbc").write_bytes(exported.mlir_module_serialized)


def write_for_peers(name, program, folder):
    folder.mkdir(parents=True, exist_ok=True)
    write_own_graph(program, folder)
    if name == "poisson":
        from poisson import problem

        scales = problem.scales()
        sizes = {"offset": scales.offset, "amplitude": scales.amplitude, **scales.residuals}
        (folder / "scales.json").write_text(json.dumps({key: size.item() for key, size in sizes.items()}))


def write_library(folder, options):
    """Libraries for C and Fortran, and the sources of the programs that try them."""
    from closure import Closure
    from real_networks import convection

    from support import native_host

    shutil.copytree(native_host.SOURCES, folder, dirs_exist_ok=True)
    unbuilt = shutil.ignore_patterns("build")
    shutil.copytree(ROOT / "examples/lorenz96_gpu", folder / "lorenz96_gpu", ignore=unbuilt, dirs_exist_ok=True)
    data = options.data and np.load(options.data / "convection.npz")
    np.save(folder / "y.npy", data["y_for_ones"] if data else convection()(jnp.ones(61, "float32")))
    programs = {
        "closure": native_host.closure(),
        "learner": native_host.learner(),
        "poisson": poisson(small=True),  # the large one's check vectors are 6 MB
        "convection": export.inference(convection(data), {"x": export.rows(61)}),
        "lorenz96_gpu/build/closure": export.inference(Closure(nnx.Rngs(0)), {"x": export.rows()}),
    }
    for path, program in programs.items():
        with tempfile.TemporaryDirectory() as scratch:
            built = export.build(program, Path(scratch, Path(path).name), targets=[NATIVE, *options.target.split(",")])
            unused = shutil.ignore_patterns("*.a" * (path in ("poisson", "convection")))  # those are loaded, not linked
            shutil.copytree(built / "native", folder / path / "native", ignore=unused, dirs_exist_ok=True)


def write_source(folder):
    for package in ("runtime", "cli"):
        shutil.rmtree(folder / "pinnion" / package, ignore_errors=True)
        shutil.copytree(ROOT / package, folder / "pinnion" / package, ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "pinnion" / "__init__.py").touch()  # so that it wins over a pinnion that is installed
    for script in SCRIPTS:
        shutil.copy(Path(__file__).with_name(script), folder)


def download_wheels(folder):
    platform = ["--python-version", "3.12", "--only-binary", ":all:"]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check", "--no-deps"]
    subprocess.run([*command, *platform, "-c", ROOT / "constraints.txt", "-d", folder, *WHEELS], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "parts", nargs="*", help=f"any of {', '.join(PROGRAMS)}, library, wheels or source (default: all)"
    )
    parser.add_argument("-o", "--output", type=Path, default=ROOT / "build" / "gpu-bundle")
    parser.add_argument("--target", default="cuda", help="targets, with commas between them (default: cuda)")
    parser.add_argument("--no-iree", action="store_true", help="leave out the builds with IREE's kernels")
    parser.add_argument("--no-peers", action="store_true", help="leave out what JAX and PyTorch need")
    parser.add_argument("--data", type=Path, help="the folder of convection.npz; without it, the weights are random")
    parser.add_argument("--small", action="store_true", help="small networks and few points, to try the script")
    options = parser.parse_args()
    folder, parts = options.output, options.parts or [*PROGRAMS, "library", "wheels"]
    if unknown := set(parts) - {*PROGRAMS, "library", "wheels", "source"}:
        parser.error(f"there is no part '{min(unknown)}'")

    write_source(folder)
    if "wheels" in parts:
        download_wheels(folder / "wheels")
    if "library" in parts:
        write_library(folder / "library", options)
    for name in (name for name in parts if name in PROGRAMS):
        program = PROGRAMS[name](options.small)
        for kernels in ["pinnion"] if options.no_iree else ["pinnion", "iree"]:
            path, targets = folder / "artifacts" / kernels / name, options.target.split(",")
            export.build(program, path, targets=targets, overwrite=True, kernels=kernels)
        if name in ("poisson", "burgers") and not options.no_peers:
            write_for_peers(name, program, folder / "peers" / name)
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    print(f"Wrote {folder} ({size / 1e6:.0f} MB). Copy it to the GPU machine, and run `python3 run.py` in it.")
    if size > MOST_BYTES:
        sys.exit(f"That is more than {MOST_BYTES / 1e6:.0f} MB. Give fewer targets.")


if __name__ == "__main__":
    main()
