"""export.inference and export.build: models of each kind, derivatives, and what is refused."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from numpy.testing import assert_allclose

from pinnion import export, runtime
from pinnion.export import _legalise
from pinnion.export._compile import compiler as _compiler
from pinnion.runtime import PinnionError

RANDOM = np.random.default_rng(0)
X = {"x": export.rows(3)}


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def assert_same(result, expected):
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=2e-5, atol=2e-6), result, expected)


class Normed(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(use_running_average=not train)(linen.Dense(4)(x))
        return linen.Dense(2)(linen.Dropout(0.5, deterministic=not train)(jnp.tanh(x)))


@pytest.mark.slow
@pytest.mark.usefixtures("few_tiles")
def test_a_linen_module_and_its_derivatives(build, device):
    variables = jax.jit(lambda: Normed().init(jax.random.key(0), normal(2, 3), False))()
    net = runtime.load(build(export.inference(Normed(), X, variables=variables, derivatives=True)), device=device)
    x, v, w = normal(37, 3), normal(37, 3), normal(37, 2)

    @jax.jit
    def expected():
        f = lambda x: Normed().apply(variables, x, False)  # noqa: E731
        return [*jax.jvp(f, [x], [v]), jax.vjp(f, x)[1](w)[0], jax.vmap(jax.jacfwd(f))(x)]

    assert_same([net(x), net.jvp(x, v), net.vjp(x, w), net.jacobian(x)], expected())
    assert net.jacobian(x[:0]).shape == (0, 2, 3)
    assert {"params/Dense_0/kernel", "batch_stats/BatchNorm_0/mean"} < net.state.keys()


@pytest.mark.slow
@pytest.mark.usefixtures("few_tiles")
def test_derivatives_of_several_inputs_and_outputs_are_per_row(build, device):
    def step(u, kind, dt):
        return {"u": u + dt * u**2 * kind[..., None], "flux": dt * u[..., :, None] * u[..., None, :], "sign": kind > 1}

    inputs = {"u": export.rows(2), "kind": export.rows(dtype="int32"), "dt": export.fixed()}
    net = runtime.load(build(export.inference(step, inputs, derivatives=True)), device=device)
    u, kind, dt = normal(20, 2), np.arange(20, dtype=np.int32) % 3, np.float32(0.3)
    v, w = {"u": normal(20, 2), "dt": np.float32(2)}, {"u": normal(20, 2), "flux": normal(20, 2, 2)}

    def row(point, kind):
        return {name: step(point["u"], kind, point["dt"])[name] for name in w}

    jacobian = jax.jit(jax.vmap(lambda u, kind: jax.jacfwd(row)({"u": u, "dt": dt}, kind)))(u, kind)
    assert_same(net.jacobian(u, kind, dt), jacobian)
    tangents = net.jvp(u, kind, dt, v["u"], dt_tangent=v["dt"])
    assert_same(tangents, jax.jit(lambda: jax.jvp(lambda p: row(p, kind), [{"u": u, "dt": dt}], [v])[1])())
    cotangents = net.vjp(u, kind, dt, w["u"], w["flux"])
    assert cotangents["dt"].shape == (20,)
    forward = (tangents["u"] * w["u"]).sum(1) + (tangents["flux"] * w["flux"]).sum((1, 2))
    assert_allclose(forward, (cotangents["u"] * v["u"]).sum(1) + cotangents["dt"] * v["dt"], rtol=1e-4, atol=1e-5)


def test_a_fixed_input_has_one_jacobian(build, device):
    program = export.inference(lambda u: jnp.roll(u, 1) * u, {"u": export.fixed(4)}, derivatives=True)
    u = normal(4)
    expected = np.diag(np.roll(u, 1)) + np.roll(np.diag(u), -1, 1)
    assert_allclose(runtime.load(build(program), device=device).jacobian(u), expected, rtol=1e-6)


class Scaled(nnx.Module):
    def __init__(self, dtype):
        self.scale = np.array([1 / 3, 2.0, 3.0])
        self.linear = nnx.Linear(3, 2, param_dtype=dtype, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.linear(x / self.scale)


def test_float64_is_scoped_and_stays_float64(build):
    with jax.enable_x64():
        model = Scaled(jnp.float64)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        path = build(export.inference(model, {"x": export.rows(3, dtype="float64")}), targets=["cpu:host"])
    x = RANDOM.normal(size=(5, 3))
    assert_allclose(runtime.load(path)(x), x / model.scale @ np.asarray(model.linear.kernel.get_value()), rtol=1e-13)
    assert not jax.config.jax_enable_x64


def test_numpy_scales_do_not_widen_a_float32_network():
    program = export.inference(Scaled(jnp.float32), X)
    assert {array.dtype.name for array in program.state.values()} == {"float32"}


THIRDS = jnp.full(3, 1 / 3, jnp.float32)


@pytest.mark.parametrize(
    ("model", "message"),
    [(Scaled(jnp.float32), "float32 weights .'params/linear/bias'"), (lambda x: x * THIRDS, "float32 constant")],
)
def test_float32_in_a_float64_program_is_a_warning(build, model, message):
    with pytest.warns(UserWarning, match=message):
        build(export.inference(model, {"x": export.fixed(3, dtype="float64")}), targets=[])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: export.rows(0), "above zero"),
        (lambda: export.rows((3, 4)), r"as in rows\(60, 10\)"),
        (lambda: export.fixed(3, dtype="str"), "cannot have the dtype"),
        (lambda: export.inference(jnp.sin, [export.rows(3)]), "must be a dict"),
        (lambda: export.inference(jnp.sin, {"out": export.rows(3)}), "keyword"),
        (lambda: export.inference(jnp.sin, {}), "at least one input"),
        (lambda: export.inference(Normed(), X), r"variables=model\.init"),
        (lambda: export.inference(Scaled, X), "must be an NNX module"),
        (lambda: export.inference(lambda x: (x, x), X), "a flat dict of arrays"),
        (lambda: export.inference(lambda x: x.sum(0), X), r"has shape \(3,\) for n rows.*export\.fixed"),
        (lambda: export.inference(lambda x: np.sin(x), X), r"test_export_inference\.py:\d+ .*np\.sin\(x\)"),
        (lambda: export.inference(Scaled(jnp.float32), {"x": export.rows(4)}), r"self\.scale.*\n.*float32\[n, 4\]"),
        (lambda: export.build(jnp.sin, "unused"), "takes a program"),
        (lambda: export.build(export.inference(jnp.sin, X), "unused", targets=["gpu"]), "Unknown target 'gpu'"),
        (lambda: export.build(export.inference(jnp.sin, X), "unused", targets=["cpu:zen99"]), "Unknown CPU 'zen99'"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(PinnionError, match=message):
        mistake()


def test_a_wrong_answer_fails_the_build(tmp_path, monkeypatch):
    lower = _legalise.lower
    monkeypatch.setattr(_legalise, "lower", lambda jaxpr: lower(jaxpr).replace("stablehlo.add", "stablehlo.subtract"))
    with pytest.raises(PinnionError, match="IREE disagrees with JAX"):
        export.build(export.inference(lambda x: x + 1e-3, {"x": export.fixed(3)}), tmp_path / "net", targets=["cuda"])
    assert not list(tmp_path.iterdir())


def test_a_compiler_crash_names_the_operation_and_the_line(tmp_path, monkeypatch):
    """With a compiler that dies on any module that holds a `minimum`."""
    real = _compiler.find_tool("iree-compile")
    compiler = tmp_path / "compiler"
    compiler.write_text(
        f'#!/bin/sh\ntext=$(cat)\ncase "$text" in *stablehlo.minimum*) echo dying >&2; kill -SEGV $$;; esac\n'
        f'printf "%s" "$text" | exec "{real}" "$@"\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setattr(_compiler, "find_tool", lambda name: str(compiler))
    monkeypatch.setenv("PINNION_CACHE", str(tmp_path))

    def model(x):
        x = x * 2 + 1
        x = jnp.minimum(x, 2)
        return x * x

    pattern = r"'minimum' at .*test_export_inference\.py:\d+ \(`x = jnp\.minimum\(x, 2\)`\).* crashed \(SIGSEGV\)"
    with pytest.raises(PinnionError, match=pattern) as error:
        export.build(export.inference(model, {"x": export.fixed(3)}), tmp_path / "net", targets=["cpu:baseline"])
    log = str(error.value).rpartition(" is in ")[2].rstrip(".")
    assert "dying" in (tmp_path / log).read_text() and len(str(error.value)) < 600


def test_compilation_is_cached_by_content(build, monkeypatch):
    def program(gain):
        return export.inference(lambda w, x: w * x, {"x": export.fixed(3)}, variables=np.float32(gain))

    build(program(2), "first", ["cpu:host"])
    monkeypatch.setattr(_compiler, "find_tool", lambda name: pytest.fail("compiled again"))
    assert list(runtime.load(build(program(3), "second", ["cpu:host"]))([1, 2, 3])) == [3, 6, 9]


def test_a_fields_jacobian_can_be_left_out():
    inputs = {"u": export.fixed(96, 96)}
    with pytest.warns(UserWarning, match="jacobian=False"):
        assert "jacobian" in export.inference(jnp.sin, inputs, derivatives=True).entries
    assert list(export.inference(jnp.sin, inputs, derivatives=True, jacobian=False).entries) == [
        "predict",
        "jvp",
        "vjp",
    ]
