"""One JAX function, taken through the stages of a build that change its code, and compared with `jax.jit`."""

import contextlib
import functools
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pinnion.export import _legalise
from pinnion.export._compile import compiler, stablehlo
from pinnion.export._targets import names
from pinnion.runtime._devices.choosing import parse
from pinnion.runtime._devices.hal import HalDevice
from pinnion.runtime._devices.hal_module import HalModule
from pinnion.runtime.format.manifest import Function, Target

opened_through_iree = functools.cache(HalDevice)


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


def call(function, arguments, device, target=None):
    """The results of the compiled function, by name. It must leave its arguments as they were."""
    backend, index = parse(device)
    if backend == "vulkan" and is_wide(arguments):
        pytest.skip("the vulkan target is float32")
    with jax.enable_x64(is_wide(arguments)):
        jaxpr, shapes = jax.make_jaxpr(stored(function), return_shape=True)(*arguments)
    main = Function("main", tuple(map(str, range(len(arguments)))), tuple(shapes), ("cpu",), 0, 0)
    with tempfile.TemporaryDirectory() as folder:
        stablehlo.write(Path(folder), main, _legalise.lower(jaxpr))
        text = stablehlo.read(Path(folder), main)
    opened = opened_through_iree(backend, index or 0)
    views = [opened.upload(np.array(argument, order="C")) for argument in arguments]
    for name in names.expand([target or backend]):
        code = compiler.run(text, names.flags(name)[0])
        with contextlib.suppress(RuntimeError, ValueError):  # a GPU's driver refuses code for another kind
            context = HalModule(opened, Target(name, ()), code).acquire()
            break
    results = context.call(main, dict(zip(main.inputs, views, strict=True)), (0, 1)).values()
    for view, argument in zip(views, arguments, strict=True):
        np.testing.assert_array_equal(opened.peek(view, argument.shape, argument.dtype), argument, "argument changed")
    return {
        name: opened.peek(view, shape.shape, shape.dtype).copy()
        for (name, shape), view in zip(shapes.items(), results, strict=True)
    }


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
