"""Where an image's windows lie, and which tiles of the result each one reaches.

Resizing, padding, averaging overlaps and resizing back all act on rows and columns apart, so one axis is worked
out at a time. The host finds only a few numbers for each window, and the device does the rest.
"""

import math
from typing import Any, NamedTuple

from spnet_jax.config import EvalConfig

TILE = 256  # results are summed in tiles of this side, so that the compiled functions serve images of any size


class Ramp(NamedTuple):
    """Output i of a resizing reads its input at `whole + fraction + i · step`, with half-pixel centres.

    The whole part stands apart, so that float32 is as exact at the far end of a large image.
    """

    whole: Any
    fraction: Any
    step: Any

    @classmethod
    def of(cls, old: int, new: int, first: int) -> "Ramp":
        """From `old` pixels to `new`, beginning at output `first`."""
        whole, remainder = divmod((2 * first + 1) * old - new, 2 * new)
        return cls(whole, remainder / (2 * new), old / new)

    def reach(self, outputs: int, old: int) -> range:
        """The inputs that this many outputs read, with one to spare for rounding."""
        last = self.whole + math.floor(self.fraction + (outputs - 1) * self.step) + 2
        return range(min(max(self.whole, 0), old - 1), min(max(last, 0), old - 1) + 1)


class Span(NamedTuple):
    """One window along one axis."""

    start: int  # in the resized image, and negative where that is padded
    scaled: int  # the resized image's length
    window: int
    source: Ramp  # from the image to the window
    tiles: list[tuple[int, Ramp]]  # each tile's place in its block, and the way from the resized image to it


def scaled_size(size: tuple[int, ...], scale: float, protocol: EvalConfig) -> tuple[int, ...]:
    long_side = round(scale * (protocol.base_size or max(size)))
    step = 1 if protocol.window else protocol.size_multiple
    return tuple(max(round(round(long_side / max(size) * side) / step), 1) * step for side in size)


def stride_of(window: int) -> int:
    return math.ceil(2 * window / 3)


def spans(size: int, scaled: int, window: int | None, block: range) -> list[Span]:
    """The windows on an axis of `size` pixels, resized to `scaled`, that touch the pixels in `block`."""
    window = window or scaled
    padding, last = max(window - scaled, 0) // 2, max(scaled - window, 0)
    ramps = [Ramp.of(scaled, size, first) for first in block[::TILE]]
    reaches = [ramp.reach(min(TILE, size - first), scaled) for ramp, first in zip(ramps, block[::TILE], strict=True)]
    found = []
    for corner in (*range(0, last, stride_of(window)), last):
        start = corner - padding
        tiles = [
            (place, ramps[place])
            for place, reach in enumerate(reaches)
            if reach.start < start + window and start < reach.stop
        ]
        if tiles:
            found.append(Span(start, scaled, window, Ramp.of(size, scaled, start), tiles))
    return found
