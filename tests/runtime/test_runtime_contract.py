"""What the runtime promises on every device. Each test runs on the device under test and on Vulkan, whose memory the
host cannot map, so that the code for GPUs really runs."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

from pinnion import export, runtime
from pinnion.runtime import PinnionError
from pinnion.runtime.format.artifact import read_manifest, write_manifest

CLOSE = {"rtol": 2e-5, "atol": 2e-6}


def mlp():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(3, 8, rngs=rngs), jnp.tanh, nnx.Linear(8, 2, rngs=rngs))


def loss(model, x, y):
    error = model(x) - y
    # Rows of zeros as padding would make this NaN, gradient and all.
    return (error**2).mean(-1) / jnp.sqrt((x**2).sum(-1)), {"absolute": jnp.abs(error).mean(-1)}


def physics(weights, z, level, wet, dt):
    return {"z": z * weights["gain"] * dt, "level": jnp.where(wet, level + 1, -level), "warm": z.real[:, 0] > 0.5}


def rows(n, width=3, seed=0):
    return np.random.default_rng(seed).normal(size=(n, width)).astype(np.float32)


def reference(x):
    layers = mlp().layers
    hidden = np.tanh(np.asarray(x, np.float64) @ layers[0].kernel[...].__array__() + layers[0].bias[...].__array__())
    return hidden @ layers[2].kernel[...].__array__() + layers[2].bias[...].__array__()


@pytest.fixture(scope="module", params=["tested", pytest.param("vulkan", marks=pytest.mark.slow)])
def where(request, device, require):
    if request.param == "tested":
        return device
    return pytest.skip("Vulkan is the device under test") if device == "vulkan" else require(device="vulkan")


@pytest.fixture(scope="module")
def targets(where):
    return ["cpu:host" if where == "cpu" else where.partition(":")[0]]


@pytest.fixture(scope="module")
def trainer(build, targets):
    program = export.training(mlp(), loss, optax.adam(1e-2), {"x": export.rows(3)}, {"y": export.rows(2)})
    return build(program, targets=targets)


@pytest.fixture
def net(trainer, where):
    return runtime.load(trainer, device=where)


@pytest.fixture(scope="module")
def mixed(build, targets, where):
    inputs = {
        "z": export.rows(2, dtype="complex64"),
        "level": export.rows(dtype="int32"),
        "wet": export.rows(dtype="bool"),
        "dt": export.fixed(),
    }
    program = export.inference(physics, inputs, variables={"gain": np.complex64(2 - 1j)})
    return runtime.load(build(program, targets=targets), device=where)


@pytest.fixture(scope="module")
def stencil(build, targets, where):
    program = export.inference(lambda u: {"u": u.at[0].set(u[-1]) / 2}, {"u": export.fixed(5, 4)})
    return runtime.load(build(program, targets=targets), device=where)


@pytest.mark.parametrize("n", [0, 1, 2, 15, 16, 17, 129, 2049, 9000, 70000])
def test_any_number_of_rows(net, n):
    x = rows(n)
    y = net(x)
    assert type(y) is np.ndarray and y.dtype == np.float32 and y.shape == (n, 2)
    assert_allclose(y, reference(x), **CLOSE)


def misaligned(x):
    return np.frombuffer(b"?" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize(
    "form",
    [
        np.asfortranarray,
        lambda x: np.repeat(np.repeat(x, 2, 0), 3, 1)[::2, ::3],
        lambda x: x[::-1].copy()[::-1],
        misaligned,  # and read-only
        np.ndarray.tolist,
        lambda x: x.astype(np.float64),
        lambda x: x.astype(">f4"),
        jnp.asarray,
    ],
)
@pytest.mark.parametrize("n", [1, 37, 5000])
def test_arrays_come_as_they_are(net, form, n):
    x = rows(n)
    given = form(x)
    assert_array_equal(net(given), net(x))
    assert_array_equal(net.gradient(given, x[:, :2])[0], net.gradient(x, x[:, :2].copy())[0])
    assert_array_equal(given, rows(n))


@pytest.mark.parametrize("n", [1, 16, 8192])
def test_a_result_outlives_later_calls(net, n):
    first = net(rows(n))
    kept = first.copy()
    net(rows(n, seed=1))
    assert_array_equal(first, kept)


def test_out_is_filled_whatever_its_layout(net):
    x = rows(40)
    for out in np.empty((40, 2), np.float32), np.empty((2, 40)).T, np.empty((80, 2), np.float32)[::2]:
        assert net(x=x, out=out) is out
        assert_array_equal(out, net(x))


def test_out_may_overlap_the_input(net):
    memory = rows(12000)
    expected = net(memory[:9000])
    assert_array_equal(net(memory[:9000], out=memory[3000:, :2]), expected)


@pytest.mark.parametrize(("strides", "apart"), [((4, 16), False), ((0, 4), False), ((8, 2), False), ((8, 12), True)])
def test_out_may_not_overlap_itself(net, strides, apart):
    x, out = rows(9), np.lib.stride_tricks.as_strided(np.zeros(40, "float32"), (9, 2), strides)
    if apart:
        assert_array_equal(net(x, out=out), net(x))
    else:
        with pytest.raises(PinnionError, match=r"two elements of .* in one place"):
            net(x, out=out)


def test_outputs_may_not_overlap_each_other(mixed):
    z, level = rows(4, 4).view(np.complex64), np.arange(4, dtype="int32")
    with pytest.raises(PinnionError, match="same memory for 'level' and 'warm'"):
        mixed(z, level, dt=0.5, wet=level > 1, out={"z": z, "level": level, "warm": level})


def test_several_inputs_and_outputs_of_every_kind(mixed):
    z, level, wet = rows(70, 4).view(np.complex64), np.arange(70), np.arange(70) % 3 == 0
    result = mixed(z, level, dt=0.5, wet=wet)
    expected = physics({"gain": np.complex64(2 - 1j)}, z, level, wet, 0.5)
    assert list(result) == ["z", "level", "warm"]
    assert [array.dtype for array in result.values()] == [np.complex64, np.int32, bool]
    assert_allclose(result["z"], expected["z"], **CLOSE)
    assert_array_equal(result["level"], expected["level"])
    assert_array_equal(result["warm"], expected["warm"])
    assert mixed.state["params/gain"] == 2 - 1j


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net: net(rows(4, 5)), r"'x' has shape \(4, 5\), where float32\[n, 3\] is expected"),
        (lambda net: net(rows(1)[0]), r"give x\[None\]"),
        (lambda net: net(rows(7).T), r"give x\.T"),
        (lambda net: net(rows(4) + 1j), r"'x' is complex .* float32\[n, 3\]"),
        (lambda net: net([["a", "b", "c"]]), "not numbers"),
        (lambda net: net([[1, 2, 3], [4]]), "not an array"),
        (lambda net: net(np.ma.masked_less(rows(9), 0)), "masked values"),
        (lambda net: net(z=rows(4)), r"'z' is not an input. Call it as predict\(x: float32\[n, 3\]\)"),
        (lambda net: net(), "'x' is missing"),
        (lambda net: net(rows(4), rows(4)), "2 inputs were given"),
        (lambda net: net(rows(4), x=rows(4)), "given twice"),
        (lambda net: net(rows(4), out=np.empty((5, 2))), r"shape \(4, 2\)"),
        (lambda net: net(rows(4), out=np.empty((4, 2), int)), "cannot hold"),
        (lambda net: net(net.put(rows(4), "float16")), "not converted"),
        (lambda net: net.step(rows(4), rows(5, 2)), "'x' has 4, 'y' has 5"),
        (lambda net: net.step(rows(0), rows(0, 2)), "no rows"),
        (lambda net: net.apply(np.zeros(50), 0), "at least 1"),
        (lambda net: net.jvp(rows(4), rows(4)), "derivatives=True"),
        (lambda net: net.fit(10), r"step\(x, y\)"),
        (lambda net: net.call("step", rows(4), rows(4, 2)), "changes the state"),
        (lambda net: net.set_state({"params/layers/0/kernal": 0}), "nearest names are: params/layers/0/kernel"),
        (lambda net: net.set_state({"params/layers/0/bias": np.zeros(9)}), r"float32\[8\] is expected"),
    ],
)
def test_mistakes_say_what_was_expected(net, call, message):
    with pytest.raises(PinnionError, match=message):
        call(net)
    assert net.steps == 0


def test_integers_are_never_rounded_or_wrapped(mixed):
    z = np.ones((1, 2))
    with pytest.raises(PinnionError, match="'level' is real"):
        mixed(z, [1.5], [True], 1)
    with pytest.raises(PinnionError, match="do not fit"):
        mixed(z, [2**40], [True], 1)


def test_new_weights_need_no_recompile(net):
    x = rows(3)
    before = net(x)
    bias = np.float32([1, -2])
    net.set_state({"params/layers/2/bias": bias})
    bias[:] = 9
    net.state["params/layers/2/bias"][:] = 9
    assert_allclose(net(x), before + np.float32([1, -2]), **CLOSE)


def test_a_refused_state_changes_nothing(net):
    with pytest.raises(PinnionError):
        net.set_state({"params/layers/2/bias": [5, 5], "params/layers/0/bias": [1]})
    assert_array_equal(net.state["params/layers/2/bias"], 0)


def test_a_hundred_adam_steps_follow_jax(net):
    model = mlp()
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x, y):
        mean = lambda model: jax.tree.map(jnp.mean, loss(model, x, y))  # noqa: E731
        (value, metrics), gradient = nnx.value_and_grad(mean, has_aux=True)(model)
        optimizer.update(model, gradient)
        return {"loss": value, **metrics}

    expected = []
    for i in range(100):
        x = rows([20, 700][i % 2], seed=i)
        expected.append(jax.tree.map(float, step(model, optimizer, x, np.sin(x[:, :2]))))
        assert net.step(x, np.sin(x[:, :2])) == pytest.approx(expected[-1], rel=2e-4)
    assert_allclose(net.state["params/layers/0/kernel"], model.layers[0].kernel[...], atol=1e-4)
    assert_allclose(net(x), model(x), atol=1e-4)
    history = net.history
    assert net.steps == 100 and list(history["step"]) == [*range(1, 64), *range(65, 100, 2), 100]
    assert_allclose(history["absolute"], [expected[step - 1]["absolute"] for step in history["step"]], rtol=2e-4)


@pytest.mark.parametrize("n", [0, 1, 33, 20000])
def test_the_gradient_is_a_sum_over_the_rows(net, n):
    x, y = rows(n), rows(n, 2, 1)
    flat, count = net.gradient(x, y)
    expected = nnx.jit(nnx.grad(lambda model: loss(model, x, y)[0].sum()))(mlp())
    expected = np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(expected)])
    assert count == n
    assert_allclose(flat, expected, atol=1e-5 * np.abs(expected).max())


def test_a_step_is_its_two_halves(trainer, where):
    whole, halves = (runtime.load(trainer, device=where) for _ in range(2))
    x, y = rows(90), rows(90, 2, 1)
    for _ in range(3):
        whole.step(x, y)
        (first, m), (second, n) = halves.gradient(x[:17], y[:17]), halves.gradient(x[17:], y[17:])
        halves.apply(first + second, m + n)
    assert halves.steps == 3
    assert_allclose(halves(x), whole(x), **CLOSE)


def test_a_checkpoint_resumes_with_the_same_bits(trainer, net, where, tmp_path):
    x, y = rows(50), rows(50, 2, 1)
    net.step(x, y)
    net.save(tmp_path / "run.safetensors")
    resumed = runtime.load(trainer, device=where)
    resumed.restore(tmp_path / "run.safetensors")
    assert resumed.step(x, y) == net.step(x, y)
    np.testing.assert_equal(resumed.state, net.state)


def test_a_step_that_is_not_finite_keeps_the_state(net):
    net.step(rows(9), rows(9, 2))
    before = net.state
    with pytest.raises(PinnionError, match="Step 2 is not finite: 'loss' is nan"):
        net.step(rows(9), np.full((9, 2), np.nan))
    with pytest.raises(PinnionError, match="Step 2 is not finite: the gradient"):
        net.apply(np.full(50, np.inf), 1)
    np.testing.assert_equal(net.state, before)


def test_threads_give_the_same_answers(trainer, net, where):
    threaded = runtime.load(trainer, device=where, threads=3)
    x, y = rows(30000), rows(30000, 2, 1)
    assert_allclose(threaded(x), net(x), **CLOSE)
    assert threaded.step(x, y) == pytest.approx(net.step(x, y), rel=1e-5)
    assert_allclose(threaded(x), net(x), **CLOSE)


@pytest.mark.parametrize("n", [0, 1, 64, 100, 5000])
def test_device_arrays_give_device_arrays(net, n):
    x, y = rows(n), rows(n, 2, 1)
    result = net(net.put(x))
    assert isinstance(result, runtime.DeviceArray) and result.shape == (n, 2) and result.device == net.device
    assert_allclose(np.asarray(result), reference(x), **CLOSE)
    assert_allclose(net(net.put(x), out=np.empty((n, 2))), reference(x), **CLOSE)
    assert_allclose(np.asarray(net.gradient(net.put(x), y)[0]), net.gradient(x, y)[0], **CLOSE)


def test_a_field_stays_on_the_device_and_is_never_updated_in_place(stencil):
    start = expected = rows(5, 4)
    field = first = stencil.put(start)
    for _ in range(3):
        field = stencil(field)["u"]
        expected = np.concatenate([expected[-1:], expected[1:]]) / 2
    assert_array_equal(np.asarray(field), expected)
    assert_array_equal(np.asarray(first), rows(5, 4))
    stencil(start)
    assert_array_equal(start, rows(5, 4))


def test_device_arrays_pass_between_models(stencil, net):
    x = rows(30)
    assert_allclose(np.asarray(net(stencil.put(x))), reference(x), **CLOSE)


@pytest.mark.parametrize("dtype", ["float32", "complex64", "int32", "uint8", "bool"])
def test_dlpack(net, dtype):
    array = np.arange(6).reshape(2, 3).astype(dtype)
    shared = net.put(array)
    if net.device.startswith("vulkan"):
        with pytest.raises(BufferError, match=r"np\.asarray"):
            shared.__dlpack__()
        return
    if net.device == "cpu":
        assert_array_equal(np.from_dlpack(shared), array, strict=True)
        return
    foreign = types.SimpleNamespace(__dlpack__=shared.__dlpack__, __dlpack_device__=shared.__dlpack_device__)
    assert_array_equal(np.asarray(net.put(foreign)), array, strict=True)


def test_verify_runs_every_function(net):
    errors = net.verify()
    assert {name.partition("_")[0] for name in errors} == {"predict", "gradient", "update", "apply"}
    assert max(errors.values()) < 1e-4


def test_a_device_that_gives_wrong_answers_is_refused(build, targets, where, tmp_path, monkeypatch):
    inputs = {"x": export.fixed(4)}
    path, other = (build(export.inference(f, inputs), targets=targets) for f in (lambda x: x + 1, lambda x: x + 1.001))
    manifest, wrong = read_manifest(path), read_manifest(other)
    files = {file: wrong.checksums[file] for target in manifest.targets for file in target.files}
    for file in files:
        (path / file).write_bytes((other / file).read_bytes())
    write_manifest(path, dataclasses.replace(manifest, checksums=manifest.checksums | files))
    monkeypatch.setenv("PINNION_CACHE", str(tmp_path))
    for _ in range(2):  # a failure is not remembered as a pass
        with pytest.raises(PinnionError, match=r"disagrees? with JAX .* 'y' of predict is off by 0\.001"):
            net = runtime.load(path, device=where)
            assert where == "cpu", "a GPU is checked as it loads"
            net.verify()
