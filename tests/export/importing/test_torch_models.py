"""PyTorch's modules, TorchScript and exported programs, against PyTorch."""

import io
import json
import os
import pickle
import warnings
import zipfile

import jax
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn
from torch.nn import functional

from pinnion import export, runtime
from pinnion.runtime import PinnionError
from support.torch_models import MODELS, Fno, Mlp, Recurrent, Several, made, ocean, saved

pytestmark = pytest.mark.filterwarnings("error")

ROUTES = "module", "float64", "script", "trace", "pt2", "onnx"
QUICK = {("mlp", "module"), ("gru", "script")}
SLOW = {("mlp", "float64"), ("padded", "trace"), ("unet", "script"), ("normalised", "module"), ("mlp", "pt2")}
SLOW |= {("attention", "script"), ("fno", "script")}
IMPOSSIBLE = {("fno", "float64"), ("fno", "onnx"), ("normalised", "onnx")}  # for PyTorch itself


def case(*pair):
    return pytest.param(
        *pair, marks=() if pair in QUICK else pytest.mark.slow if pair in SLOW else pytest.mark.exhaustive
    )


class Module(nn.Module):
    """A function of a linear layer and an input."""

    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(3, 3), function

    def forward(self, x):
        return self.function(self.layer, x)


def agree(model, module, *inputs, atol=1e-5):
    wanted = jax.tree.map(lambda y: y.detach().numpy(), module(*inputs))
    found = jax.jit(model)(*(x.numpy() for x in inputs))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=0, atol=atol, strict=True), found, wanted)


@pytest.mark.parametrize(("name", "route"), [case(n, r) for n in MODELS for r in ROUTES if (n, r) not in IMPOSSIBLE])
def test_answers_gradients_and_names(name, route, tmp_path, capfd):
    make, shape = MODELS[name]
    dtype, atol = (torch.float64, 1e-13) if route == "float64" else (torch.float32, 1e-5)
    module = made(make).double() if route == "float64" else made(make)
    example, x = torch.randn(2, *shape, dtype=dtype), torch.randn(5, *shape, dtype=dtype)
    if route == "onnx":
        model = export.from_onnx(saved(module, route, tmp_path, example))
    else:
        model = export.from_torch(module if route in ROUTES[:2] else saved(module, route, tmp_path, example), example)
    assert capfd.readouterr() == ("", "")
    assert list(model.inputs.values()) == [export.rows(*shape, dtype=x.numpy().dtype)]
    state = export.inference(model).state  # which proves that the rows do not mix
    assert {array.dtype for array in state.values()} == {x.numpy().dtype}
    assert {key for key in state if key.startswith("params/")} == {f"params/{n}" for n, _ in module.named_parameters()}

    def loss(model):
        y = model(x.numpy())
        return (y**2).mean(), y

    (wanted := module(x)).square().mean().backward()
    with jax.enable_x64(route == "float64"):
        gradients, y = nnx.jit(nnx.grad(loss, has_aux=True))(model)
    np.testing.assert_allclose(y, wanted.detach().numpy(), rtol=0, atol=atol, strict=True)
    for key, weights in module.named_parameters():
        want = (torch.view_as_real(weights.grad) if weights.is_complex() else weights.grad).numpy()
        np.testing.assert_allclose(
            gradients[key].get_value(), want, atol=atol * max(1, np.abs(want).max()), err_msg=key
        )


def test_several_inputs_and_outputs_with_integers_and_assignments():
    module = made(Several)
    model = export.from_torch(module, torch.randn(4, 3), torch.tensor([0, 6, 2, 3]), torch.tensor(0.5))
    assert model.inputs == {"state": export.rows(3), "soil": export.rows(dtype="int64"), "dt": export.fixed()}
    assert model.outputs == ("state", "flux")
    export.inference(model, derivatives=True)
    with jax.enable_x64():
        agree(model, module, torch.randn(7, 3), torch.arange(7), torch.tensor(3.0))


@pytest.mark.slow
def test_a_fourier_neural_operator_on_96_by_96(build):
    module, x = made(Fno, 8, 12), torch.randn(3, 96, 96, 1)
    model = export.from_torch(module, x[:1])
    net = runtime.load(build(export.inference(model)))
    wanted = module(x).detach().numpy()
    np.testing.assert_allclose(net(x.numpy()), wanted, rtol=0, atol=1e-5 * np.abs(wanted).max())
    agree(model, module, torch.randn(1, 40, 27, 1))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [name for name in MODELS if name != "fno"])
