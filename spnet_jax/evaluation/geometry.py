"""Where an image's windows lie, and how each adds to the result.

Resizing, padding, averaging overlaps and resizing back all act on rows and columns apart. So one
axis is worked out at a time, as taps: the two inputs that each output reads, and their weights.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from spnet_jax.config import EvalConfig

TILE = 256  # results are summed in tiles of this side, so one compiled function serves every image


class Taps(NamedTuple):
    pixel: np.ndarray  # int32 (2, outputs)
    weight: np.ndarray  # float32 (2, outputs)


class Span(NamedTuple):
    """One window along one axis."""

    source: Taps  # from the image to the window; the weights are zero in the padding
    tiles: dict[int, Taps]  # from the window to each tile that it touches, by the tile's first pixel


def scaled_size(size: tuple[int, ...], scale: float, protocol: EvalConfig) -> tuple[int, ...]:
    long_side = round(scale * (protocol.base_size or max(size)))
    step = 1 if protocol.window else protocol.size_multiple
    return tuple(max(round(round(long_side / max(size) * side) / step), 1) * step for side in size)


@lru_cache(maxsize=256)
def spans(size: int, scaled: int, window: int | None, block: range) -> list[Span]:
    """The windows on an axis of `size` pixels, resized to `scaled`, that touch the pixels in `block`."""
    window = window or scaled
    padding, stride = max(window - scaled, 0) // 2, math.ceil(2 * window / 3)
    last = max(scaled - window, 0)
    starts = [start - padding for start in (*range(0, last, stride), last)]
    coverage = np.zeros(scaled)
    for start in starts:
        coverage[max(start, 0) : start + window] += 1

    tiles = {first: _bilinear(scaled, size, np.arange(first, first + TILE)) for first in block[::TILE]}
    found = []
    for start in starts:
        touched = {}
        for first, (index, weight) in tiles.items():
            share = np.where((index >= start) & (index < start + window), weight / coverage[index], 0)
            if share.any():
                touched[first] = Taps((index - start).clip(0, window - 1), share.astype(np.float32))
        if touched:
            found.append(Span(_bilinear(size, scaled, np.arange(start, start + window)), touched))
    return found


def cut(image: np.ndarray, rows: Taps, columns: Taps, fill: np.ndarray) -> np.ndarray:
    """One window of the resized and padded image (..., h, w, 3), in float32."""
    left = columns.pixel.min()
    image = image[..., left : columns.pixel.max() + 1, :]
    lines = image.reshape(*image.shape[:-2], -1)  # channels folded in, so that NumPy runs long loops
    tall = sum(lines[..., index, :] * weight[:, None] for index, weight in zip(*rows, strict=True))
    window = sum(
        np.take(tall, ((index - left)[:, None] * 3 + np.arange(3)).ravel(), axis=-1) * weight.repeat(3)
        for index, weight in zip(*columns, strict=True)
    )
    pixels = np.reshape(window, (*image.shape[:-3], rows.pixel.shape[1], -1, 3))
    pixels[..., ~rows.weight.any(0), :, :] = fill
    pixels[..., ~columns.weight.any(0), :] = fill
    return pixels


def _bilinear(old: int, new: int, outputs: np.ndarray) -> Taps:
    """Half-pixel centres and no antialiasing. Outputs outside the `new` pixels get no weight."""
    position = np.clip((outputs + 0.5) * old / new - 0.5, 0, old - 1)
    low, fraction = np.divmod(position, 1)
    index = np.stack([low, np.minimum(low + 1, old - 1)]).astype(np.int32)
    weight = np.stack([1 - fraction, fraction]) * ((outputs >= 0) & (outputs < new))
    return Taps(index, weight.astype(np.float32))
