"""IoU, pixel accuracy and boundary IoU, from counts that add up over images and hosts."""

import math
import threading
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from spnet_jax.data.dataset import IGNORE

BOUNDARY_WIDTH = 0.02  # of the image's diagonal (Cheng et al., 2021)


class Tally:
    """64-bit pixel counts. `counts` is all that hosts need to add up."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes, self._lock = classes, threading.Lock()
        # The confusion matrix, then the boundary bands' intersection and the sum of their areas.
        self.counts = np.zeros((len(classes) + 2, len(classes)), np.int64)

    @property
    def confusion(self) -> np.ndarray:
        """Labels down, predictions across."""
        return self.counts[:-2]

    def add(self, labels: np.ndarray, prediction: np.ndarray) -> None:
        """Threads may call this at once."""
        classes, scored = len(self.classes), labels != IGNORE
        pairs = np.bincount(labels[scored].astype(np.int32) * classes + prediction[scored])
        # Both maps get the unscored regions, so that the edges of those count for or against neither.
        true_band, predicted_band = (_band(np.where(scored, x, IGNORE)) & scored for x in (labels, prediction))
        both = np.bincount(labels[true_band & predicted_band & (labels == prediction)], minlength=classes)
        areas = np.bincount(np.concatenate([labels[true_band], prediction[predicted_band]]), minlength=classes)
        with self._lock:
            self.counts.reshape(-1)[: len(pairs)] += pairs
            self.counts[-2:] += both, areas

    def scores(self) -> dict[str, Any]:
        """In percent. A class in neither labels nor predictions has None, and is left out of the means."""
        confusion = self.confusion
        iou = _iou(confusion.diagonal(), confusion.sum(0) + confusion.sum(1))
        boundary = _iou(self.counts[-2], self.counts[-1])
        return {
            "miou": _mean(iou),
            "pixel_accuracy": float(100 * confusion.trace() / confusion.sum()) if confusion.any() else None,
            "boundary_iou": _mean(boundary),
            "class_iou": dict(zip(self.classes, iou, strict=True)),
            "class_boundary_iou": dict(zip(self.classes, boundary, strict=True)),
        }


def _band(labels: np.ndarray) -> np.ndarray:
    """Pixels near another label or the image's edge: for every class at once, its mask less its erosion."""
    width = max(round(BOUNDARY_WIDTH * math.hypot(*labels.shape)), 1)
    square, labels = np.ones((2 * width + 1,) * 2, np.uint8), labels.astype(np.uint16, copy=False)
    band = cv2.erode(labels, square) != cv2.dilate(labels, square)
    band[:width] = band[-width:] = band[:, :width] = band[:, -width:] = True
    return band


def _iou(intersections: np.ndarray, areas: np.ndarray) -> list[float | None]:
    return [
        100 * both / (area - both) if area else None
        for both, area in zip(intersections.tolist(), areas.tolist(), strict=True)
    ]


def _mean(values: list[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return sum(present) / len(present) if present else None
