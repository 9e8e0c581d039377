"""Load artifacts, and evaluate and train them, with no JAX and no compiler."""

from ._devices.choosing import devices
from ._devices.device_array import DeviceArray
from ._model import Model, load
from .data.tables import read_table
from .support.errors import PinnionError

__all__ = ["DeviceArray", "Model", "PinnionError", "devices", "load", "read_table"]
