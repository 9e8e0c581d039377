"""One JAX function, taken through the stages of a build that change its code, and compared with `jax.jit`."""

import contextlib
import dataclasses
import hashlib
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pinnion.export import _legalise
from pinnion.export._compile import compiler, stablehlo
from pinnion.export._targets import gpu, registry
from pinnion.runtime import PinnionError, trial
from pinnion.runtime.format.manifest import Array, BuiltTarget, Entry, Function, Manifest, Stage


def stored(function):
    """`function` with a dict of results, each real or integer."""

    def run(*arguments):
        results = {}
        for path, result in jax.tree.leaves_with_path(function(*arguments)):
            result = jnp.stack([result.real, result.imag], -1) if jnp.iscomplexobj(result) else jnp.asarray(result)
            results[jax.tree_util.keystr(path)] = result.astype(np.int32) if result.dtype == bool else result
        return results

    return run


def is_wide(arguments):
    return any(argument.dtype.itemsize == 8 for argument in arguments)


def load(folder, manifest, device, target):
    """The first architecture that the device takes. CUDA and HIP get pinnion's kernels, as in a build."""
    for each in (candidates := registry.expand([target])):
        if not isinstance(each, gpu.GpuTarget):
            ((_, function),) = manifest.functions("gpu")
            code = compiler.run(stablehlo.read(folder, function), each.flags()).module
            return trial.Module(trial.open_device(device), BuiltTarget(each.name, ()), code)
        built, contents, _ = gpu.build(each, folder, manifest)
        for file, content in zip(built.files, contents, strict=True):
            (folder / file).parent.mkdir(exist_ok=True)
            (folder / file).write_bytes(content)
        checksums = {file: hashlib.sha256((folder / file).read_bytes()).hexdigest() for file in built.files}
        with contextlib.suppress(*[PinnionError] * (each != candidates[-1])):
            return trial.open_module(
                folder, dataclasses.replace(manifest, targets=(built,), checksums=checksums), device
            )
    raise AssertionError(f"{target} names no architecture")


def call(function, arguments, device, target=None):
    """The results of the compiled function, by name. It must leave its arguments as they were."""
    backend, _ = trial.parse(device)
    if backend == "vulkan" and is_wide(arguments):
        pytest.skip("the vulkan target is float32")
    with jax.enable_x64(is_wide(arguments)):
        jaxpr, shapes = jax.make_jaxpr(stored(function), return_shape=True)(*arguments)
    inputs = {str(index): Array(argument.shape, argument.dtype.name) for index, argument in enumerate(arguments)}
    values = {name: Array(shape.shape, shape.dtype.name) for name, shape in shapes.items()}
    main = Function("main", tuple(f"input/{k}" for k in inputs), tuple(f"value/{k}" for k in values), ("gpu",))
    entry = Entry(inputs, values, (Stage("main", "once", (main,)),), values, "dict")
    with tempfile.TemporaryDirectory() as folder:
        stablehlo.write(Path(folder), main, _legalise.lower(jaxpr))
        module = load(Path(folder), Manifest("test", {}, {"main": entry}), device, target or backend)
    opened = module.device
    with opened.lock:
        given = [opened.upload(np.array(argument, order="C")) for argument in arguments]
        results = module.acquire().call(main, dict(zip(main.inputs, given, strict=True)), (0, 1))
        for memory, argument in zip(given, arguments, strict=True):
            after = opened.peek(memory, argument.shape, argument.dtype)
            np.testing.assert_array_equal(after, argument, "argument changed")
        return {name: opened.peek(results[f"value/{name}"], a.shape, a.dtype).copy() for name, a in values.items()}


def assert_close(got, want, roundings, name=""):
    """Integers, NaNs and infinities are the same, and the rest within `roundings` of itself or of a typical value."""
    want = np.asarray(want)
    assert (got.shape, got.dtype) == (want.shape, want.dtype), name
    if want.dtype.kind not in "fc":
        np.testing.assert_array_equal(got, want, name)
        return
    tolerance, sizes = roundings * np.finfo(want.dtype).eps, abs(want[np.isfinite(want) & (want != 0)])
    np.testing.assert_allclose(got, want, tolerance, tolerance * np.median(sizes) if sizes.size else 0, err_msg=name)


def assert_as_jax(function, *arguments, device, roundings=32, target=None):
    got = call(function, arguments, device, target)
    with jax.enable_x64(is_wide(arguments)):
        want = jax.jit(stored(function)).lower(*arguments).compile({"xla_backend_optimization_level": 0})(*arguments)
    for name in want:
        assert_close(got[name], want[name], roundings, name)


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def as_complex(parts):
    return jax.lax.complex(parts[0], parts[1])
