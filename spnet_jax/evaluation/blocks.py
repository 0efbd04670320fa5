"""An image as work for one device: blocks of its result, each with its pixels and its windows."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from spnet_jax.config import EvalConfig
from spnet_jax.evaluation.geometry import TILE, Span, scaled_size, spans

Window = tuple[Span, Span]  # its rows and its columns

_BLOCK_BYTES = 2**30  # a larger result is summed a block at a time


@dataclass
class Block:
    image: np.ndarray  # (h, w, 3), or a clip (t, h, w, 3)
    area: tuple[range, ...]  # the rows and the columns of the result that it holds
    windows: list[Window]

    @property
    def is_last(self) -> bool:
        return tuple(pixels.stop for pixels in self.area) == self.image.shape[-3:-1]

    @property
    def grid(self) -> tuple[int, ...]:
        """Its tiles down and across."""
        return tuple(math.ceil(len(pixels) / TILE) for pixels in self.area)

    @cached_property
    def source(self) -> tuple[slice, ...]:
        """The rows and the columns of the image that its windows read."""
        bounds = []
        for along, size in zip(zip(*self.windows, strict=True), self.image.shape[-3:-1], strict=True):
            reaches = [span.source.reach(span.window, size) for span in along]
            bounds.append(slice(min(reach.start for reach in reaches), max(reach.stop for reach in reaches)))
        return tuple(bounds)

    def pixels(self) -> np.ndarray:
        rows, columns = self.source
        return self.image[..., rows, columns, :]

    def cuts(self, windows: Sequence[Window]) -> list[list[tuple[float, ...]]]:
        """For each window and axis, the fields of a `kernels.Cut`."""
        return [
            [
                (span.source.whole - part.start, *span.source[1:], part.stop - part.start, span.start, span.scaled)
                for span, part in zip(window, self.source, strict=True)
            ]
            for window in windows
        ]

    def shares(self, windows: Sequence[Window]) -> list[list[tuple[float, ...]]]:
        """For each tile that each window touches, and each axis, the fields of a `kernels.Share`."""
        across = self.grid[1]
        return [
            [(*down, rows.start, rows.scaled, top * across), (*right, columns.start, columns.scaled, left)]
            for rows, columns in windows
            for (top, down), (left, right) in itertools.product(rows.tiles, columns.tiles)
        ]

    def paste(self, tiles: np.ndarray, result: np.ndarray) -> None:
        corners = itertools.product(*(pixels[::TILE] for pixels in self.area))
        for (top, left), tile in zip(corners, tiles, strict=False):
            target = result[top : top + TILE, left : left + TILE]
            target[...] = tile[: target.shape[0], : target.shape[1]]


def affordable_tiles(classes: int) -> int:
    return _BLOCK_BYTES // (4 * classes * TILE**2)


def blocks_of(image: np.ndarray, protocol: EvalConfig, classes: int) -> Iterator[Block]:
    size, window = image.shape[-3:-1], protocol.window
    sizes = [scaled_size(size, scale, protocol) for scale in protocol.scales]
    side = max(size)
    if side > 1024:
        # Every block runs the windows that touch it, so none is smaller than a window.
        smallest = math.ceil((window or max(map(max, sizes))) / TILE)
        side = TILE * max(math.isqrt(affordable_tiles(classes)), smallest)
    ranges = [[range(start, min(start + side, length)) for start in range(0, length, side)] for length in size]
    for area in itertools.product(*ranges):
        windows: list[Window] = []
        for scaled in sizes:
            rows, columns = (spans(size[axis], scaled[axis], window, area[axis]) for axis in (0, 1))
            windows += itertools.product(rows, columns)
        yield Block(image, area, windows)
