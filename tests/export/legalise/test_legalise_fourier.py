"""Fourier transforms of any length and over several axes, and a neural operator made of them."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.fft
from flax import nnx

from pinnion import export, runtime
from pinnion.export import _legalise
from pinnion.export._kernels.cpu._loops import Loops
from support import inline_hosts
from support.legalise_compare import as_complex, assert_as_jax, assert_close, call, normal, stored
from support.native_host import Host

SLOW, EXHAUSTIVE = pytest.mark.slow, pytest.mark.exhaustive


def transforms(fft, z, lengths):
    """All four over the last axes. The input of the last is not Hermitian."""
    axes = tuple(range(-len(lengths), 0))
    half = z[..., : lengths[-1] // 2 + 1]
    return [
        fft.fftn(z, axes=axes),
        fft.ifftn(z, axes=axes),
        fft.rfftn(z.real, axes=axes),
        fft.irfftn(half, lengths, axes),
    ]


@pytest.mark.parametrize(
    ("lengths", "dtype"),
    [
        ((3, 1, 50), "float32"),
        ((131,), "float64"),  # the least prime for Bluestein's method
        pytest.param((1,), "float32", marks=SLOW),
        pytest.param((30, 45), "float64", marks=SLOW),
        pytest.param((262, 2), "float32", marks=SLOW),
        *(
            pytest.param((n,), dtype, marks=EXHAUSTIVE)
            for n in (127, 1155, 131 * 137)
            for dtype in ("float32", "float64")
        ),
    ],
    ids=str,
)
def test_each_transform_is_scipys(device, lengths, dtype):
    parts = normal(2, 3, *lengths, dtype=dtype)
    results = call(lambda parts: transforms(jnp.fft, as_complex(parts), lengths), [parts], device)
    exact = transforms(scipy.fft, np.tensordot([1, 1j], parts, 1), lengths)
    for got, want in zip(results.values(), exact, strict=True):
        assert_close(got, (np.stack([want.real, want.imag], -1) if np.iscomplexobj(want) else want).astype(dtype), 32)


@SLOW
def test_a_long_prime_keeps_its_digits(device):
    """A chirp made from the angle πj²/n as it stands would lose four of them."""
    x = normal(20011, dtype="float64")
    (got,) = call(jnp.fft.rfft, [x], device).values()
    assert_close(got @ [1, 1j], scipy.fft.rfft(x), 32)


def test_irfft_ignores_the_imaginary_parts_that_numpy_does(device):
    parts = normal(2, 26)
    parts[1, 0] = np.nan
    even = parts.copy()
    even[1, -1] = 1e30
    got = call(lambda a, b: (jnp.fft.irfft(as_complex(a), 50), jnp.fft.irfft(as_complex(b), 51)), [even, parts], device)
    z = parts[0] + 1j * np.nan_to_num(parts[1])
    for result, size in zip(got.values(), (50, 51), strict=True):
        assert_close(result, np.fft.irfft(z, size).astype("float32"), 32)


@pytest.mark.parametrize(
    ("lengths", "dtype"), [((5, 26), "float32"), pytest.param((4, 131), "float64", marks=EXHAUSTIVE)], ids=str
)
def test_gradients_are_those_of_jax(device, lengths, dtype):
    def gradients(parts):
        results, pull_back = jax.vjp(lambda parts: transforms(jnp.fft, as_complex(parts), lengths), parts)
        return pull_back([result.conj() * abs(result) / result.size for result in results])

    assert_as_jax(gradients, normal(2, *lengths, dtype=dtype), device=device)


def multiplications(function, size, dtype):
    with jax.enable_x64(False):
        text = _legalise.lower(jax.make_jaxpr(stored(function))(np.zeros(size, dtype)))
    assert "dot_general" not in text and "stablehlo.while" not in text  # which this would not count
    shapes = re.findall(r"stablehlo\.multiply .*: tensor<([\dx]*)xf32>", text)
    return sum(math.prod(map(int, shape.split("x"))) for shape in shapes)


@pytest.mark.parametrize(("size", "factor"), [(96, 20), (3**7, 20), (2**14, 20), (30030, 20), (1009, 80), (16411, 80)])
def test_the_work_is_n_log_n(size, factor):
    """One matrix would take 4 n², which is from 3 to 400 times the bound."""
    assert size < multiplications(jnp.fft.fft, size, "complex64") < factor * size * math.log2(size)


def test_a_real_transform_is_little_more_than_half_the_work():
    whole = multiplications(jnp.fft.fft, 96, "complex64")
    assert multiplications(jnp.fft.rfft, 96, "float32") < 0.6 * whole
    assert multiplications(jnp.fft.irfft, 49, "complex64") < 0.7 * whole


def test_a_transform_of_inner_axes_stores_no_terms_of_its_sums(monkeypatch, tmp_path):
    results, write = [], Loops.write
    monkeypatch.setenv("PINNION_CACHE", str(tmp_path))
    monkeypatch.setattr(Loops, "write", lambda loops, nest: (results.append(nest.results), write(loops, nest)))
    x = normal(1, 6, 20, 4)
    assert_as_jax(lambda x: jnp.fft.rfft2(x, axes=(1, 2)), x, device="cpu")
    assert max(results) <= 2 * x.size


@SLOW
@pytest.mark.usefixtures("few_tiles")
def test_native_and_inline_code_transform_rows(build, require):
    def spectra(x):
        return {
            "smooth": jnp.fft.irfft2(jnp.fft.rfft2(x[:, :78].reshape(-1, 3, 26))[..., :5], (3, 26)),
            "z": jnp.fft.ifft(x),
        }

    require("gcc")
    artifact = build(export.inference(spectra, {"x": export.rows(131)}), "spectra", ["native", "inline"])
    x = normal(21, 131)
    for results in Host(artifact).evaluate("predict", x), inline_hosts.call("c", artifact, x):
        for name, want in spectra(x).items():
            assert_close(results[name], want, 32, name)


class Operator(nnx.Module):
    """A Fourier neural operator, with complex weights on the lowest modes."""

    def __init__(self, width, modes, rngs):
        self.lift, self.local, self.project = (
            nnx.Linear(*n, rngs=rngs) for n in [(1, width), (width,) * 2, (width, 1)]
        )
        self.spectral = nnx.Param(jax.random.normal(rngs(), (2 * modes, modes, width, width), "complex64") / width)

    def __call__(self, x):
        x, modes = self.lift(x), self.spectral.shape[1]
        spectrum, low = jnp.fft.rfft2(x, axes=(1, 2)), np.r_[:modes, -modes:0]
        mixed = jnp.einsum("bxyi,xyio->bxyo", spectrum[:, low, :modes], self.spectral[...])
        smooth = jnp.fft.irfft2(jnp.zeros_like(spectrum).at[:, low, :modes].set(mixed), x.shape[1:3], axes=(1, 2))
        return self.project(nnx.gelu(smooth + self.local(x)))


@SLOW
def test_a_neural_operator_on_96_by_96_predicts_and_trains_as_in_flax(build, device):
    def loss(model, x, y):
        return ((model(x) - y) ** 2).mean()

    model, field = Operator(4, 6, nnx.Rngs(0)), export.fixed(2, 96, 96, 1)
    x = np.fft.irfft2(normal(2, 5, 5, 1) * 1000, (96, 96), axes=(1, 2)).astype("float32")
    y = np.roll(x, 5, axis=1)  # which only the complex weights can do
    net = runtime.load(build(export.training(model, loss, optax.adam(0.02), {"x": field}, {"y": field})), device=device)
    predicted, gradient = nnx.jit(lambda model: (model(x), nnx.grad(loss)(model, x, y)))(model)
    assert_close(net(x), predicted, 64)
    want = np.asarray(gradient.spectral[...]).conj().ravel().view("float32")  # the last weights, by name
    np.testing.assert_allclose(net.gradient(x, y)[0][-len(want) :], want, atol=1e-5 * abs(want).max())
    losses = [net.step(x, y)["loss"] for _ in range(60)]
    assert losses[-1] < losses[0] / 20
