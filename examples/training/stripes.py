"""The images of these examples: noisy stripes, whose class is their direction."""

import numpy as np

BATCH, SIZE, CLASSES = 16, 16, 4


def batch(random):
    labels = random.integers(0, CLASSES, BATCH, dtype=np.int32)
    angle, (y, x) = np.pi * labels[:, None, None] / CLASSES, np.mgrid[:SIZE, :SIZE]
    stripes = np.sin(x * np.cos(angle) + y * np.sin(angle) + random.uniform(0, 2 * np.pi, (BATCH, 1, 1)))
    return np.float32(stripes + 0.1 * random.normal(size=stripes.shape))[..., None], labels
