"""ONNX files against ONNX Runtime: names, weights, sizes, loops, Keras, and what is refused."""

import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from flax import nnx

from pinnion import export, runtime
from pinnion.export._importing.operations import OPERATIONS, base
from pinnion.runtime import PinnionError
from support import ROOT
from support.native_host import linked, run
from support.onnx_files import answers, normal, written

pytestmark = pytest.mark.filterwarnings("error")

KERAS = ROOT / "tests/fixtures/keras/column.onnx"
SCALED = """(float[{n}, 3] x) => (float[{n}, 2] flux) <int64[2] shape = {{{rows}, 2}}> {{
    scaled = Sub(x, mean)
    product = MatMul(scaled, w)
    sum = Add(product, b)
    active = Tanh(sum)
    flux = Reshape(active, shape)
}}"""
GRU = """(float[n, 6, 3] x) => (float[n, 6, 8] y) <int64[3] shape = {0, 0, 8}> {
    steps = Transpose<perm = [1, 0, 2]>(x)
    both = GRU<hidden_size = 4, direction = "bidirectional", linear_before_reset = 1>(steps, w, r, b)
    columns = Transpose<perm = [2, 0, 1, 3]>(both)
    y = Reshape(columns, shape)
}"""


@pytest.fixture(autouse=True, scope="module")
def _onnx(require):
    require(module="onnxruntime")


def scaled(folder, rows="n", **options):
    text = SCALED.format(n=rows, rows=-1 if rows == "n" else rows)
    return written(folder, text, {"mean": (3,), "w": (3, 2), "b": (2,)}, **options)


def agrees(path, *inputs):
    model = export.from_onnx(path)
    for found, wanted in zip(jax.tree.leaves(jax.jit(model)(*inputs)), answers(path, *inputs), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)
    return model


def test_a_file_keeps_its_names_and_its_weights_are_state(tmp_path, build):
    path, x = scaled(tmp_path), normal(20, 3)
    model = export.from_onnx(path)
    assert model.inputs == {"x": export.rows(3)}
    net = runtime.load(build(export.inference(model)))
    assert sorted(net.state) == ["buffers/mean", "params/b", "params/w"]
    np.testing.assert_allclose(net(x), answers(path, x)[0], atol=1e-6)
    net.set_state({"params/w": np.zeros((3, 2), "float32")})
    np.testing.assert_allclose(net(x)[7], np.tanh(net.state["params/b"]), atol=1e-6)


def test_a_wrapped_model_keeps_its_weights_as_state(tmp_path):
    class Doubled(nnx.Module):
        def __init__(self, net):
            self.net = net

        def __call__(self, x):
            return 2 * self.net(x)

    program = export.inference(Doubled(export.from_onnx(scaled(tmp_path))), {"t": export.rows(3)})
    assert sorted(program.state) == ["buffers/net/mean", "params/net/b", "params/net/w"]


@pytest.mark.slow
def test_fine_tuning_moves_the_weights_and_not_the_scaling(tmp_path, build):
    model, x = export.from_onnx(scaled(tmp_path)), normal(64, 3)
    loss = lambda model, x, y: ((model(x) - y) ** 2).mean(-1)  # noqa: E731
    program = export.training(model, loss, optax.adam(0.05), model.inputs, {"y": export.rows(2)})
    net, y = runtime.load(build(program)), np.tanh(x[:, :2])
    for _ in range(400):
        net.step(x, y)
    np.testing.assert_allclose(net(x), y, atol=1e-2)
    np.testing.assert_array_equal(net.state["buffers/mean"], program.state["buffers/mean"])


@pytest.mark.parametrize("batch", [1, 4])
def test_a_fixed_batch_can_be_declared_as_rows(tmp_path, batch):
    model, x = export.from_onnx(scaled(tmp_path, batch)), normal(7, 3)
    assert model.inputs == {"x": export.fixed(batch, 3)}
    export.inference(model, {"x": export.rows(3)})
    np.testing.assert_allclose(model(x), answers(scaled(tmp_path), x)[0], atol=1e-6)


@pytest.mark.parametrize(("steps", "declared"), [("n", "rows"), (5, "fixed")])
def test_a_sequence_is_not_taken_for_rows(tmp_path, steps, declared):
    text = f"""(float[{steps}, 1, 3] x) => (float[{steps}, 1, 1, 2] y) {{ y = LSTM<hidden_size = 2>(x, w, r) }}"""
    model = agrees(written(tmp_path, text, {"w": (1, 8, 3), "r": (1, 8, 2)}), normal(5, 1, 3))
    assert model.inputs["x"].rows == (declared == "rows")
    with pytest.raises(PinnionError, match="mixes its rows"):
        export.inference(model, {"x": export.rows(1, 3)})