def test_each_kind_builds_with_derivatives(name, build):
    make, shape = MODELS[name]
    module, x = made(make), torch.randn(5, *shape, requires_grad=True)
    net = runtime.load(build(export.inference(export.from_torch(module, x), derivatives=True)))
    (y := module(x)).backward(cotangent := torch.randn_like(y))
    np.testing.assert_allclose(net(x.detach().numpy()), y.detach(), atol=1e-5)
    np.testing.assert_allclose(net.vjp(x.detach().numpy(), cotangent.numpy()), x.grad, atol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("route", ["module", "script"])
@pytest.mark.parametrize("name", ["unet", "padded"])
def test_a_module_holds_at_other_sizes_and_as_a_grid(name, route, tmp_path, build):
    module, x = made(MODELS[name][0]), torch.randn(2, 2, 150, 26)
    model = export.from_torch(module if route == "module" else saved(module, route, tmp_path), torch.randn(1, 2, 8, 8))
    net = runtime.load(build(export.inference(model, {"x": export.grid(None, 2, None, None)})))
    np.testing.assert_allclose(net(x.numpy()), module(x).detach(), rtol=0, atol=1e-5)


class Habits(nn.Module):
    """A scripted loop over a cell, a given first state, and columns filled one by one."""

    def __init__(self):
        super().__init__()
        self.cell, self.lstm = nn.GRUCell(3, 4), nn.LSTM(4, 4, batch_first=True)

    def forward(self, x):
        h, steps = torch.zeros(x.shape[0], 4), []
        for t in range(x.shape[1]):
            h = self.cell(x[:, t], h)
            steps.append(h)
        y = self.lstm(torch.stack(steps, 1), (h[None], h[None]))[0]
        filled = torch.zeros(x.shape[0], 2)
        for j in range(2):
            filled[:, j] = y[:, j].sum(1)
        return filled


@pytest.mark.slow
def test_scripted_loops_hold_at_any_length(tmp_path):
    model = export.from_torch(saved(module := made(Habits), "script", tmp_path), torch.randn(2, 3, 3))
    export.inference(model)
    agree(model, module, torch.randn(4, 5, 3))


@pytest.mark.slow
def test_pytorchs_own_operations():
    def each(layer, x):
        z, fft = torch.complex(x, x.flip(1)), torch.fft
        reals = [x.expm1(), x.log1p(), x.sinh(), x.cosh(), x.asinh(), (x + 1).acosh(), (x / 2).atanh(), x.erfc()]
        reals += [
            z.angle(),
            z.imag,
            torch.vdot(x[0, 0], x[0, 1]),
            fft.rfftfreq(x.shape[1], 0.5),
            x.unflatten(1, (2, 2)),
        ]
        reals += [fft.irfft(z), fft.irfftn(z, (4, 6)), functional.adaptive_avg_pool3d(x[None], (1, 3, 2))]
        reals += [functional.adaptive_avg_pool2d(x, (3, 2))]
        others = [
            torch.polar(x, x),
            z.conj() * z.conj_physical(),
            fft.fftshift(z),
            fft.ifftshift(z, 2),
            fft.rfft(x, 5, 1),
        ]
        others += [fft.fft2(z), fft.ifft2(z, norm="forward"), fft.fftn(z), fft.ifftn(z, dim=(0, 2)), fft.rfftn(x)]
        return {f"y{n}": y for n, y in enumerate(reals + [torch.view_as_real(y) for y in others])}

    agree(export.from_torch(Module(each), torch.rand(2, 4, 3)), Module(each), torch.rand(3, 4, 5))


def test_a_spectral_derivative_with_complex_constants():
    def derivative(layer, x):
        spectrum = 1j * torch.fft.fftfreq(x.shape[-1]) * torch.fft.fft(layer(x), norm="ortho")
        return torch.fft.ifft(spectrum).real + spectrum.abs() + x.diff(dim=1).sinc().sum(1, keepdim=True)

    model = export.from_torch(module := Module(derivative), torch.randn(2, 3))
    assert sorted(export.inference(model).state) == ["params/layer.bias", "params/layer.weight"]
    agree(model, module, torch.randn(5, 3))


@pytest.mark.parametrize("read", [int, lambda size: torch.tensor([size])])
def test_a_size_that_python_read_is_not_reused(read):
    module = Module(lambda layer, x: layer(x) / read(x.shape[1]))
    model = export.from_torch(module, torch.randn(2, 4, 3))
    agree(model, module, torch.randn(9, 4, 3))
    with pytest.raises(
        PinnionError, match=r"Python read a size at .*test_torch_models.py:\d+ .*an example of this size"
    ):
        model(np.ones((2, 5, 3), "float32"))


@pytest.mark.parametrize(
    "function", [lambda layer, x: layer(x).reshape(len(x), 3, 1), lambda layer, x: layer(x)[:, :1].squeeze()]
)
def test_common_habits_still_give_rows(function):
    module = Module(function)
    model = export.from_torch(module, torch.randn(4, 3))
    assert model.inputs == {"x": export.rows(3)}
    export.inference(model)
    agree(model, module, torch.randn(6, 3))


def test_a_model_that_mixes_its_batch_keeps_its_meaning():
    module = Module(lambda layer, x: layer(x - x.mean(0)))
    model = export.from_torch(module, torch.randn(1, 3))
    assert model.inputs == {"x": export.fixed(1, 3)}
    agree(model, module, torch.randn(6, 3))
    with pytest.raises(PinnionError, match="mixes its rows"):
        export.inference(model, {"x": export.rows(3)})


def test_the_module_is_left_as_it_was():
    module = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.ReLU(inplace=True))
    module[1].load_state_dict(module[0].state_dict())  # equal weights must not merge
    module[0].requires_grad_(False)
    state = export.inference(export.from_torch(module)).state
    assert sorted(state) == ["buffers/0.bias", "buffers/0.weight", "params/1.bias", "params/1.weight"]
    assert module.training
    with warnings.catch_warnings(action="ignore"), pytest.raises(torch.onnx.errors.UnsupportedOperatorError):
        torch.onnx.export(nn.RMSNorm(3), (torch.ones(3),), io.BytesIO(), dynamo=False)  # and so is the exporter


