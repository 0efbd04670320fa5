"""What each case computes, shared by the contenders. It needs NumPy alone."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

CLASSES = 150
SCALES = (0.5, 0.75, 1.0, 1.25, 1.5, 1.75)
MEAN, STD = np.array([0.485, 0.456, 0.406], np.float32), np.array([0.229, 0.224, 0.225], np.float32)
SIZES = [(512, 683), (256, 341), (683, 512), (375, 500), (480, 640), (256, 256), (333, 500), (768, 1024)]


class Setting(NamedTuple):
    folder: Path  # holds the weights, and the input pipeline's files
    gpu: bool
    compile: bool = False  # for the tuned peer
    depth: int = 50
    width: int = 64
    crop: int = 480
    base_size: int = 512

    def small(self):
        """For checking that the cases run."""
        return self._replace(depth=18, width=8, crop=48, base_size=48)

    @property
    def batch_size(self):
        return 16 if self.gpu else 2

    @property
    def repeats(self):
        """Steps in one timing: a GPU's are too short to time alone."""
        return 10 if self.gpu else 1

    def batch(self):
        images, labels = zip(*(scene(self.crop, self.crop, seed) for seed in range(self.batch_size)), strict=True)
        return np.stack(images), np.stack(labels) % CLASSES

    def validation(self):
        """Images with their labels, of which 255 is not scored."""
        scenes = [scene(*size, seed) for seed, size in enumerate(SIZES if self.gpu else SIZES[:1])]
        return [(image, mask - 1) for image, mask in scenes]


def scene(height, width, seed):
    """An image that compresses like a photograph, and a mask of large regions from 0 to 150."""
    random = np.random.default_rng(seed)
    layers = [_stretch(random.random((3, n, n), np.float32), height, width) for n in (4, 24, 160)]
    image = (130 * layers[0] + 80 * layers[1] + 45 * layers[2]).astype(np.uint8)
    mask = random.integers(0, CLASSES + 1, (5, 5), np.uint8)
    rows, columns = (5 * np.arange(side) // side for side in (height, width))
    return np.ascontiguousarray(image.transpose(1, 2, 0)), mask[np.ix_(rows, columns)]


def _stretch(planes, height, width):
    """Bilinear, from squares."""
    places = np.arange(planes.shape[-1])
    down, across = (1 - np.abs(np.linspace(0, places[-1], side)[:, None] - places) for side in (height, width))
    return down.clip(0) @ planes @ across.clip(0).T
