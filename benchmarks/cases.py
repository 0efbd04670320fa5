"""What each case computes, shared by the three contenders."""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

CLASSES, CROP, BASE_SIZE = 150, 480, 512
SCALES = (0.5, 0.75, 1.0, 1.25, 1.5, 1.75)
PIPELINE_BATCH, PIPELINE_BATCHES = 16, 12
MEAN, STD = np.array([0.485, 0.456, 0.406], np.float32), np.array([0.229, 0.224, 0.225], np.float32)
SIZES = [(512, 683), (256, 341), (683, 512), (375, 500), (480, 640), (256, 256), (333, 500), (768, 1024)]


class Setting(NamedTuple):
    folder: Path  # holds an ADE20K layout and the weights
    gpu: bool
    compile: bool = False  # for the tuned peer

    @property
    def batch_size(self):
        return 16 if self.gpu else 2

    @property
    def repeats(self):
        """Steps in one timing: a GPU's are too short to time alone."""
        return 10 if self.gpu else 1

    def files(self, split):
        images = sorted((self.folder / "images" / split).iterdir())
        return [(str(path), str(self.folder / "annotations" / split / f"{path.stem}.png")) for path in images]

    def batch(self):
        images, labels = zip(*(scene(CROP, CROP, seed) for seed in range(self.batch_size)), strict=True)
        return np.stack(images), np.stack(labels) % CLASSES


def scene(height, width, seed):
    """An image that compresses like a photograph, and a mask of large regions from 0 to 150."""
    random = np.random.default_rng(seed)
    layers = [cv2.resize(random.random((n, n, 3), np.float32), (width, height)) for n in (4, 24, 160)]
    mask = random.integers(0, CLASSES + 1, (5, 5), np.uint8)
    image = (130 * layers[0] + 80 * layers[1] + 45 * layers[2]).astype(np.uint8)
    return image, cv2.resize(mask, (width, height), interpolation=cv2.INTER_NEAREST)


def write_split(folder, split, sizes):
    for part in ("images", "annotations"):
        (folder / part / split).mkdir(parents=True, exist_ok=True)
    for index, size in enumerate(sizes):
        image, mask = scene(*size, index)
        cv2.imwrite(str(folder / "images" / split / f"{index:04}.jpg"), image, [cv2.IMWRITE_JPEG_QUALITY, 85])
        cv2.imwrite(str(folder / "annotations" / split / f"{index:04}.png"), mask)
