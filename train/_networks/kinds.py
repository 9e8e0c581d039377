"""An MLP or a Flax module. Flax is slow to import, so that waits until one is met."""

from __future__ import annotations

from typing import Any

import numpy as np

from pinnion.train._problems.regions import System

from . import networks


def count_weights(network: Any, system: System) -> int:
    """How many real numbers a network will train, found without making them."""
    if isinstance(network, networks.MLP):
        return networks.count_weights(network, system)
    from . import modules

    return modules.count_weights(network, system)


def fitted(network: Any, system: System, middle: np.ndarray, radius: np.ndarray, seed: int) -> networks.Network:
    if isinstance(network, networks.MLP):
        return networks.Perceptron(network, system, middle, radius, seed)
    from . import modules

    return modules.FlaxNetwork(network, system, middle, radius, seed)
