"""Random programs whose values are shared, repeated and redundant, in the shapes that PINNs and optimisers have."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .legalise_programs import SIZES, Draw


def masked(draw, a, b, keep):
    return jnp.where(keep, a, 0)


def masked_twice(draw, a, b, keep):
    once = jnp.where(keep, a, 0)
    return [once, jnp.where(keep, once, 0)]


def unchanged(draw, a, b, keep):
    return draw([lambda: a * 1, lambda: a + 0, lambda: a.T.T, lambda: jnp.where(keep, a, a), lambda: -(-a)])()  # noqa: B002


def arithmetic(draw, a, b, keep):
    return draw([lambda: a * b, lambda: (a + b) / 2, lambda: (a - b) / 2, lambda: a * (1 - a) / 2, lambda: a * a])()


def smooth(draw, a, b, keep):
    return draw([jnp.tanh, jnp.sin, lambda x: jnp.exp(x) / 2, lambda x: x / (1 + (x * x.conj()).real)])(a / 2)


def chosen(draw, a, b, keep):
    return jnp.where(keep, a, b)


def summed(draw, a, b, keep):
    return (a + b.mean(draw([0, 1, None]), keepdims=True)) / 2


def mixed(draw, a, b, keep):
    return draw([lambda: a @ (b.T @ a) / a.size, lambda: (a @ b.T) @ b / a.size, lambda: a[::-1] * b[:, :1]])()


NODES = [masked, masked_twice, unchanged, arithmetic, arithmetic, smooth, chosen, summed, mixed]


def graph(seed, inputs, size):
    """Values of the inputs' shape, each made from any earlier ones. Some are made twice."""
    draw, values, made = Draw(seed), list(inputs), []
    limits = draw.random.uniform(-0.4, 0.4, 2).tolist()
    for number in range(size):
        places = [draw([len(values) - 1, draw(range(len(values)))]) for _ in range(2)]
        fresh = draw(NODES), number, *places, draw([0, 0, draw(range(len(values)))]), draw(limits)
        made.append(draw([fresh, fresh, fresh, draw(made or [fresh])]))
        node, own, a, b, tested, limit = made[-1]
        values += jax.tree.leaves(node(Draw([*seed, own]), values[a], values[b], values[tested].real < limit))
    return values


def outputs(seed, x, w):
    """Many results, among them the same one twice, or an argument."""
    draw, values = Draw([seed, 1]), graph([seed, 2], [x, jnp.broadcast_to(w[0], x.shape)], 8)
    return [value for value in values if draw([True, True, False])] + [values[-1], draw(values)]


def gradient(seed, x, w):
    values, backward = jax.vjp(lambda x, w: graph([seed, 2], [x, x @ w / 2], 5)[-3:], x, w)
    return values, backward([Draw([seed, 1]).array(x.dtype, *x.shape)] * 3)


def pinn(seed, x, w):
    """A residual of a network's derivatives at the real points of a tile; its gradient, or the normal equations."""
    draw = Draw([seed, 1])
    real, order = np.arange(len(x)) < draw(range(1, len(x) + 1)), draw([1, 1, 2])

    def along(f):
        return lambda x: jax.jvp(f, [x], [jnp.ones_like(x)])[1]

    def residual(w):
        fields = [lambda x: jnp.tanh(x @ w / len(w) + w[0] / 2)]
        for _ in range(order):
            fields.append(along(fields[-1]))
        terms = graph([seed, 2], [field(x) for field in fields], 3)
        return jnp.where(real[:, None], terms[-1] - terms[order], 0).mean(1)

    r, backward = jax.vjp(residual, w)
    if draw([True, False]):
        return r, r @ r.conj(), backward(r)
    j = jax.vmap(lambda row: backward(row)[0][0])(jnp.eye(len(x), dtype=x.dtype))
    return r, j.conj().T @ j, j.conj().T @ r


def optimiser(seed, x, w):
    """Steps with moments, clipping and refusal, whose carried arrays start equal, swap, or stay."""
    draw = Draw([seed, 1])
    order, limit = draw.random.permutation(3), draw([0.1, 0.7, 30.0])

    def step(count, state):
        weights, first, second, *spare = state
        slope = graph([seed, 2], [weights, *spare], 3)[-1] + x.mean(0)
        size = jnp.sqrt((slope * slope.conj()).real.sum() + 0.01)
        slope = slope * jnp.minimum(1, limit / size)
        first, second = 0.9 * first + 0.1 * slope, 0.99 * second + 0.01 * slope * slope.conj()
        moved = weights - first / jnp.sqrt(second.real + 0.1) / (count + 1)
        kept = jnp.where(jnp.isfinite(moved).all() & (size < 3), moved, weights)
        return kept, first, second, *([*spare, weights][place] for place in order[:2])

    start = w, jnp.zeros_like(w), jnp.zeros_like(w), w, draw([w, w.T])
    return draw(
        [
            lambda: step(0, start),
            lambda: lax.fori_loop(0, 3, step, start),
            lambda: lax.while_loop(lambda c: c[0] < 2 + (x[0, 0].real > 0), lambda c: (c[0] + 1, step(*c)), (0, start)),
            lambda: lax.cond(x[0, 0].real > 0, lambda: step(0, start), lambda: start),
        ]
    )()


def program(seed):
    """A function of two real arrays, and those arrays. A complex program takes each as its two parts."""
    draw = Draw(seed)
    shape = draw([outputs, outputs, gradient, pinn, optimiser])
    dtype, rows, width = draw(["float32", "float64", "complex128"]), draw([*SIZES, 64]), draw(SIZES)
    parts = (2,) * (dtype == "complex128")
    real = np.finfo(dtype).dtype

    def function(*arrays):
        return shape(seed, *(lax.complex(*array) if parts else array for array in arrays))

    function.__name__ = f"{shape.__name__} of {dtype}[{rows}, {width}]"
    return function, [draw.random.uniform(-0.7, 0.7, (*parts, n, width)).astype(real) for n in (rows, width)]
