"""One artifact on grids of many sizes, from Python, C and Fortran, against JAX on the whole array."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pinnion import export, runtime
from pinnion.runtime import PinnionError
from support.commands import pinnion
from support.grid_models import conv, weights
from support.native_device import GpuHost
from support.native_host import SOURCES, Failure, Host, linked, run

pytestmark = pytest.mark.slow

WEIGHTS = {"first": weights(3, 2, 3, 3), "second": weights(2, 3, 3, 3, seed=1)}
SIZES = (1, 1, 2), (2, 31, 47), (1, 301, 150), (33, 12, 9)


def model(weights, x, mask, scale):
    hidden = jnp.tanh(conv(x * mask, weights["first"], ("wrap", "reflect")))
    return {"fine": scale * hidden, "coarse": conv(hidden, weights["second"], "SAME", stride=2)}


def case(sizes, weights=WEIGHTS):
    random = np.random.default_rng(0)
    inputs = random.normal(size=(sizes[0], 2, *sizes[1:])).astype("f4"), random.random(sizes[1:], "f4"), np.float32(0.5)
    return [*map(np.asarray, inputs)], jax.device_get(jax.jit(model)(weights, *inputs))


def assert_same(results, answers):
    for name, answer in answers.items():
        np.testing.assert_allclose(results[name], answer, atol=5e-6, strict=True)


@pytest.fixture(scope="module")
def artifact(build, require):
    require("cc")
    inputs = {"x": export.grid(None, 2, None, None), "mask": export.grid(None, None), "scale": export.fixed()}
    program = export.inference(model, inputs, variables=WEIGHTS, examples={"x": case((1, 9, 70))[0][0]})
    return build(program, "local", ["cpu:host", "native", "cuda"])


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("threads", [1, 3])
def test_from_python(artifact, sizes, threads):
    inputs, answers = case(sizes)
    assert_same(runtime.load(artifact, threads=threads)(*inputs), answers)


def test_out_may_be_an_input_and_weights_may_change(artifact):
    net, other = runtime.load(artifact), {name: -array for name, array in WEIGHTS.items()}
    net.set_state({f"params/{name}": array for name, array in other.items()})
    (x, mask, _), answers = case((1, 301, 150), other)
    out = {"fine": np.concatenate([x, x[:, :1]], 1), "coarse": np.zeros_like(answers["coarse"])}
    net(out["fine"][:, :2], np.asfortranarray(mask, float), 0.5, out=out)
    assert_same(out, answers)


def test_wrong_sizes_are_named(artifact):
    net, ((x, mask, scale), _) = runtime.load(artifact), case((1, 6, 7))
    for inputs, message in [
        ((x[..., :1], mask[:, :1]), "cannot take 1 for n3 .* next sizes that it takes are 2 and 3"),
        ((x[:0], mask), "cannot take 0 for n1"),
        ((x, mask[1:]), r"'mask' has shape \(5, 7\), where float32\[6, 7\]"),
        ((x[0], mask), r"float32\[n1, 2, n2, n3\] is expected. Give x\[None\]"),
        ((net.put(x), mask), "np.asarray"),
    ]:
        with pytest.raises(PinnionError, match=message):
            net(*inputs, scale)
    with pytest.raises(PinnionError, match="dense"):
        net.jacobian(x, mask, scale)


def test_the_commands(artifact, tmp_path):
    (x, mask, scale), answers = case((2, 31, 47))
    np.savez(tmp_path / "in.npz", x=x, mask=mask, scale=scale)
    assert "float32[n1, 2, about n2/2, about n3/2]" in pinnion("inspect", artifact).out
    pinnion("verify", artifact)
    pinnion("predict", artifact, tmp_path / "in.npz", "-o", tmp_path / "out.npz")
    assert_same(np.load(tmp_path / "out.npz"), answers)


def test_a_table_of_numbers_is_a_grid(build, tmp_path):
    artifact = build(export.inference(jnp.diff, {"h": export.grid(None, None)}))
    (tmp_path / "h.csv").write_text("1,2,4\n8,16,32\n")
    assert pinnion("predict", artifact, tmp_path / "h.csv").out.split()[1:] == ["1.0,2.0", "8.0,16.0"]


@pytest.fixture(params=["cpu", "gpu", "gpu, from the host's arrays"])
def host(request, artifact, stand_in):
    if request.param == "gpu":
        return GpuHost(artifact)
    return Host(artifact, device=None if request.param == "cpu" else "cuda")


def test_from_c(host):
    for sizes in SIZES:
        inputs, answers = case(sizes)
        results = {name: np.full_like(answers[name], np.nan) for name in ("fine", "coarse")}
        host.strided("predict", sizes, *inputs, *results.values())
        assert_same(results, answers)

    (x, mask, scale), answers = case((2, 131, 47))
    fine = np.asfortranarray(np.concatenate([x, x[:, :1]], 1), float)
    coarse = np.zeros_like(answers["coarse"])[..., ::-1]
    host.strided("predict", (2, 131, 47), fine[:, :2], mask, scale, fine, coarse)
    assert_same({"fine": fine.astype("f4"), "coarse": coarse}, answers)


def test_c_gives_shapes_and_names_wrong_sizes(artifact):
    host, fine, coarse = Host(artifact), np.zeros(4, "i8"), np.zeros(4, "i8")
    host.shapes(np.array([5, 2, 9, 12]), fine, coarse)
    assert (fine.tolist(), coarse.tolist()) == ([5, 3, 9, 12], [5, 2, 5, 6])
    (x, mask, _), answers = case((1, 6, 7))
    for sizes, message in ((1, 6, -3), "cannot take -3 for n3.* 2 and 3"), ((1, 1 << 62, 1 << 62), "larger than any"):
        with pytest.raises(Failure, match=f"SHAPE.*{message}"):
            host.strided("predict", sizes, x, mask, np.ones((), "f4"), answers["fine"].copy(), answers["coarse"].copy())


def test_from_python_on_a_gpu(artifact, stand_in):
    inputs, answers = case((2, 131, 47))
    assert_same(runtime.load(artifact, device="cuda")(*inputs), answers)


def test_from_fortran(artifact, require, tmp_path):
    include, module, library = linked(artifact, "f90")
    flags = "-std=f2008", "-Wall", "-Werror", "-Wno-compare-reals", "-fcheck=all"
    run(require("gfortran"), *flags, include, module, SOURCES / "grid.f90", library, folder=tmp_path)
    (x, mask, _), answers = case((2, 70, 141))
    text = " ".join(map(str, [*x.shape[::-1], "\n", *x.ravel(), *mask.ravel()]))
    for line in run("./a.out", folder=tmp_path, input=text).splitlines():
        wanted = np.concatenate([answers["fine"].ravel(), answers["coarse"].ravel()])
        np.testing.assert_allclose(np.array(line.split(), float), wanted, atol=5e-6)


def test_derivatives_of_a_complex_model(build):
    def wave(psi, dt):
        return psi + 1j * dt * (jnp.roll(psi, 1) + jnp.roll(psi, -2) - abs(psi) ** 2 * psi)

    inputs = {"psi": export.grid(None, dtype="complex128"), "dt": export.fixed(dtype="float64")}
    artifact = build(export.inference(wave, inputs, derivatives=True), "wave", ["cpu:host", "native"])
    net, host, random = runtime.load(artifact), Host(artifact), np.random.default_rng(0)
    for size in 3, 40_001:
        psi, seed = random.normal(size=(2, size, 2)).view(complex)[..., 0]
        with jax.enable_x64():
            pushed, pulled = jax.jvp(wave, (psi, 0.1), (seed, 2.0))[1], jax.vjp(wave, psi, 0.1)[1](seed)[0]
        np.testing.assert_allclose(net.jvp(psi, 0.1, seed, 2.0), pushed, atol=1e-12)
        np.testing.assert_allclose(net.vjp(psi, 0.1, seed), pulled, atol=1e-12)
        host.strided("vjp", size, psi, np.array(0.1), seed, (result := np.zeros((size, 2), complex)[:, 1]))
        np.testing.assert_allclose(result, pulled, atol=1e-12)


def test_inline_is_refused(build):
    with pytest.raises(PinnionError, match=r"takes a grid.*native"):
        build(export.inference(jnp.diff, {"x": export.grid(None)}), targets=["inline"])
