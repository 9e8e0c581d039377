"""What PyTorch's exporter would lose or misspell: changes in place, special values, and derivatives."""

import warnings

import jax
import numpy as np
import optax
import pytest
import torch
from torch import nn
from torch.nn import functional

from pinnion import export
from pinnion.export._importing import exported_programs
from pinnion.runtime import PinnionError
from support.torch_models import saved

pytestmark = pytest.mark.filterwarnings("error")

FAR = 1e4 * torch.tensor([[1.0, -2, 3, -4], [-1, 2, -3, 4], [4, 3, 2, 1]])  # beyond any trial's values


class Module(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def imported(function, route, folder, example):
    module = Module(function).eval()
    if route == "module":
        return export.from_torch(module, example)
    path = saved(module, route, folder, example)
    return export.from_onnx(path) if route == "onnx" else export.from_torch(path, example)


def exhaustive(*routes):
    return [pytest.param(route, marks=pytest.mark.exhaustive) for route in routes]


def slices(x):
    x[:, 0] = x[:, 0] / 2
    y = x * 2
    early = y[:, 1:3]
    y[:, :1] = 0
    y[:, 1].mul_(3)
    y[:, 2].add_(1)
    y[:, 2:].masked_fill_(x[:, 2:] > 5e3, 7.0)
    y[:, -1] = 1.0
    return torch.cat([y, early], 1)


def views(x):
    y = x.clone()
    y.view(-1).clamp_(max=3.5e4)
    y.t()[0].clamp_(min=-5e3)
    row = y.unsqueeze(1)
    y.clamp_(min=-3.5e4)
    return y + row[:, 0]


def pieces(x):
    y = x.clone()
    a, b = y.chunk(2, 1)
    a.clamp_(-5e3, 5e3)
    b.masked_fill_(b > 5e3, 0.0)
    return y + torch.cat([b, a], 1)


def literals(x):
    y = x * torch.tensor([1.0, 2.0, 3.0, 4.0])
    y[y < 0] = 0
    a, b = y.reshape(-1, 2, 2).unbind(1)
    return torch.where(a > 5e3, torch.tensor(0.0), a - 2 * b)


def other_spellings(x):
    y, mask = x.clone(), x > 1e9
    torch.clamp(x[:, :2], -5e3, 5e3, out=y[:, :2])
    mask[:, 3] |= x[:, 1] > 5e3
    return y + mask * x + torch.zeros_like(x).copy_(x[:, :1])


def through_a_list(x):
    y, steps = x.clone(), []
    for _ in range(x.size(1)):
        y.clamp_(max=5e3)
        steps.append(y.permute(1, 0))
    return torch.stack(steps)


def through_data(x):
    y = x.clone()
    y.data.clamp_(-5e3, 5e3)
    return y


def through_a_reshape(x):
    y = x.clone()
    y.reshape(-1).clamp_(-5e3, 5e3)
    return y


def in_a_loop(x):
    y = x.clone()
    first, total = y[:, 0], torch.zeros_like(x[:, 0])
    for k in range(x.size(1)):
        total += first
        y[:, k].clamp_(-5e3, 5e3)
    return y + total[:, None]


@pytest.mark.parametrize(
    "route", ["module", pytest.param("pt2", marks=pytest.mark.slow), *exhaustive("script", "trace")]
)
@pytest.mark.parametrize("function", [slices, views, pieces, literals, other_spellings, in_a_loop])
def test_changes_in_place_and_literals(function, route, tmp_path):
    model = imported(function, route, tmp_path, torch.randn(2, 4))
    with warnings.catch_warnings(action="ignore"):  # a script's |= is not in place
        wanted = (torch.jit.script(function) if route == "script" else function)(FAR.clone())
    np.testing.assert_allclose(jax.jit(model)(FAR.numpy()), wanted, rtol=1e-6)


@pytest.mark.parametrize("route", ["module", "script"])
@pytest.mark.parametrize("function", [through_data, through_a_reshape, through_a_list])
def test_a_change_that_would_be_lost_is_refused(function, route, tmp_path):
    with pytest.raises(PinnionError, match=r"changes a tensor in place \(aten::clamp_\).*Compute a new tensor"):
        imported(function, route, tmp_path, torch.randn(2, 4))


@pytest.mark.slow
def test_an_exported_program_is_compared_with_itself_and_not_with_its_script(tmp_path, monkeypatch):
    def spoil(node, original=exported_programs._make_scriptable):
        original(node)
        node.target = torch.ops.aten.cos if node.target == torch.ops.aten.sin else node.target

    monkeypatch.setattr(exported_programs, "_make_scriptable", spoil)
    with pytest.raises(PinnionError, match="does not give PyTorch's answer"):
        imported(torch.sin, "pt2", tmp_path, torch.randn(2, 4))


def test_what_tracing_misses_is_found_at_large_values():
    hidden = Module(lambda x: x * torch.from_dlpack(x.detach()).lt(50))
    with pytest.raises(PinnionError, match="at values near 100"):
        export.from_torch(hidden, torch.randn(4, 4))


def test_special_values():
    def each(x):
        ys = [torch.atan2(x, x.flip(1)), functional.logsigmoid(x), functional.softplus(x, 2, 5), x.roll(5, 1)]
        ys += [x // 0.7, x * (x.data > 5e3), torch.hypot(x, x.flip(1)), torch.logaddexp(x, x / 2)]
        return torch.stack([*ys, x + (2 - x.shape[1]) // 3])

    x = torch.tensor([[0.0, 0, 0], [0, 2.6, -1], [-200, 1e4, 0], [0, -0.1, 1]])
    model = export.from_torch(Module(each), torch.rand(2, 8))
    np.testing.assert_allclose(jax.jit(model)(x.numpy()), each(x), rtol=1e-6)


def test_derivatives_at_zero_and_through_detach():
    def each(x):
        norms = [x.norm(dim=1), torch.linalg.norm(x, dim=1), x.norm(1, 1), x.std(1), torch.std_mean(x, 1)[0]]
        ys = [x * x.detach(), x + (x.round() - x).detach(), functional.normalize(x, eps=1e-3), x.abs()]
        ys += [x.clamp(min=0), x.clamp(0, 1), functional.relu6(x), functional.hardtanh(x)]
        return torch.cat([torch.stack(norms, 1), *ys], 1)

    x, model = torch.tensor([[0.0, 0], [1, 2]]), export.from_torch(Module(each), torch.randn(3, 2))
    wanted = torch.autograd.functional.jacobian(each, x)
    np.testing.assert_allclose(jax.jit(jax.jacrev(model))(x.numpy()), wanted, rtol=1e-5, atol=1e-6)


def test_a_derivative_within_the_model_is_refused():
    @torch.enable_grad()
    def force(x):
        return torch.autograd.grad((x.requires_grad_() ** 3).sum(), x, create_graph=True)[0]

    with pytest.raises(PinnionError, match=r"takes a derivative as it runs.*jax.grad"):
        export.from_torch(Module(force), torch.randn(3, 2))


def listed_channels(x):
    y = x.clone()
    y[:, [1, 3], :, :] = functional.softplus(x[:, [1, 3], :, :])
    return y


def last_channels(x):
    y = x.clone()
    y[:, 2:, :, :] = functional.softplus(x[:, 2:, :, :])
    return y


@pytest.mark.parametrize("function", [listed_channels, last_channels])
@pytest.mark.parametrize("route", [pytest.param("onnx", marks=pytest.mark.slow), *exhaustive("script", "trace", "pt2")])
def test_assigning_to_channels_is_local(function, route, tmp_path):
    module, example, x = Module(function).eval(), torch.randn(2, 4, 5, 6), torch.randn(2, 4, 7, 9)
    if route == "onnx":
        options = {"input_names": ["x"], "dynamic_axes": {"x": [0, 2, 3]}}
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(module, (example,), tmp_path / "m.onnx", dynamo=False, **options)
        model = export.from_onnx(tmp_path / "m.onnx")
    elif route == "pt2":
        dynamic = dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO)
        model = export.from_torch(torch.export.export(module, (example,), dynamic_shapes=(dynamic,)))
    else:
        model = imported(function, route, tmp_path, example)
    export.inference(model, {"x": export.grid(1, 4, None, None)})
    np.testing.assert_allclose(model(x.numpy()), function(x), atol=1e-6)


@pytest.mark.slow
def test_traced_cells_and_resizing_by_area():
    def steps(x):
        coarse = functional.interpolate(x, scale_factor=0.5, mode="area")[:, 0].flatten(1)
        return sum(module.cells[2](module.cells[1](module.cells[0](coarse))))

    module, x = Module(steps), torch.randn(3, 2, 4, 4)
    module.cells = nn.ModuleList([nn.RNNCell(4, 4), nn.GRUCell(4, 4), nn.LSTMCell(4, 4)]).requires_grad_(False)
    np.testing.assert_allclose(export.from_torch(module, x[:2])(x.numpy()), module(x), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"scale_factor": 1.5}, {"size": (3, 11)}])
def test_resizing_to_the_exactly_nearest(options):
    module, x = Module(lambda x: functional.interpolate(x, mode="nearest-exact", **options)), torch.randn(1, 2, 7, 9)
    np.testing.assert_array_equal(export.from_torch(module, torch.randn(2, 2, 4, 4))(x.numpy()), module(x))


class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, u, v, dt: float = 1.0):
        return self.layer(u) - dt * v


