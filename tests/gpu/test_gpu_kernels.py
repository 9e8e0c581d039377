"""pinnion's GPU kernels against JAX and SciPy, on the stand-in drivers. A build that leaves anything to IREE fails."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

from pinnion import export, runtime
from support.kernel_cases import PRODUCTS, SCHEDULES, normal

pytestmark = pytest.mark.filterwarnings("error:.*IREE's kernels")
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
# The two makers share the code that plans kernels, so CI runs the other cases of that plan on one.
cuda_in_ci = pytest.mark.parametrize("load", ["cuda", pytest.param("hip", marks=exhaustive)], indirect=True)


@pytest.fixture(params=["cuda", pytest.param("hip", marks=slow)])
def load(request, stand_in, build):
    target = {"cuda": "cuda", "hip": "hip:gfx90a"}[request.param]
    return lambda program: runtime.load(build(program, targets=[target]), device=request.param)


def check(load, cases, declare=lambda array: export.fixed(*array.shape, dtype=array.dtype)):
    arguments, tree = jax.tree.flatten([given for _, given in cases.values()])

    def function(*arguments):
        results = [f(*own) for (f, _), own in zip(cases.values(), tree.unflatten(arguments), strict=True)]
        return {f"y{n}_{k}": y for n, result in enumerate(results) for k, y in enumerate(jax.tree.leaves(result))}

    found = load(export.inference(function, {f"x{n}": declare(a) for n, a in enumerate(arguments)}))(*arguments)
    with jax.enable_x64(any(argument.dtype == "float64" for argument in arguments)):
        answers = jax.jit(function)(*arguments)
    for name, expected in jax.tree.map(np.asarray, answers).items():
        error = 50 * np.finfo(expected.dtype).eps * abs(expected).max() if expected.dtype.kind == "f" else 0
        np.testing.assert_allclose(found[name], expected, 0, error, err_msg=list(cases)[int(name[1:].split("_")[0])])


def test_matrix_products(load):
    check(load, PRODUCTS)


@slow
@pytest.mark.filterwarnings("ignore:The check vectors could miss")  # its loop gets no search
def test_loops_copies_and_reductions(load):
    check(load, SCHEDULES)


@slow
@cuda_in_ci
def test_work_too_large_for_one_block(load):
    def relax(u):
        def turn(carry):
            return (jnp.roll(carry[0], 1, 0) + carry[0].T) / 2, carry[1] + 1

        return jax.lax.while_loop(lambda carry: carry[1] < 2 + (carry[0].max() > 0), turn, (u, 0))

    cases = {
        "while": (relax, normal((150, 150))),
        "scan": (
            lambda x, w: jax.lax.scan(lambda h, r: (jnp.tanh(h @ w / 8 + r), h), x[0], x),
            normal((3, 700, 40), (40, 40)),
        ),
        "cond": (lambda x: [jax.lax.cond(v > 0, jnp.flip, jnp.sin, x) for v in (x[0], -x[0])], normal(30011)),
        "sums of a prime length": (lambda x: (x.sum(), x.min(), (x < 4).all(), (x > 0).sum()), normal(300007)),
        "sums over two axes": (lambda x: ((x * x).sum((0, 2)), x.max((0, 1))), normal((101, 7, 103))),
        "a weight gradient": (lambda x, g: x.T @ g, normal((5003, 64), (5003, 33))),
        "a convolution": (lambda x, w: jax.lax.conv(x, w, (2, 1), "SAME"), normal((2, 5, 21, 19), (12, 5, 3, 3))),
    }
    check(load, cases)


@pytest.mark.parametrize(
    ("move", "launches"),
    [
        (lambda y: y, 1),
        *(pytest.param(move, 2, marks=slow) for move in (jnp.transpose, lambda y: y[1:], lambda y: y[:, :1] + y)),
    ],
)
@cuda_in_ci
def test_steps_share_a_launch_if_each_thread_needs_only_its_own_results(load, stand_in, move, launches):
    def function(x):
        y = jax.lax.optimization_barrier(2 * x)
        return {"y": y, "z": move(y) + 1}

    (x,), net = normal((70, 70)), load(export.inference(function, {"x": export.fixed(70, 70)}))
    for order in ("forwards", "backwards"):
        with stand_in.order(order), stand_in.counted() as counts:
            np.testing.assert_array_equal(net(x)["z"], function(x)["z"])
        assert len(counts.launches) == launches


@slow
@pytest.mark.parametrize("seed", range(2))
@cuda_in_ci
def test_products_of_random_shapes(load, seed):
    random, cases = np.random.default_rng(seed), {}
    for _ in range(10):
        size = dict(zip("mnk", np.exp(random.uniform(0, 6, 3)).astype(int).tolist(), strict=True))
        left, right, result = (random.choice([pair, pair[::-1]]) for pair in ("mk", "kn", "mn"))
        form, dtype = f"{left},{right}->{result}", random.choice(["float32", "float64"])
        arguments = normal(*([size[axis] for axis in axes] for axes in (left, right, result)), dtype=dtype)
        cases[f"{form} {size} {dtype}"] = lambda a, b, c, form=form: c - jnp.einsum(form, a, b), arguments
    check(load, cases)


@slow
@cuda_in_ci
def test_a_block_runs_a_whole_model_on_its_rows(load):
    w, v = normal((7, 33), (33, 33))

    def recurrent(x):
        def level(hidden, inputs):
            return (jnp.tanh(inputs @ w + hidden @ v.T / 9),) * 2

        return jax.lax.scan(level, jnp.zeros((len(x), 33), "f"), x.swapaxes(0, 1))[1].swapaxes(0, 1)

    def newton(a):  # each row stops by itself
        return jax.lax.while_loop(lambda x: abs(x * x - a) > 1e-3, lambda x: (x + a / x) / 2, a + 1)

    cases = {
        "recurrent": (recurrent, normal((203, 5, 7))),
        "while": (lambda a: jax.vmap(newton)(abs(a)), normal(203)),
        "normalised": (lambda x: (jax.nn.softmax(x), jax.nn.standardize(x), (x > 1).any(1)), normal((203, 17))),
    }
    check(load, cases, lambda array: export.rows(*array.shape[1:]))


@pytest.mark.parametrize(
    ("load", "size", "dtype"),
    [
        pytest.param(maker, size, dtype, marks=slow if size in in_ci else exhaustive)
        for maker, in_ci in [("cuda", (5, 64, 333)), ("hip", (70,))]
        for size, dtype in [(70, "float64"), (5, "float32"), (64, "float64"), (333, "float32")]
    ],
    indirect=["load"],
)
def test_cholesky_and_its_solves(load, stand_in, size, dtype):
    def function(a, b):
        factor, solve = jax.lax.linalg.cholesky(a, symmetrize_input=False), jax.scipy.linalg.solve_triangular
        solved = {
            f"{kind}{trans}": solve(m, b, trans, kind == "lower")
            for kind, m in [("lower", factor), ("upper", factor.T)]
            for trans in "NT"
        }
        return {"factor": factor, **solved}

    root, b = normal((size, size), (size, 3), dtype=dtype)
    a, close = root @ root.T / size + np.eye(size, dtype=dtype), {"atol": 100 * np.finfo(dtype).eps, "rtol": 0}
    inputs = {"a": export.fixed(size, size, dtype=dtype), "b": export.fixed(size, 3, dtype=dtype)}
    net = load(export.inference(function, inputs, examples={"a": a}))
    lower, results = scipy.linalg.cholesky(a.astype(float), lower=True), []
    for order in ("forwards", "backwards", "shuffled"):
        with stand_in.order(order), stand_in.counted() as counts:
            results.append(net(np.where(np.tri(size), a, np.nan), b))  # it must not read above the diagonal
        assert len(counts.launches) <= size / 32 + 10
        np.testing.assert_equal(results[-1], results[0])
    np.testing.assert_allclose(results[0]["factor"], lower, **close)
    for name, matrix in {"lowerN": lower, "lowerT": lower.T, "upperN": lower.T, "upperT": lower}.items():
        np.testing.assert_allclose(results[0][name], np.linalg.solve(matrix, b), **close, err_msg=name)
    for bad in (0, size // 2, size - 1):
        failed = net(a - 9 * np.diag(np.arange(size) == bad), b)["factor"]
        np.testing.assert_array_equal(failed, np.where(np.tri(size), np.nan, 0))


@slow
@cuda_in_ci
def test_work_on_the_weights_is_done_once(load, stand_in):
    def model(weights, x):
        w, a, b = weights
        return jnp.tanh(x @ w.T) @ (w / jnp.linalg.norm(w) + a @ b)

    *weights, x = normal((211, 211), (211, 3), (3, 211), (700, 211))
    net = load(export.inference(model, {"x": export.rows(211)}, variables=weights))
    with stand_in.counted() as counts:
        np.testing.assert_allclose(net(x), model(weights, x), atol=2e-3)
    assert counts.launches[-1].blocks == 175 and counts.launches[-1].written <= x.nbytes


@slow
def test_more_arrays_than_a_kernel_can_have_parameters(load):
    def function(*arrays):
        total = sum(array.sum() for array in arrays[::30])
        return [array * total for array in arrays]

    check(load, {"many": (function, normal(*[3] * 270))})


def test_an_index_far_out_of_range_is_clamped_and_an_output_may_be_empty(load):
    def function(x, i):
        return {
            "window": jax.vmap(lambda i: jax.lax.dynamic_slice(x, (i,), (3,)))(i),
            "first": jax.lax.dynamic_slice(x, (i[0],), (3,)),
            "none": x[:0],
        }

    net = load(export.inference(function, {"x": export.fixed(10), "i": export.fixed(2, dtype="int64")}))
    for index, start in (2**32 + 1, 7), (2**31, 7), (-(2**31) - 20, 0):
        found = net(np.arange(10), [index, 4])
        assert found["first"].tolist() == found["window"][0].tolist() == [start, start + 1, start + 2]
        assert found["none"].shape == (0,)


@slow
def test_what_has_no_kernel_is_left_to_iree_with_a_warning(stand_in, build):
    def scatter(x):
        return jnp.asarray(x).at[:, np.int32([3, 0, 3])].add(1)

    program = export.inference(scatter, {"x": export.rows(5)})
    with pytest.warns(UserWarning, match=r"On cuda:sm_80, predict_\d+ runs on IREE's kernels.*no kernel for"):
        net = runtime.load(build(program, targets=["cuda"]), device="cuda")
    (x,) = normal((70, 5))
    np.testing.assert_array_equal(net(x), scatter(x))


@slow
def test_irees_kernels_can_be_chosen_and_a_rebuild_keeps_the_choice(stand_in, tmp_path):
    def kernels_run():
        net = runtime.load(path, device="cuda")
        with stand_in.counted() as counts:
            np.testing.assert_array_equal(net([[1, 2]]), [[2, 4]])
        return {"iree" if "dispatch" in launch.name else "pinnion" for launch in counts.launches}

    program = export.inference(lambda x: 2 * x, {"x": export.rows(2)})
    path = export.build(program, tmp_path / "net", targets=["cuda"], kernels="iree")
    assert kernels_run() == {"iree"}
    export.rebuild(path)
    assert kernels_run() == {"iree"}
    export.rebuild(path, kernels="pinnion")
    assert kernels_run() == {"pinnion"}
    with pytest.raises(runtime.PinnionError, match="`kernels` must be 'pinnion' or 'iree', not 'mine'"):
        export.rebuild(path, kernels="mine")
