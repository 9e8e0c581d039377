"""What a build needs of the runtime to try a module that is not yet part of an artifact."""

from ._devices.device import open_device, parse
from ._devices.module import Module, open_module
from ._execute.verify import verify

__all__ = ["Module", "open_device", "open_module", "parse", "verify"]
