"""Indexing, checking and building large datasets: `python -m benchmarks.data`. Needs 4 GB of disk."""

import os
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

import spnet_jax
from benchmarks.timing import report, spnet
from spnet_jax.data.sources import open_dataset


def dataset(root, count, side):
    """Links to a few files of noise, which does not compress."""
    random = np.random.default_rng(0)
    for folder, shape, top in (("images", (side, side, 3), 256), ("masks", (8, 8), 3)):
        (root / folder).mkdir(parents=True)
        for index in range(count):
            path = root / folder / f"{index}.png"
            if index < 20:
                pixels = random.integers(0, top, shape, np.uint8)
                cv2.imwrite(str(path), cv2.resize(pixels, (side, side), interpolation=cv2.INTER_NEAREST))
            else:
                os.link(root / folder / f"{index % 20}.png", path)
    return (
        "custom/spnet18",
        f"data.root={root}",
        "data.images=images/{id}.png",
        "data.masks=masks/{id}.png",
        "data.classes=[a,b,c]",
    )


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config, start = spnet_jax.load_config(*dataset(folder / "many", 100_000, 8)), time.perf_counter()
        examples = len(open_dataset(config.data).split("train"))
        report(f"index 200,000 files ({examples} training examples)", time.perf_counter() - start)
        for count in (700, 2800):
            settings, output = dataset(folder / str(count), count, 512), folder / f"tfds{count}"
            measured = spnet("data", "build", *settings, "--output", output)
            size = sum(path.stat().st_size for path in output.rglob("*")) / 2**30
            report(f"spnet data build, {count} images of 512x512, {size:.2f} GiB", *measured)
        report(
            f"spnet data check, {count} images of 512x512",
            *spnet("data", "check", *settings, "--output", folder / "check"),
        )


if __name__ == "__main__":
    main()
