"""Scoring a split, with its images shared out among the hosts."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from spnet_jax import parallel
from spnet_jax.data.dataset import Split
from spnet_jax.evaluation.metrics import Tally
from spnet_jax.evaluation.predictor import Predictor
from spnet_jax.progress import tqdm
from spnet_jax.threads import map_ahead


@dataclass(frozen=True)
class Result:
    tally: Tally
    image_accuracy: np.ndarray  # in percent; NaN for an image with no scored pixel

    def scores(self) -> dict[str, Any]:
        return self.tally.scores() | {"images": len(self.image_accuracy)}


def score(
    predictor: Predictor, split: Split, classes: tuple[str, ...], between_images: Callable[[], None] = lambda: None
) -> Result:
    """Every host gets the whole result, and calls `between_images` equally often."""
    host, hosts = jax.process_index(), jax.process_count()
    tally, accuracy = Tally(classes), np.zeros(len(split))
    waiting: deque[np.ndarray] = deque()

    def images() -> Iterator[np.ndarray]:
        for example in map_ahead(split.__getitem__, range(host, len(split), hosts)):
            waiting.append(example.labels)
            yield example.image

    def count(pair: tuple[np.ndarray, np.ndarray]) -> float:
        confusion = tally.add(*pair).confusion
        return 100 * float(confusion.trace() / confusion.sum()) if confusion.any() else np.nan

    # Threads read, and wait for the counts, while this one keeps the devices busy.
    counted = map_ahead(count, ((waiting.popleft(), prediction) for prediction in predictor.map(images())))
    with tqdm(total=len(split), desc="eval", unit="image", leave=False, disable=None if host == 0 else True) as bar:
        for first in range(0, len(split), hosts):
            between_images()
            if first + host < len(split):
                accuracy[first + host] = next(counted)
            bar.update(min(hosts, len(split) - first))
    tally.counts = jax.tree.map(lambda counts: parallel.gather(counts).sum(0), tally.counts)
    return Result(tally, parallel.gather(accuracy).sum(0))
