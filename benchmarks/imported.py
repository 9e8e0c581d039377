"""Rows of `run.py` for models that come from PyTorch, beside PyTorch's own file and the same in ONNX Runtime."""

import functools
import io
import itertools
import warnings

import numpy as np
import onnxruntime
import torch
from measuring import Row, require_agreement
from torch import nn

from pinnion import export


def ocean():
    """Guillaumin and Zanna's shape."""
    widths, sizes = itertools.pairwise((2, 128, 64, 32, 32, 32, 32, 32, 4)), (5, 5, 3, 3, 3, 3, 3, 3)
    layers = [(nn.Conv2d(*pair, size), nn.ReLU()) for pair, size in zip(widths, sizes, strict=True)]
    return nn.Sequential(*list(itertools.chain(*layers))[:-1])


def dense():
    """The convection network's shape."""
    layers = [(nn.Linear(*pair), nn.ReLU()) for pair in itertools.pairwise((61, 128, 128, 128, 128, 148))]
    return nn.Sequential(*list(itertools.chain(*layers))[:-1])


class Column(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.recurrent, self.last = kind(16, 64, batch_first=True, bidirectional=True), nn.Linear(128, 2)

    def forward(self, x):
        return self.last(self.recurrent(x)[0])


def peers(module, x):
    """Frozen TorchScript and ONNX Runtime, each made for inputs of this one shape."""
    torch.set_num_threads(1)
    options, file = onnxruntime.SessionOptions(), io.BytesIO()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    with warnings.catch_warnings(action="ignore"):  # that TorchScript is deprecated
        script = torch.jit.optimize_for_inference(torch.jit.trace(module, torch.from_numpy(x)))
        torch.onnx.export(module, (torch.from_numpy(x),), file, input_names=["x"], dynamo=False)
    session = onnxruntime.InferenceSession(file.getvalue(), options)
    scripted = torch.inference_mode()(lambda x: script(torch.from_numpy(x)).numpy())
    return {"TorchScript": scripted, "ONNX Runtime": lambda x: session.run(None, {"x": x})[0]}


def imported(bench):
    """A convolutional network, for one size and for any; a dense one; and recurrent ones along a column."""
    torch.manual_seed(0)
    cnn, mlp, lstm, gru = ocean().eval(), dense().eval(), Column(nn.LSTM).eval(), Column(nn.GRU).eval()
    anywhere, levels = export.grid(1, 2, None, None), export.rows(60, 16)
    cases = [("ocean CNN, 60 by 80, `fixed`", "ocean", cnn, export.fixed(1, 2, 80, 100), (1, 2, 80, 100))]
    for height, width in (60, 80), (400, 400):
        cases.append(
            (f"ocean CNN, {height} by {width}, `grid`", "grid", cnn, anywhere, (1, 2, height + 20, width + 20))
        )
    for rows in 1, 16, 1372:
        cases.append((f"61-128x4-148, {rows:,} row{'s' * (rows > 1)}", "dense", mlp, export.rows(61), (rows, 61)))
    for (name, module), rows in itertools.product({"LSTM": lstm, "GRU": gru}.items(), (1, 16, 384)):
        cases.append((f"{name}, 60 levels, {rows} column{'s' * (rows > 1)}", name, module, levels, (rows, 60, 16)))

    def program(module, x, declared):
        return export.inference(export.from_torch(module, torch.from_numpy(x)), {"x": declared})

    for work, name, module, declared, shape in cases:
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        net, rivals = bench.load(name, functools.partial(program, module, x, declared)), peers(module, x)
        for peer, call in rivals.items():
            require_agreement(f"{peer} on {work}", net(x), call(x), 1e-5)
        ours, *theirs = bench.race(*(functools.partial(call, x) for call in (net, *rivals.values())))
        yield Row(work, list(rivals)[np.argmin(theirs)], ours, min(theirs))
