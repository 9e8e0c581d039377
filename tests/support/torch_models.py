"""The kinds of PyTorch model that people bring, each small, with the shapes of its inputs."""

import warnings

import torch
from torch import nn
from torch.nn import functional


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.randn(5))
        self.register_buffer("deviation", torch.rand(5) + 1)
        layers = nn.Linear(5, 8), nn.LayerNorm(8), nn.GELU(), nn.Dropout(), nn.Linear(8, 8), nn.BatchNorm1d(8)
        self.layers = nn.Sequential(*layers, nn.LeakyReLU(), nn.Linear(8, 2))

    def forward(self, x):
        return self.layers((x - self.mean) / self.deviation) * 0.1


def padded():
    modes = "zeros", "reflect", "replicate", "circular"
    layers = [nn.Sequential(nn.Conv2d(2, 2, 3, padding=(1, 2), padding_mode=mode), nn.ELU()) for mode in modes]
    return nn.Sequential(
        *layers, nn.Conv2d(2, 4, 3, stride=2, dilation=2, groups=2), nn.AvgPool2d(3, 2, 1, True, False)
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(2, 4, 3, padding="same"), nn.BatchNorm2d(4), nn.ReLU())
        self.bottom = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(4, 4, 3, padding=1), nn.SiLU())
        self.up, self.last = nn.ConvTranspose2d(4, 3, 3, 2, 1, 1), nn.Conv2d(15, 1, 1)

    def forward(self, x):
        skip = self.down(x)
        low = self.bottom(skip)
        nearest = functional.interpolate(low, scale_factor=2.0)
        linear = functional.interpolate(low, size=skip.shape[2:], mode="bilinear")
        return self.last(torch.cat([skip, self.up(low), nearest, linear], 1))


def normalised():
    norms = nn.GroupNorm(2, 4), nn.InstanceNorm1d(4, affine=True), nn.RMSNorm(6)
    layers = [layer for norm in norms for layer in (nn.Conv1d(4, 4, 3, padding=1), norm, nn.PReLU())]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(4), nn.Flatten(), nn.Linear(16, 3), nn.Softmax(-1))


class Recurrent(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.rnn = kind(3, 4, batch_first=True, bidirectional=True, **options)
        self.last = nn.Linear(8, 2)

    def forward(self, x):
        return self.last(self.rnn(x)[0])


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(3, 8)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, x):
        x = self.encoder(self.first(x))
        return functional.scaled_dot_product_attention(x, x, x, is_causal=True)


class Several(nn.Module):
    def __init__(self):
        super().__init__()
        self.soil, self.layer = nn.Embedding(7, 2), nn.Linear(5, 4)

    def forward(self, state, soil, dt):
        change = self.layer(torch.cat([state, self.soil(soil)], -1))
        change[:, 0] = 0
        change[:, 1:3] *= dt
        return {"state": state + change[:, :3], "flux": change[:, 3].exp()}


class Spectral(nn.Module):
    def __init__(self, width, modes):
        super().__init__()
        self.modes = modes
        self.low, self.high = (nn.Parameter(torch.randn(width, width, modes, modes, dtype=torch.cfloat)) for _ in "lh")

    def forward(self, x):
        m, spectrum = self.modes, torch.fft.rfft2(x)
        kept = torch.zeros(x.shape[0], x.shape[1], x.size(-2), x.size(-1) // 2 + 1, dtype=torch.cfloat, device=x.device)
        kept[:, :, :m, :m] = torch.einsum("bixy,ioxy->boxy", spectrum[:, :, :m, :m], self.low)
        kept[:, :, -m:, :m] = torch.einsum("bixy,ioxy->boxy", spectrum[:, :, -m:, :m], self.high)
        return torch.fft.irfft2(kept, s=(x.size(-2), x.size(-1)))


class Fno(nn.Module):
    """A Fourier neural operator, on fields of shape (batch, x, y, 1)."""

    def __init__(self, width=3, modes=3):
        super().__init__()
        self.lift, self.project = nn.Linear(3, width), nn.Linear(width, 1)
        self.spectral = nn.ModuleList(Spectral(width, modes) for _ in range(2))
        self.local = nn.ModuleList(nn.Conv2d(width, width, 1) for _ in range(2))

    def forward(self, a):
        n, rows, columns = a.shape[0], a.shape[1], a.shape[2]
        x = torch.linspace(0, 1, rows).reshape(1, rows, 1, 1).repeat([n, 1, columns, 1])
        y = torch.linspace(0, 1, columns).reshape(1, 1, columns, 1).repeat([n, rows, 1, 1])
        v = self.lift(torch.cat([a, x, y], -1)).permute(0, 3, 1, 2)
        for spectral, local in zip(self.spectral, self.local):  # noqa: B905 (TorchScript has no `strict`)
            v = functional.gelu(spectral(v) + local(v))
        return self.project(v.permute(0, 2, 3, 1))


def ocean(widths=(2, 128, 64, 32, 32, 32, 32, 32, 4)):
    """Guillaumin and Zanna's shape."""
    convolutions = [nn.Conv2d(widths[n], widths[n + 1], 5 if n < 2 else 3) for n in range(len(widths) - 1)]
    return nn.Sequential(*[layer for convolution in convolutions for layer in (convolution, nn.ReLU())][:-1])


MODELS = {
    "mlp": (Mlp, (5,)),
    "padded": (padded, (2, 12, 10)),
    "unet": (UNet, (2, 8, 12)),
    "normalised": (normalised, (4, 6)),
    "lstm": (lambda: Recurrent(nn.LSTM, num_layers=2), (6, 3)),
    "gru": (lambda: Recurrent(nn.GRU), (6, 3)),
    "rnn": (lambda: Recurrent(nn.RNN, nonlinearity="relu"), (6, 3)),
    "attention": (Attention, (5, 3)),
    "fno": (Fno, (12, 10, 1)),
}


def made(make, *arguments):
    """In evaluation mode, with no weight or statistic left at the 0 or 1 that would hide a mistake."""
    torch.manual_seed(0)
    module = make(*arguments).eval()
    for tensor in module.state_dict().values():
        if tensor.is_floating_point() and tensor.ndim == 1:
            tensor += 0.2 * torch.rand_like(tensor)
    return module


def saved(module, route, folder, *examples):
    """The path of a file in one of four forms. A .pt2 and an ONNX file get a dynamic batch."""
    path = folder / f"model.{route if route in ('pt2', 'onnx') else 'pt'}"
    with warnings.catch_warnings(action="ignore"):
        if route == "script":
            torch.jit.script(module).save(path)
        elif route == "trace":
            torch.jit.trace(module, examples, check_trace=False).save(path)
        elif route == "pt2":
            torch.export.save(
                torch.export.export(module, examples, dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)), path
            )
        else:
            names = {"input_names": ["x"], "dynamic_axes": {"x": [0]}, "keep_initializers_as_inputs": True}
            torch.onnx.export(module, examples, path, dynamo=False, do_constant_folding=False, **names)
    return path
