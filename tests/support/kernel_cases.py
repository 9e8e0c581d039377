"""Functions that exercise pinnion's own kernels, on any device: {name: (function, arguments)}."""

import jax
import jax.numpy as jnp
import numpy as np

RANDOM = np.random.default_rng(0)


def normal(*shapes, dtype="float32"):
    return [RANDOM.normal(size=shape).astype(dtype) for shape in shapes]


PRODUCTS = {
    "odd sizes": (lambda x, w, b: jax.nn.relu(x @ w + b), normal((13, 27), (27, 21), (21,))),
    "transposed weights": (lambda x, w: x @ w.T, normal((50, 19), (35, 19), dtype="float64")),
    "transposed, in blocks": (lambda x, w: x @ w.T, normal((40, 203), (70, 203))),
    "one row": (lambda x, w, v: (x @ w, x @ v.T), normal((1, 61), (61, 148), (13, 61))),
    "few rows, transposed": (lambda x, w: (x[0] @ w.T, x @ w.T), normal((3, 27), (77, 27))),
    "one row of doubles": (lambda x, w: w @ x, normal(19, (45, 19), dtype="float64")),
    "one column": (lambda x, w: x @ w, normal((37, 20), (20, 1))),
    "accumulated": (lambda c, x, g: c + x.T @ g, normal((30, 33), (700, 30), (700, 33))),
    "symmetric, in blocks": (lambda j: j.T @ j, normal((601, 203), dtype="float64")),
    "long epilogue": (lambda x, w: jnp.tanh(x @ w) / 3, normal((25, 9), (9, 18), dtype="float64")),
    "batched": (lambda a, b: jnp.einsum("bij,bkj->kbi", a, b), normal((3, 7, 5), (3, 9, 5))),
}


def chase(a, b):
    """Each carried value is made from the others, so none can be updated in place."""

    def turn(carry):
        a, b, c, count = carry
        return b, a.at[count].set(c[0]), jnp.concatenate([c[1:], a[:1] + b[count]]), count + 1

    return jax.lax.while_loop(lambda carry: carry[3] < 3 + (carry[0].sum() > 1e9), turn, (a, b, a * b, 0))


def update(x, y):
    changed = jax.lax.dynamic_update_slice(x * 2, y, (jnp.int32(y[0, 0] > 1e9) + 1, jnp.int32(0)))
    return changed, changed.at[0].set(x[3]), x * 2, jnp.pad(y, ((1, 2), (0, 3)))


SCHEDULES = {
    "while": (chase, normal(5, 5)),
    "scan": (lambda x, w: jax.lax.scan(lambda h, r: (jnp.sin(h @ w + r), h), x[0], x), normal((6, 4), (4, 4))),
    "cond": (lambda x: [jax.lax.cond(v > 0, jnp.flip, lambda x: x, x) for v in (x[0], -x[0])], normal(11)),
    "updates": (update, normal((4, 3), (2, 3))),
    "standardise": (lambda x: (jax.nn.standardize(x), jax.nn.softmax(x, 0), x.max(1) > 1), normal((9, 17))),
    "long sums": (lambda x: ((x * x).sum(1), x.max(), jnp.isfinite(x).all(), (x < 3).all()), normal((2, 5003))),
    "masks": (lambda x: (jnp.triu(x, 1) + jnp.eye(7, 9, dtype="f"), jnp.tril(x).sum()), normal((3, 7, 9))),
    "gather": (lambda x: (x[np.array([4, 0, 2])].T, x[::-2, 1::3], x * np.arange(7, dtype="f")), normal((5, 7))),
    "many tensors": (lambda *xs: [x * y for x, y in zip(xs, xs[::-1], strict=True)], normal(*[3] * 20)),
}