class Branching(nn.Module):
    def forward(self, x):
        if x.max() > 1000:
            return x / 100
        return x


def test_a_branch_on_the_data_is_refused_unless_it_is_scripted(tmp_path):
    with pytest.raises(PinnionError, match=r"reads the values of its inputs at .*`if x.max\(\) > 1000:`.*torch.where"):
        export.from_torch(Branching(), torch.randn(2, 3))
    model = export.from_torch(saved(Branching(), "script", tmp_path), torch.randn(2, 3))
    agree(model, Branching(), 1e4 * torch.rand(2, 3))
    with pytest.raises(PinnionError, match="mixes its rows"):
        export.inference(model)


def test_all_unsupported_operations_are_named_at_once():
    with pytest.raises(PinnionError, match=r"cannot be imported: aten::digamma; aten::lgamma\. "):
        export.from_torch(Module(lambda layer, x: layer(x).lgamma() + x.digamma()), torch.rand(2, 3))


@pytest.mark.parametrize(
    ("layer", "route", "message"),
    [
        (nn.Dropout(), None, "is in training mode.*model.eval"),
        (nn.BatchNorm1d(3), "script", "is in training mode.*model.eval"),
        (nn.Dropout(), "trace", "different answer at each call.*model.eval"),
        (nn.BatchNorm1d(3), "trace", "runs aten::batch_norm in training mode.*model.eval"),
    ],
)
def test_training_mode_is_refused(layer, route, message, tmp_path):
    x = torch.randn(8, 3)
    with pytest.raises(PinnionError, match=message):
        export.from_torch(saved(layer, route, tmp_path, x) if route else layer, x)


def test_shapes_are_worked_out_or_asked_for(tmp_path):
    assert export.from_torch(saved(made(Mlp).double(), "script", tmp_path)).inputs == {
        "x": export.rows(5, dtype="float64")
    }
    narrow = made(ocean, (2, 3, 1))
    assert export.from_torch(saved(narrow, "script", tmp_path)).inputs == {"input": export.grid(None, 2, None, None)}
    with pytest.raises(PinnionError, match=r"does not say what shapes its inputs have \(state, soil, dt\).*--input"):
        export.from_torch(made(Several))


