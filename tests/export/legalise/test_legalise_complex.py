"""Complex numbers, which reach IREE as pairs of reals."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
from jax import lax

from pinnion import export, runtime
from support.legalise_compare import as_complex, assert_as_jax, assert_close, call, normal

FUNCTIONS = ["abs", "angle", "exp", "log", "sqrt", "tanh"]
MORE = ["cos", "cosh", "exp2", "expm1", "log1p", "reciprocal", "sign", "sin", "sinh", "square", "tan"]


@pytest.mark.parametrize(
    ("names", "dtype"),
    [
        (FUNCTIONS, "float64"),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(MORE, "float64"), (FUNCTIONS + MORE, "float32")]),
    ],
)
def test_functions_agree_with_numpy_in_every_quadrant(device, names, dtype):
    parts = normal(2, 300, dtype=dtype) * np.geomspace(1e-6, 20, 300, dtype=dtype)
    got = call(lambda parts: {name: getattr(jnp, name)(as_complex(parts)) for name in names}, [parts], device)
    z = (parts[0] + 1j * parts[1]).astype(np.clongdouble)
    for name in names:
        result, want = got[f"['{name}']"], getattr(np, name)(z)
        if name == "log1p":  # NumPy's loses its digits near 0
            want = scipy.special.log1p(z.astype(complex))
        result = result @ [1, 1j] if np.iscomplexobj(want) else result
        condition = 1 + abs(z) * (name == "exp2")
        assert (abs(result - want) <= 8 * np.finfo(dtype).eps * condition * abs(want)).all(), name


def test_nothing_overflows_before_the_result_does(device):
    parts = np.float32([[3e30, -3e-30, 200, 0, -4], [4e30, 4e-30, 1, 0, 0]])
    z = parts[0] + 1j * parts[1]

    def functions(parts):
        z = as_complex(parts)
        return [abs(z), jnp.sqrt(z), z[:3] / z[:3].conj(), jnp.tanh(z[1:]), z[3:] ** 0.5]

    wanted = [abs(z), np.sqrt(z), z[:3] / z[:3].conj(), np.tanh(z[1:]), np.sqrt(z[3:])]
    for got, want in zip(call(functions, [parts], device).values(), wanted, strict=True):
        np.testing.assert_allclose(got @ [1, 1j] if np.iscomplexobj(want) else got, want, rtol=1e-6)


def test_indexing_products_and_control_flow(device):
    def program(parts, i):
        z = as_complex(parts)
        return {
            "indexed": z.at[i].get(mode="fill", fill_value=1 + 2j).at[i].add(1j).at[0, 1].set(2j),
            "shaped": jnp.pad(jnp.concatenate([z.T, z.T[::-1]]), 1, constant_values=1j).cumsum(0),
            "scan": lax.scan(lambda c, row: (c * row + 1j, c), z[0], z),
            "cond": lax.cond(i[0] > 0, jnp.conj, lambda z: z**-3, z),
            "while": lax.while_loop(lambda z: abs(z).sum() < 99, lambda z: 2j * z, z),
            "gradient": jax.grad(lambda z: abs(parts[0].T @ z).sum() + jnp.convolve(z[0], z[1]).prod().imag)(z),
            "equal": z == z[0],
        }

    assert_as_jax(program, normal(2, 4, 3), np.int32([0, 7, 2, 2]), device=device, roundings=128)


@pytest.mark.parametrize(
    "size", [64, pytest.param(2, marks=pytest.mark.exhaustive), pytest.param(4096, marks=pytest.mark.slow)]
)
def test_fourier_transforms_of_a_power_of_two(device, size):
    parts = normal(2, 3, size, dtype="float64")
    z = parts[0] + 1j * parts[1]

    def transforms(fft, z):
        return [fft.fft(z), fft.irfft(1j * fft.rfft(z.real)), *([fft.ifft(z.T, axis=0)] if size != 64 else [])]

    results = call(lambda parts: transforms(jnp.fft, as_complex(parts)), [parts], device)
    for got, want in zip(results.values(), transforms(np.fft, z), strict=True):
        assert_close(got @ [1, 1j] if np.iscomplexobj(want) else got, want, 32)


def test_an_optimiser_descends_on_complex_weights(build, device):
    truth = np.complex64([[1 + 2j], [-0.5j]])
    x = (normal(32, 2) + 1j * normal(32, 2, seed=1)).astype(np.complex64)
    program = export.training(
        lambda weights, x: x @ weights["w"],
        lambda model, x, y: (abs(model(x) - y) ** 2).sum(-1).mean(),
        optax.sgd(0.1),
        {"x": export.fixed(32, 2, dtype="complex64")},
        {"y": export.fixed(32, 1, dtype="complex64")},
        variables={"w": np.full((2, 1), 0.1j, np.complex64)},
    )
    net = runtime.load(build(program), device=device)
    for _ in range(60):
        net.step(x, x @ truth)
    np.testing.assert_allclose(net.state["params/w"], truth, atol=1e-5)
