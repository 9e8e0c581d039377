"""Importing a PyTorch model."""

from __future__ import annotations

from typing import Any

from .extras import existing, require_extra
from .model import Imported

_WANTED = "a torch.nn.Module, or the path of a TorchScript file or a .pt2"


def from_torch(model: Any, *example_inputs: Any) -> Imported:
    """A `torch.nn.Module`, a TorchScript file or a `.pt2`, as a Flax NNX module with named weights.

    This needs the extra `torch`. Give an example of each input, or one dict of declarations as `inference` takes it.
    A `.pt2` needs neither, nor does a model that starts with a linear layer or a convolution. The result takes its
    inputs by position, and gives an array, or a dict if there are several outputs. Its `inputs` holds their
    declarations. It is compared with PyTorch before it is returned.
    """
    require_extra("torch")
    import torch

    from . import exporting, torch_files, torch_models

    if len(example_inputs) == 1 and isinstance(example_inputs[0], tuple):  # as PyTorch's own exporters take them
        example_inputs = example_inputs[0]
    if not isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
        path = existing(model, _WANTED)
        with exporting.quietly():
            model = torch_files.load(path)
    if isinstance(model, torch.export.ExportedProgram):
        return torch_models.from_program(model, example_inputs)
    return torch_models.from_module(model, example_inputs)
