"""Server-side optimisers for federated averaging, which turn the sites' mean update into a step."""

import numpy as np

from unpooled.numerics.linalg import Floats

OPTIMISERS = ("nadam", "adam", "sgd")
_MOMENTUM, _MEMORY = 0.8, 0.999


class Optimiser:
    """Plain gradient descent ("sgd"), Adam, or Adam with Nesterov momentum ("nadam").

    Adam's direction is m / (s + 0.3 mean(s) + floor). Here m is a moving average of the gradient, and s is
    the root of a moving average of its square, both corrected for starting at 0. Without `floor`, steps would
    stay large as the gradient vanishes, and a fit that starts near the optimum would never settle.
    """

    def __init__(self, name: str, size: int, floor: float) -> None:
        self._name, self._floor, self._steps = name, floor, 0
        self._mean, self._square = np.zeros(size), np.zeros(size)

    def direction(self, gradient: Floats) -> Floats:
        """Update the moving averages, and return the step before it is scaled by the learning rate."""
        if self._name == "sgd":
            return gradient
        self._steps += 1
        self._mean += (1 - _MOMENTUM) * (gradient - self._mean)
        self._square += (1 - _MEMORY) * (gradient**2 - self._square)
        mean = self._mean / (1 - _MOMENTUM**self._steps)
        if self._name == "nadam":
            mean = _MOMENTUM * mean + (1 - _MOMENTUM) * gradient
        spread = np.sqrt(self._square / (1 - _MEMORY**self._steps))
        return np.asarray(mean / (spread + 0.3 * spread.mean() + self._floor))