def test_dynamic_axes_make_a_grid_and_others_are_kept(tmp_path):
    text = """(float[n, 2, h, w] x, float dt) => (float[n, 1, h, w] y) {
        c = Conv<pads = [1, 1, 1, 1]>(x, k) y = Mul(c, dt) }"""
    model = agrees(written(tmp_path, text, {"k": (1, 2, 3, 3)}), normal(1, 2, 5, 9), normal())
    assert model.inputs == {"x": export.grid(None, 2, None, None), "dt": export.fixed()}
    with pytest.raises(PinnionError, match=r"shape \(1, 3, 5, 9\) and \(\): it takes x: float32\[\?, 2, \?, \?\]"):
        model(normal(1, 3, 5, 9), 1.0)
    with pytest.raises(PinnionError, match="takes 2 inputs"):
        model(normal(1, 2, 5, 9))


def test_float64_is_kept_with_no_global_switch(tmp_path):
    text = "(double[n, 1, 4] x) => (double[n, 1, 2] y) { y = Conv(x, k) }"  # which ONNX Runtime may lack
    model, x = export.from_onnx(written(tmp_path, text, {"k": np.array([[[1 / 3, 0.1, 0.7]]])})), np.ones((1, 1, 4)) / 7
    np.testing.assert_allclose(model(x), (1 / 3 + 0.8) / 7, rtol=1e-15)
    assert export.inference(model).state["params/k"].dtype == np.float64
    assert not jax.config.jax_enable_x64


def test_a_float32_model_says_when_it_loses_float64_work(tmp_path):
    text = "(float[n] x) => (float[n] y) { wide = Cast<to = 11>(x) e = Exp(wide) y = Cast<to = 1>(e) }"
    with pytest.warns(UserWarning, match="part of its work in float64"):
        export.from_onnx(written(tmp_path, text))


def test_awkward_names_are_made_usable(tmp_path):
    text = """(float[n] "in/x:0", float[n] out) => (float[n] "a/b:0", float[n] c) {
        "a/b:0" = Neg("in/x:0") c = PRelu(out, inputs) }"""
    model = export.from_onnx(written(tmp_path, text, {"inputs": (1,)}))
    assert (list(model.inputs), list(model(normal(2), normal(2)))) == (["in_x", "out_"], ["a_b", "c"])
    assert list(export.inference(model).state) == ["params/inputs_"]


CONTROL = {
    "a branch on the data": """{ total = ReduceSum<keepdims = 0>(x) up = Greater(total, zero)
        y = If(up) <then_branch = a () => (float[3] p) { p = Exp(x) },
                    else_branch = b () => (float[3] q) { q = Neg(x) }> }""",
    "a loop until done": """{ y = Loop(many, yes, x) <body = b (int64 i, bool c, float[3] v) => (bool d, float[3] u) {
        u = Add(v, v) size = ReduceL1<keepdims = 0>(u) d = Less(size, hundred) }> }""",
    "a loop that fills a sequence": """{ empty = SequenceEmpty() count0 = SequenceLength(empty) last = Gather(x, count0)
        none = SequenceConstruct(last)
        all = Loop(three, yes, none) <body = b (int64 i, bool c, seq(float) s) => (bool d, seq(float) t) {
            d = Identity(c) v = Gather(x, i) t = SequenceInsert(s, v) }>
        count = SequenceLength(all) place = Sub(count, three) first = SequenceAt(all, place)
        stacked = ConcatFromSequence<axis = 0, new_axis = 1>(all) total = ReduceSum(stacked)
        moved = Add(x, total) y = Mul(moved, first) }""",
}


@pytest.mark.parametrize("name", CONTROL)
def test_branches_and_loops(tmp_path, name):
    constants = "<float zero = {0}, float hundred = {100}, int64 three = {3}, int64 many = {1000}, bool yes = {1}>"
    path = written(tmp_path, f"(float[3] x) => (float[3] y) {constants} {CONTROL[name]}")
    model = agrees(path, np.float32([1, 2, 3]))
    np.testing.assert_allclose(model(x := np.float32([-0.1, 0, -0.2])), answers(path, x)[0], rtol=1e-6)


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_sequences_of_different_lengths(tmp_path, kind):
    gates = 2 * {"RNN": 1, "GRU": 3, "LSTM": 4}[kind]
    text = f"""(float[5, 3, 2] x) => (float[5, 2, 3, 2] all, float[2, 3, 2] last) <int32[3] lengths = {{5, 2, 4}}> {{
        all, last = {kind}<hidden_size = 2, direction = "bidirectional", clip = 1.5>(x, w, r, b, lengths) }}"""
    agrees(written(tmp_path, text, {"w": (2, gates, 2), "r": (2, gates, 2), "b": (2, 2 * gates)}), normal(5, 3, 2))


def test_the_forms_of_an_old_opset(tmp_path):
    text = """(float[n, 2, 3, 4] x) => (float[n, 2, a, b] y) <float[4] twice = {1, 1, 2, 2}> {
        padded = Pad<pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 0.5>(x)
        clipped = Clip<min = -0.5, max = 1.0>(padded)
        cut = Slice<starts = [1], ends = [-1], axes = [3]>(clipped)
        fine = Upsample<mode = "linear">(cut, twice)
        y = Softmax<axis = 2>(fine) }"""
    agrees(written(tmp_path, text, opset=9), normal(2, 2, 3, 4))