@pytest.mark.slow
def test_a_sequence_is_not_guessed_to_be_rows(tmp_path):
    with pytest.raises(PinnionError, match="does not say what shapes"):
        export.from_torch(saved(made(Recurrent, nn.GRU), "script", tmp_path))


def test_frozen_and_optimised_torchscript(tmp_path):
    module = made(ocean, (2, 3, 1))
    with warnings.catch_warnings(action="ignore"):
        torch.jit.freeze(torch.jit.script(module)).save(tmp_path / "frozen.pt")
        optimised = torch.jit.optimize_for_inference(torch.jit.script(module))
    with pytest.warns(UserWarning, match="frozen, so its weights have no names"):
        agree(export.from_torch(tmp_path / "frozen.pt"), module, torch.randn(1, 2, 10, 11))
    with pytest.raises(PinnionError, match="optimize_for_inference"):
        export.from_torch(optimised, torch.randn(1, 2, 10, 11))


@pytest.mark.slow
def test_an_exported_program_holds_only_where_it_says(tmp_path):
    module = Module(lambda layer, x: layer(x) if x.shape[1] < 10 else -x)
    program = torch.export.export(module, (torch.randn(2, 4, 3),), dynamic_shapes=({1: torch.export.Dim.AUTO},))
    torch.export.save(program, tmp_path / "model.pt2")
    model = export.from_torch(tmp_path / "model.pt2")
    assert model.inputs == {"x": export.grid(2, None, 3)}
    agree(model, module, torch.randn(2, 9, 3))
    with pytest.raises(PinnionError, match=r"exported only for x.shape\[1\] <"):
        model(np.ones((2, 10, 3), "float32"))


class MakesFolder:
    """Shows whether it was unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_files_that_hold_no_model(tmp_path):
    path, module = tmp_path / "model.pt", made(Mlp)

    def refused(message):
        with pytest.raises(PinnionError, match=message):
            export.from_torch(path)

    refused("There is no file")
    for zipped in (True, False):
        torch.save(module.state_dict(), path, _use_new_zipfile_serialization=zipped)
        refused("holds a state_dict: weights with no model.*load_state_dict")
        torch.save([module, MakesFolder(tmp_path / "ran")], path, _use_new_zipfile_serialization=zipped)
        refused("holds pickled Python objects")
    assert not (tmp_path / "ran").exists()
    whole = saved(module, "script", tmp_path).read_bytes()
    weights = module.layers[0].weight.detach().numpy().tobytes()
    for data in (whole[: len(whole) // 2], whole.replace(weights, weights[::-1]), b"", b"text"):
        path.write_bytes(data)
        refused("is damaged")


@pytest.mark.slow
def test_an_exported_program_is_not_unpickled_or_evaluated(tmp_path):
    path, marker = saved(made(Mlp), "pt2", tmp_path, torch.randn(2, 5)), tmp_path / "ran"
    with zipfile.ZipFile(path) as archive:
        parts = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    torch.save(MakesFolder(marker), pickled := io.BytesIO())
    weights = "data/weights/model_weights_config.json"
    constant = {"path_name": "opaque_obj_0", "is_param": False, "use_pickle": True, "tensor_meta": None}
    call = f"__import__('os').mkdir('{marker}') or Symbol(".encode()
    for changes in (
        {"data/sample_inputs/model.pt": pickled.getvalue()},
        {"data/weights/model.pt": pickled.getvalue()},
        {
            weights: parts[weights].replace(b'"use_pickle": false', b'"use_pickle": true'),
            "data/weights/weight_0": pickled.getvalue(),
        },
        {
            "data/constants/model_constants_config.json": json.dumps({"config": {"c": constant}}),
            "data/constants/opaque_obj_0": pickle.dumps(MakesFolder(marker)),
        },
        {"models/model.json": parts["models/model.json"].replace(b"Symbol(", call)},
    ):
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in (parts | changes).items():
                archive.writestr(f"model/{name}", data)
        with pytest.raises(PinnionError, match="Reading it could run any code"):
            export.from_torch(path)
        assert not marker.exists()
