"""GPU targets. Vulkan runs, on any driver; CUDA and HIP are only compiled here: see `legalise_gpu`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from pinnion import export, train
from pinnion.export._targets.gpu import Cuda
from pinnion.runtime import PinnionError
from support.legalise_compare import assert_as_jax, normal
from support.legalise_gpu import assert_sound

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
TARGETS = ["cuda:sm_80", "hip:gfx90a", "hip:gfx942", "hip:gfx1100"]


def weights(dtype, *shapes):
    return [(normal(*shape) / shape[0] * (1 + 1j if "complex" in dtype else 1)).astype(dtype) for shape in shapes]


def closure(dtype):
    def model(w, x):  # sizes that suit a GPU's matrix units, which is where precision would be lost
        return jnp.tanh(x @ w[0]) @ w[1]

    return export.inference(model, {"x": export.rows(32, dtype=dtype)}, variables=weights(dtype, (32, 64), (64, 3)))


def rnn(dtype):
    def model(w, x):
        def level(hidden, inputs):
            hidden += jax.nn.sigmoid((inputs @ w[0]).real) * (jnp.tanh(inputs @ w[0] + hidden @ w[1]) - hidden)
            return hidden, hidden

        return jax.lax.scan(level, jnp.zeros((len(x), 16), dtype), x.swapaxes(0, 1))[1].swapaxes(0, 1)

    return export.inference(
        model, {"x": export.rows(60, 10, dtype=dtype)}, variables=weights(dtype, (10, 16), (16, 16))
    )


def pinn(dtype, optimizer=None):
    is_complex = "complex" in dtype
    problem = train.ODE(lambda u, t: jnp.cos(t) + (1j if is_complex else -1) * u, 1j if is_complex else 1.0, (0, 1))
    network, real = train.MLP(16, 2, complex_weights=is_complex), np.finfo(dtype).dtype.name
    return train.program(
        problem, network=network, optimizer=optimizer or optax.adam(0.01), points=train.Random(100), dtype=real
    )


QUICK = {(closure, "complex64", "hip:gfx942"), (closure, "float64", "cuda:sm_80")}
SLOW = {  # with those, each target's matrix units, and each model and each type
    *((closure, "float32", target) for target in TARGETS),
    (closure, "float64", "hip:gfx90a"),
    (rnn, "complex64", "cuda:sm_80"),
    (rnn, "float64", "hip:gfx1100"),
    (pinn, "float32", "cuda:sm_80"),
    (rnn, "complex64", "hip:gfx90a"),
}
COMPLEX = {closure: "complex64", rnn: "complex64", pinn: "complex128"}
CASES = [
    (model, dtype, target)
    for model in COMPLEX
    for dtype in ("float32", "float64", COMPLEX[model])
    for target in TARGETS
]


@pytest.mark.parametrize(
    ("model", "dtype", "target"),
    [pytest.param(*case, marks=[] if case in QUICK else slow if case in SLOW else exhaustive) for case in CASES],
)
def test_it_compiles_at_full_precision(model, dtype, target, tmp_path, require):
    require("readelf")
    instructions = assert_sound(model(dtype), target, tmp_path)
    assert any("f64" in name for name in instructions) or np.finfo(dtype).bits == 32


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("model", "dtype"), [(closure, "float64"), (rnn, "complex64"), (pinn, "float32")])
def test_irees_kernels_compile_at_full_precision(model, dtype, target, tmp_path):
    assert_sound(model(dtype), target, tmp_path, kernels="iree")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cuda:sm_80", pytest.param("hip:gfx90a", marks=exhaustive)])
@pytest.mark.usefixtures("few_tiles")
def test_gauss_newton_compiles_with_its_cholesky(target, tmp_path):
    assert_sound(pinn("float64", train.GaussNewton()), target, tmp_path)


@pytest.mark.slow
def test_a_gpu_newer_than_iree_gets_ptx_that_assembles_for_it(tmp_path):
    assert_sound(closure("float32"), "cuda:sm_90", tmp_path, ["sm_100", "sm_120"])


@pytest.mark.parametrize(
    ("target", "ptx"),
    [("sm_75", "sm_75"), ("sm_86", "sm_86"), ("sm_90a", "sm_89"), ("sm_100", "sm_89"), ("sm_130", "sm_121")],
)
def test_the_ptx_is_never_newer_than_the_gpu(target, ptx):
    assert f"--iree-cuda-target={ptx}" in Cuda(target).flags()


def test_vulkan_refuses_float64(build):
    with pytest.raises(PinnionError, match="vulkan target is float32"):
        build(export.inference(jnp.negative, {"x": export.fixed(3, dtype="float64")}), targets=["vulkan"])


@pytest.mark.slow
def test_vulkan_runs_with_narrow_and_wide_integers(require):
    def program(flags, key):  # the generator counts in 64 bits
        return jnp.where(flags, flags.cumsum(), -1), ~flags, jax.random.bits(jax.random.wrap_key_data(key), (3, 5))

    assert_as_jax(program, np.uint8(normal(2048) > 0), np.uint32([1, 2]), device=require(device="vulkan"))


@pytest.mark.parametrize(
    "program",
    [
        lambda pixels, w: (pixels > 100) @ (pixels > 50).T,
        lambda pixels, w: w[pixels[0] % 5].T @ w,
        lambda pixels, w: jax.lax.reduce_window(pixels.astype(w.dtype), 0.0, jax.lax.add, (2, 3), (1, 1), "VALID"),
    ],
    ids=["comparisons", "gather", "window"],
)
def test_vulkan_threads_do_not_race_for_a_fused_operand(require, program):
    pixels = np.arange(0, 245, 7, np.uint8).reshape(5, 7)
    assert_as_jax(program, pixels, normal(7, 11), device=require(device="vulkan"))