def test_a_scripted_float_is_an_input(tmp_path):
    module, x = Step().eval(), torch.randn(2, 3)
    inputs = {"u": export.rows(3), "v": export.rows(3), "dt": export.fixed()}
    model = export.from_torch(saved(module, "script", tmp_path), inputs)
    assert sorted(export.inference(model).state) == ["params/layer.bias", "params/layer.weight"]
    assert export.from_torch(tmp_path / "model.pt", x, x, torch.tensor(2.0)).inputs == inputs
    np.testing.assert_allclose(model(x.numpy(), x.numpy(), 7.0), module(x, x, 7.0).detach(), atol=1e-5)


def test_a_name_of_the_models_never_means_another_input():
    model, row = export.from_torch(Step(), (torch.randn(2, 3), torch.randn(2, 3))), export.rows(3)
    for inputs in {"v": row, "u": row}, {"v": row, "U": row}:
        with pytest.raises(PinnionError, match=r"'v' is declared in the place of the model's input 'u'.*order: u, v"):
            export.inference(model, inputs)
        with pytest.raises(PinnionError, match="'v' is declared in the place"):
            export.training(model, None, optax.sgd(1), inputs, derivatives=True)
    for inputs in {"v": row, "U": row}, {"u": row, "dt": row}:
        with pytest.raises(PinnionError, match="is declared in the place"):
            export.from_torch(Step(), inputs)
    export.inference(model, {"U": row, "v": row})
    with pytest.raises(PinnionError, match=r"by position: model\(u, v\)"):
        model(u=1, v=2)


def test_mistakes_name_their_remedy(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(b"\x08\x09")
    for call, remedy in [
        (lambda: export.inference(Step(), {"x": export.rows(3)}), "export.from_torch"),
        (lambda: export.inference("model.onnx"), "export.from_onnx"),
        (lambda: export.from_torch(nn.LSTM(2, 3, proj_size=1), torch.ones(2, 2, 2)), "with proj_size"),
        (lambda: export.from_torch(path), "export.from_onnx"),
        (lambda: export.from_torch(nn.Linear(2, 2).bfloat16()), r"model.float\(\)"),
    ]:
        with pytest.raises(PinnionError, match=remedy):
            call()
