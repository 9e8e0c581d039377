"""`pinnion export` on a model's file, with no script."""

import numpy as np
import pytest
import torch

from pinnion import runtime
from support.commands import pinnion, refusal
from support.native_host import linked, run
from support.onnx_files import answers, normal, written
from support.torch_models import Mlp, Several, made, ocean, saved

ONE_ROW = "(float[1, 3] x) => (float[1, 2] y) { product = MatMul(x, w) y = Tanh(product) }"
TILES = """
use ocean
type(ocean_t) :: net
real, allocatable :: x(:, :, :, :), y(:, :, :, :)
integer :: width, height
read *, height, width
allocate (x(width, height, 2, 1), y(width - 20, height - 20, 4, 1))
read *, x
call net%open()
call net%predict(x, y)
print *, y
end
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_an_onnx_file_with_rows_derivatives_and_examples(tmp_path):
    path, x = written(tmp_path, ONE_ROW, {"w": (3, 2)}), normal(9, 3)
    np.save("x.npy", x)
    done = pinnion("export", path, "--input", "x=n,3", "--derivatives", "--examples", "x.npy", "--target", "cpu:host")
    assert (done.out, done.err) == ("Exported artifacts/model\n", "")
    net, y = runtime.load("artifacts/model"), np.concatenate([answers(path, row[None])[0] for row in x])
    np.testing.assert_allclose(net(x), y, atol=1e-6)
    np.testing.assert_allclose(net.jacobian(x), (1 - y**2)[..., None] * normal(3, 2).T, atol=1e-5)


@pytest.mark.slow
def test_torchscript_with_its_inputs_in_any_order(tmp_path):
    class Scriptable(Several):
        def forward(self, state, soil, dt):
            return state + dt * self.layer(torch.cat([state, self.soil(soil)], -1))[:, :3]

    module, inputs = made(Scriptable), (torch.randn(7, 3), torch.arange(7), torch.tensor(2.0))
    shapes = "--input=dt=", "--input=soil=n:int64", "--input=state=n,3"
    pinnion("export", saved(module, "script", tmp_path), *shapes, "-o", "net", "--target", "cpu:host")
    found = runtime.load("net")(*(x.numpy() for x in inputs))
    np.testing.assert_allclose(found, module(*inputs).detach(), atol=1e-6)


@pytest.mark.exhaustive
def test_an_exported_program(tmp_path):
    module, x = made(Mlp), torch.randn(7, 5)
    pinnion("export", saved(module, "pt2", tmp_path, x), "--target", "cpu:host")
    np.testing.assert_allclose(runtime.load("artifacts/model")(x.numpy()), module(x).detach(), atol=1e-6)


@pytest.mark.slow
def test_an_ocean_models_cnn_from_torchscript_to_fortran_on_three_tiles(tmp_path, require):
    module = made(ocean)
    pinnion("export", saved(module, "script", tmp_path), "-o", "ocean", "--target", "native")
    (tmp_path / "main.f90").write_text(TILES)
    _, source, library = linked(tmp_path / "ocean", "f90")
    run(require("gfortran"), source, "main.f90", library, folder=tmp_path)
    for tile in (21, 21), (38, 64), (150, 97):
        x = torch.randn(1, 2, *tile)
        printed = run(
            "./a.out", folder=tmp_path, input=f"{tile[0]} {tile[1]}\n{' '.join(map(str, x.ravel().tolist()))}"
        )
        np.testing.assert_allclose(np.float32(printed.split()), module(x).detach().ravel(), rtol=0, atol=1e-5)


def test_mistakes(tmp_path):
    path = written(tmp_path, "(float[n, 3] a, float[n, 3] b) => (float[n, 3] y) { y = Add(a, b) }")
    assert "There is no file none.pt" in refusal("export", "none.pt")
    assert "has no input 'x'. Name one of its own (a, b)" in refusal("export", path, "--input", "x=n,3")
    assert "have the same name" in refusal("export", path, "--input", "a=n,3", "--input", "a=n,3")
    assert "it takes a: float32[?, 3]" in refusal("export", path, "--input", "a=n,4")
    assert "cannot have the dtype 'real'" in refusal("export", path, "--input", "a=n,3:real")
    for shape in ("a", "a=3,n", "a=n,?", "a=0", "a=n,,3"):
        assert "is not a name and a shape" in pinnion("export", path, "--input", shape, code=2).err
    (tmp_path / "script.py").touch()
    assert "are for an ONNX or PyTorch file" in refusal("export", "script.py", "--derivatives")
    script = saved(made(Several), "script", tmp_path)
    assert "--input state=n,60,4" in refusal("export", script)
    assert "'soil' is declared in the place" in refusal("export", script, "--input=soil=n", "--input=State=n,3")


def test_a_dynamic_sequence_asks_for_its_length(tmp_path):
    path = written(tmp_path, "(float[n, steps] x) => (float[n, steps] y) { y = Softmax(x) }")
    assert "--input" in refusal("export", path)
