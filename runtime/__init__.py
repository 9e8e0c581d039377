"""Load artifacts, and evaluate and train them. Needs only NumPy, iree-base-runtime and safetensors."""

from ._device import devices
from ._device_array import DeviceArray
from ._errors import PinnionError
from ._model import Model, load
from ._tables import read_table

__all__ = ["DeviceArray", "Model", "PinnionError", "devices", "load", "read_table"]
