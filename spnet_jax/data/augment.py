"""Training augmentation: scale, rotation, flip and crop as one resampling of uint8 pixels."""

import cv2
import numpy as np

from spnet_jax.config import AugmentConfig
from spnet_jax.data.dataset import IGNORE, Example
from spnet_jax.models.inputs import MEAN

_MEAN_COLOR = tuple(np.rint(MEAN * 255).tolist())
_LUMA = np.array([0.299, 0.587, 0.114])


def augment(example: Example, random: np.random.Generator, config: AugmentConfig, crop: int) -> Example:
    """A square crop, padded with the mean colour and `IGNORE`. A clip's frames all change alike."""
    to_source = _draw_geometry(example.labels.shape, random, config, crop)
    blur = config.blur and random.random() < 0.5
    colors = _draw_colors(random, config.color_jitter) if config.color_jitter else None

    # Only the part that the crop shows is touched, however large the image.
    corners = to_source @ np.array([[0, 0, crop, crop], [0, crop, 0, crop], [1, 1, 1, 1]])
    left, top = np.clip(corners.min(1) - 2, 0, np.array(example.labels.shape[::-1]) - 1).astype(int)
    right, bottom = np.maximum(corners.max(1) + 3, 1).astype(int)
    to_source[:, 2] -= left, top

    def warp(pixels: np.ndarray, interpolation: int, border: tuple[float, ...]) -> np.ndarray:
        flags = interpolation | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(pixels, to_source, (crop, crop), flags=flags, borderValue=border)

    def transform(frame: np.ndarray) -> np.ndarray:
        part = frame[top:bottom, left:right]
        frame = warp(part if colors is None else cv2.transform(part, colors), cv2.INTER_LINEAR, _MEAN_COLOR)
        return cv2.GaussianBlur(frame, (5, 5), 0) if blur else frame

    image = np.stack([transform(f) for f in example.image]) if example.image.ndim == 4 else transform(example.image)
    return Example(image, warp(example.labels[top:bottom, left:right], cv2.INTER_NEAREST, (IGNORE,)))


def _draw_geometry(shape: tuple[int, ...], random: np.random.Generator, config: AugmentConfig, crop: int) -> np.ndarray:
    """The 2×3 matrix from a pixel (x, y) of the crop to its place in the source."""
    size = np.array(shape[::-1])
    scale = random.uniform(min(config.scale), max(config.scale))
    angle = np.radians(random.uniform(-config.rotation, config.rotation))
    mirror = -1 if config.flip and random.random() < 0.5 else 1
    # The crop lies anywhere in the scaled image, or around its centre if the image is smaller.
    spare = np.rint(size * scale).astype(int) - crop
    shift = np.where(spare > 0, random.integers(np.maximum(spare, 0) + 1), spare // 2) - spare / 2
    linear = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * [mirror, 1] / scale
    return np.column_stack([linear, (size - 1) / 2 + linear @ (shift - (crop - 1) / 2)])


def _draw_colors(random: np.random.Generator, jitter: float) -> np.ndarray:
    """Brightness, contrast and saturation as one 3×4 matrix."""
    brightness, contrast, saturation = random.uniform(1 - jitter, 1 + jitter, 3)
    mix = saturation * np.eye(3) + (1 - saturation) * _LUMA
    return brightness * np.column_stack([contrast * mix, (1 - contrast) * 255 * MEAN])
