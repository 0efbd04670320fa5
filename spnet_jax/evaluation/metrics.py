"""IoU, pixel accuracy and boundary IoU, from counts that add up over images and hosts."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from spnet_jax.evaluation.counting import Counts, count_pixels


class Tally:
    """64-bit pixel counts. `counts` is all that hosts need to add up."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes, self._lock, n = classes, threading.Lock(), len(classes)
        self.counts = Counts(*(np.zeros(shape, np.int64) for shape in ((n, n), n, n)))

    @property
    def confusion(self) -> np.ndarray:
        """Labels down, predictions across."""
        return self.counts.confusion

    def add(self, labels: np.ndarray, prediction: np.ndarray) -> Counts:
        """Returns the image's own counts. Threads may call this at once."""
        counts = count_pixels(labels, prediction, len(self.classes))
        with self._lock:
            for total, new in zip(self.counts, counts, strict=True):
                total += new
        return counts

    def scores(self) -> dict[str, Any]:
        """In percent. A class in neither labels nor predictions has None, and is left out of the means."""
        confusion = self.confusion
        iou = _iou(confusion.diagonal(), confusion.sum(0) + confusion.sum(1))
        boundary = _iou(self.counts.shared_band, self.counts.bands)
        return {
            "miou": _mean(iou),
            "pixel_accuracy": float(100 * confusion.trace() / confusion.sum()) if confusion.any() else None,
            "boundary_iou": _mean(boundary),
            "class_iou": dict(zip(self.classes, iou, strict=True)),
            "class_boundary_iou": dict(zip(self.classes, boundary, strict=True)),
        }


def _iou(intersections: np.ndarray, areas: np.ndarray) -> list[float | None]:
    return [
        100 * both / (area - both) if area else None
        for both, area in zip(intersections.tolist(), areas.tolist(), strict=True)
    ]


def _mean(values: list[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return sum(present) / len(present) if present else None
