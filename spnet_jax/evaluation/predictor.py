"""Multi-scale flip inference, in windows or on whole images, over this host's devices."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from spnet_jax import parallel
from spnet_jax.config import EvalConfig
from spnet_jax.errors import UserError
from spnet_jax.evaluation import kernels
from spnet_jax.evaluation.geometry import TILE, Span, cut, scaled_size, spans
from spnet_jax.models.dpn import takes_clips
from spnet_jax.models.inputs import MEAN
from spnet_jax.threads import map_ahead

MAX_WHOLE_PIXELS, MAX_WHOLE_LOGITS = 2**25, 2**30
_BLOCK_BYTES = 2**30  # a larger result is summed a block at a time


@dataclass
class _Block:
    """A part of one image's result, summed on one device."""

    image: np.ndarray
    windows: list[tuple[Span, Span]]
    is_last: bool
    device: Any = None
    tiles: dict[tuple[int, int], jax.Array] = field(default_factory=dict)


class _Window(NamedTuple):
    block: _Block
    rows: Span
    columns: Span

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.source.pixel.shape[1], self.columns.source.pixel.shape[1]


class Predictor:
    """uint8 RGB images (h, w, 3) in, predictions of the same size out.

    The settings are `scales`, `flip`, `base_size`, `window` and `size_multiple`, as under `eval` in
    a config. Those left out come from the run, for a model from `load_model`. A video model takes
    clips (t, h, w, 3) too, and predicts the middle frame.
    """

    def __init__(self, model: nnx.Module, **settings: Any) -> None:
        self.protocol = EvalConfig(**dict(getattr(model, "protocol", EvalConfig())) | settings)
        self._video = takes_clips(model)
        self._mesh = parallel.make_mesh(jax.local_devices())
        self._devices = list(self._mesh.devices.flat)
        # Measured on a CPU, batching windows gains nothing; an accelerator needs it to be kept busy.
        self._most_windows = 1 if self._devices[0].platform == "cpu" else 4

        model = nnx.clone(model)
        model.eval()
        graph, state = nnx.split(model)
        arrays, structure = jax.tree.flatten(state)
        self._arrays = parallel.replicate(arrays, self._mesh)
        self._run = kernels.window_function(graph, structure, self.protocol.flip, self._mesh)

    def __call__(self, rgb: np.ndarray) -> np.ndarray:
        """Class indices, uint16 (h, w)."""
        return next(self.map([rgb]))

    def map(self, images: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Class indices for each image in turn. Images share batches, but not their results."""
        return self._assemble(images, kernels.most_likely)

    def probabilities(self, rgb: np.ndarray) -> np.ndarray:
        """float32 (h, w, classes)."""
        total = next(self._assemble([rgb], lambda tile: tile))
        total /= len(self.protocol.scales)
        return total

    def check(self, rgb: np.ndarray) -> np.ndarray:
        """The image as the model takes it. Raises if it cannot be predicted."""
        rgb = np.asarray(rgb)
        if rgb.dtype != np.uint8 or rgb.ndim not in (3, 3 + self._video) or rgb.shape[-1] != 3 or not rgb.size:
            raise UserError(f"Expected a uint8 RGB image of shape (height, width, 3), but got {rgb.dtype} {rgb.shape}.")
        largest = scaled_size(rgb.shape[-3:-1], max(self.protocol.scales), self.protocol)
        pixels = 0 if self.protocol.window else math.prod(largest)
        if pixels > MAX_WHOLE_PIXELS or (pixels > 2**20 and pixels * self._classes > MAX_WHOLE_LOGITS):
            raise UserError(
                f"Whole-image inference at {largest[1]}×{largest[0]} is past the limit of "
                f"{MAX_WHOLE_PIXELS // 10**6} megapixels or a billion logits. Set eval.window or eval.base_size."
            )
        return np.stack([rgb] * 3) if self._video and rgb.ndim == 3 else rgb

    def _assemble(self, images: Iterable[np.ndarray], finish: Callable[[jax.Array], jax.Array]) -> Iterator[np.ndarray]:
        result = None
        for block in self._summed(block for image in images for block in self._blocks(self.check(image))):
            for (top, left), tile in jax.device_get({k: finish(t) for k, t in block.tiles.items()}).items():
                if result is None:
                    result = np.empty(block.image.shape[-3:-1] + tile.shape[2:], tile.dtype)
                target = result[top : top + TILE, left : left + TILE]
                target[...] = tile[: target.shape[0], : target.shape[1]]
            block.tiles.clear()
            if block.is_last and result is not None:
                yield result
                result = None

    def _blocks(self, image: np.ndarray) -> Iterator[_Block]:
        size, window = image.shape[-3:-1], self.protocol.window
        sizes = [scaled_size(size, scale, self.protocol) for scale in self.protocol.scales]
        side = max(size)
        if side > 1024:
            # Every block runs the windows that touch it, so none is smaller than a window.
            affordable = math.isqrt(_BLOCK_BYTES // (4 * self._classes)) // TILE
            side = TILE * max(affordable, math.ceil((window or max(map(max, sizes))) / TILE))
        ranges = [[range(start, min(start + side, length)) for start in range(0, length, side)] for length in size]
        for block in itertools.product(*ranges):
            windows = [
                (rows, columns)
                for scaled in sizes
                for rows in spans(size[0], scaled[0], window, block[0])
                for columns in spans(size[1], scaled[1], window, block[1])
            ]
            yield _Block(image, windows, is_last=(block[0].stop, block[1].stop) == size)

    def _summed(self, blocks: Iterator[_Block]) -> Iterator[_Block]:
        """Fills in each block's tiles. The order of its sum does not depend on the other blocks."""
        running: deque[list[jax.Array]] = deque()
        while group := list(itertools.islice(blocks, len(self._devices) * self._most_windows)):
            for block, device in zip(group, itertools.cycle(self._devices)):
                block.device = device
            for batch, inputs in map_ahead(self._cut, self._batches(group)):
                if len(running) > 1:  # or the queue would hold the probabilities of every window
                    jax.block_until_ready(running.popleft())
                running.append(self._run(self._arrays, *parallel.shard(inputs, self._mesh)))
                by_device = [{s.device: s.data for s in probs.addressable_shards} for probs in running[-1]]
                for window, probs in zip(
                    batch, [shards[d] for d in self._devices for shards in by_device], strict=False
                ):
                    _add(window, probs)
            yield from group

    def _batches(self, group: list[_Block]) -> Iterator[list[_Window]]:
        windows = sorted((_Window(block, *pair) for block in group for pair in block.windows), key=lambda w: w.shape)
        for shape, alike in itertools.groupby(windows, key=lambda w: w.shape):
            while batch := list(itertools.islice(alike, self._batch_size(shape))):
                yield batch

    def _batch_size(self, shape: tuple[int, int]) -> int:
        return len(self._devices) * min(max(2**20 // math.prod(shape), 1), self._most_windows)

    def _cut(self, batch: list[_Window]) -> tuple[list[_Window], tuple[np.ndarray, np.ndarray | None]]:
        """The batch with its pixels and flow, padded with copies to the one size that is compiled."""
        rgb = [cut(w.block.image, w.rows.source, w.columns.source, MEAN * 255) for w in batch]
        rgb += rgb[-1:] * (self._batch_size(batch[0].shape) - len(batch))
        if not self._video:
            return batch, (np.stack(rgb), None)
        from spnet_jax.data.clips import optical_flow  # only video needs OpenCV

        return batch, (np.stack(rgb), np.stack([optical_flow(clip) for clip in rgb]))

    @cached_property
    def _classes(self) -> int:
        size = (self.protocol.window or 64,) * 2
        batch = self._batch_size((size[0], size[1]))
        rgb = jax.ShapeDtypeStruct((batch, *[3] * self._video, *size, 3), np.float32)
        flow = jax.ShapeDtypeStruct((batch, 3, 2, *size, 2), np.float32) if self._video else None
        return jax.eval_shape(self._run, self._arrays, rgb, flow)[0].shape[-1]


def _add(window: _Window, probs: jax.Array) -> None:
    tiles, probs = window.block.tiles, jax.device_put(probs, window.block.device)
    for (top, rows), (left, columns) in itertools.product(window.rows.tiles.items(), window.columns.tiles.items()):
        tiles[top, left] = kernels.add_window(tiles.get((top, left)), probs, rows, columns)
