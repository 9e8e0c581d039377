"""What the other packages need of the runtime to try a device, or a module that is not yet part of an artifact."""

from ._devices.choosing import open_device, open_module, parse, unavailable
from ._devices.hal_module import HalModule as Module
from ._execute.verify import verify

__all__ = ["Module", "open_device", "open_module", "parse", "unavailable", "verify"]
