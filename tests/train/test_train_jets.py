"""Stacked derivatives against nested `jax.jvp`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pinnion.train._networks import jets

POINTS = np.random.default_rng(0).uniform(-1, 1, (5, 2))
OPERATOR = {(0, 1): 1.0, (2, 0): -0.3, (1, 1): POINTS[:, 0], (0, 0): 2.0}


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64():
        yield


def split_tanh(z):
    return jnp.tanh(z.real) + 1j * jnp.tanh(z.imag)


def weights(kind, sizes=(3, 4, 4, 2)):
    rng = np.random.default_rng(1)

    def draw(*shape):
        return 0.5 * rng.normal(size=shape) + (0.2j * rng.normal(size=shape) if kind is complex else 0)

    return [(draw(m, n), draw(n)) for m, n in itertools.pairwise(sizes)]


def features(p):
    return jnp.stack([p[:, 0], jnp.sin(p[:, 1]), p[:, 0] * p[:, 1]], axis=1)


def derivative(f, index):
    for axis, order in enumerate(index):
        for _ in range(order):
            f = lambda p, f=f, axis=axis: jax.jvp(f, (p,), (jnp.zeros_like(p).at[:, axis].set(1),))[1]  # noqa: E731
    return f


def nested(layers, activation, wanted, sums):
    def network(p):
        x = features(p)
        for kernel, bias in layers[:-1]:
            x = activation(x @ kernel + bias)
        return x @ layers[-1][0] + layers[-1][1]

    results = {index: derivative(network, index)(POINTS) for index in wanted}
    for name, terms in sums.items():
        results[name] = sum(jnp.reshape(c, (-1, 1)) * derivative(network, i)(POINTS) for i, c in terms.items())
    return results


def channels(wanted, sums):
    needed = jets.closure([*wanted, *(index for terms in sums.values() for index in terms)])
    return {index: derivative(features, index)(POINTS) for index in needed}


def test_closure_holds_every_lower_derivative():
    assert jets.closure([(2, 0), (0, 1)]) == [(0, 0), (0, 1), (1, 0), (2, 0)]


@pytest.mark.parametrize(
    ("activation", "kind", "wanted", "sums"),
    [
        (jnp.tanh, float, [(0, 0), (0, 1), (2, 0), (3, 1)], {}),
        pytest.param(jax.nn.sigmoid, float, [(2, 2)], {}, marks=pytest.mark.exhaustive),
        (jax.nn.gelu, float, [(1, 0)], {"operator": OPERATOR}),
        pytest.param(jnp.tanh, complex, [(2, 1)], {}, marks=pytest.mark.slow),
        (split_tanh, complex, [], {"operator": OPERATOR}),
    ],
)
def test_push_matches_nested_jvp(activation, kind, wanted, sums):
    layers = weights(kind)
    found = jets.push(layers, activation, channels(wanted, sums), wanted, sums)
    expected = nested(layers, activation, wanted, sums)
    assert found.keys() == expected.keys()
    for key in expected:
        np.testing.assert_allclose(found[key], expected[key], rtol=1e-11, atol=1e-13)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [float, complex])
def test_jacobian_rows_match_vjp_of_each_point(kind):
    layers, wanted, sums = weights(kind), [(1, 0)], {"operator": OPERATOR}
    results, jacobian = jets.push_with_jacobian(layers, jnp.tanh, channels(wanted, sums), wanted, sums)
    cotangents = {key: jnp.cos(result) for key, result in results.items()}
    rows = jacobian(cotangents)
    _, pull = jax.vjp(lambda layers: list(nested(layers, jnp.tanh, wanted, sums).values()), layers)
    for point in (0, 3):
        (expected,) = pull([c * (np.arange(len(POINTS)) == point)[:, None] for c in cotangents.values()])
        for found, want in zip(jax.tree.leaves(rows), jax.tree.leaves(expected), strict=True):
            np.testing.assert_allclose(found[point], want, rtol=1e-11, atol=1e-13)