def test_a_file_from_keras():
    model = agrees(KERAS, x := normal(5, 6, 3))
    program = export.inference(model)
    assert model.inputs == {"column": export.rows(6, 3)}
    assert str(jax.make_jaxpr(model)(x)).count(" scan[") == 1
    weights = {name: array.size for name, array in program.state.items() if name.startswith("params/")}
    assert sum(weights.values()) == 20 + 36 + 6  # as Keras counts them
    assert all(np.any(each) for each in jax.tree.leaves(nnx.grad(lambda model: model(x).sum())(model)))


IN_FORTRAN = """
use gru
type(gru_t) :: net
real :: x(3, 6, 21), y(8, 6, 21)
read *, x
call net%open()
call net%predict(x, y)
print *, y
end
"""


@pytest.mark.slow
def test_a_bidirectional_gru_from_fortran_and_on_a_gpu(tmp_path, build, require, stand_in):
    path, x = written(tmp_path, GRU, {"w": (2, 12, 3), "r": (2, 12, 4), "b": (2, 24)}), normal(21, 6, 3)
    artifact, (wanted,) = build(export.inference(export.from_onnx(path)), "gru", ["native", "cuda"]), answers(path, x)
    np.testing.assert_allclose(runtime.load(artifact, device="cuda")(x), wanted, atol=1e-5)
    (tmp_path / "main.f90").write_text(IN_FORTRAN)
    _, module, library = linked(artifact, "f90")
    run(require("gfortran"), module, "main.f90", library, folder=tmp_path)
    printed = run("./a.out", folder=tmp_path, input=" ".join(map(str, x.ravel())))
    np.testing.assert_allclose(np.float32(printed.split()), wanted.ravel(), atol=1e-5)


def test_all_unsupported_operations_are_named_at_once(tmp_path):
    text = "(float[3, 3] x) => (float y) { a = Hardmax(x) b = Relu<odd = 1>(a) c = my.Own(b) y = Det(c) }"
    with pytest.raises(PinnionError, match=r"cannot be imported: Det; Hardmax; Relu with odd; my::Own\. "):
        export.from_onnx(written(tmp_path, text))


def test_a_shape_that_depends_on_the_data_is_refused(tmp_path):
    text = "(float[4] x, int64[2] shape) => (float[a, b] y) { y = Expand(x, shape) }"
    with pytest.raises(PinnionError, match="Expand whose `shape` depends on the values of the inputs"):
        export.from_onnx(written(tmp_path, text.replace("[4]", "[1]")))


def test_a_wrong_import_is_not_accepted(tmp_path, monkeypatch):
    monkeypatch.setitem(OPERATIONS, "Tanh", base.Operation(lambda x: 1.001 * jax.numpy.tanh(x), ("x",), frozenset()))
    with pytest.raises(PinnionError, match=r"does not give ONNX Runtime's answer.*'flux' differs by 1.0e-03"):
        export.from_onnx(scaled(tmp_path))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[: len(data) // 2], "is damaged"),
        (lambda data: b"", "is damaged"),
        (lambda data: data.replace(b"scaled", b"scalEd", 1), "nothing in it gives 'scaled'"),
        (lambda data: b"PK\x03\x04" + data, "Give a PyTorch file to export.from_torch"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_damaged_file(tmp_path, change, message):
    path = scaled(tmp_path)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(PinnionError, match=message):
        export.from_onnx(path)


def test_a_missing_file(tmp_path):
    with pytest.raises(PinnionError, match="There is no file"):
        export.from_onnx(tmp_path / "none.onnx")


def test_external_weights(tmp_path):
    (folder := tmp_path / "model").mkdir()
    path = scaled(folder, save_as_external_data=True, location="___weights", size_threshold=20)
    agrees(path, normal(2, 3))

    def refused(message):
        with pytest.raises(PinnionError, match=f"keeps the weights 'w' in '.*', which is {message}"):
            export.from_onnx(path)

    outside = (folder / "___weights").rename(tmp_path / "weights")
    refused("missing")
    (folder / "___weights").write_bytes(outside.read_bytes()[:-1])
    refused("too short")
    (folder / "___weights").unlink()
    (folder / "___weights").symlink_to(outside)
    refused("outside its folder")
    path.write_bytes(path.read_bytes().replace(b"___weights", b"../weights"))
    refused("outside its folder")


@pytest.mark.parametrize("extra", ["onnx", "torch"])
def test_a_missing_extra_says_how_to_install_it(monkeypatch, extra):
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(PinnionError, match=rf"needs {extra}.*pip install '\.\[{extra}\]'"):
        getattr(export, f"from_{extra}")("model")


@pytest.mark.slow
def test_the_extras_are_imported_only_when_used():
    code = "import sys, pinnion.export; print({'onnx', 'onnxruntime', 'torch'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_the_erfc_that_keras_writes_for_a_gelu(tmp_path):
    model = export.from_onnx(written(tmp_path, "(float[n, 3] x) => (float[n, 3] y) { y = Erfc(x) }", opset=15))
    np.testing.assert_allclose(model(np.float32([[-1, 0, 5]])), [[1.8427008, 1, 1.5374598e-12]], rtol=1e-5)
