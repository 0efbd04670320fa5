"""Does strip pooling earn its place? `python -m benchmarks.ablation RECIPE data.root=CamVid [key=value ...]`

Trains five networks with two seeds each in `runs/ablation/`, and prints their table. Running it again resumes.
"""

import json
import sys
from pathlib import Path

import numpy as np

from benchmarks.timing import spnet

VARIANTS = {
    "base": ("model.placement=none", "model.mpms=0"),
    "pyramid": ("model.placement=none", "model.head=pyramid"),
    "mpms": ("model.placement=none",),
    "spms": ("model.mpms=0",),
    "both": (),
}
SEEDS, THIN_CLASSES = (0, 1), ("pole", "sign", "fence")


def scores(recipe, overrides, variant, seed):
    run = Path("runs/ablation", recipe, f"{variant}-{seed}")
    spnet("train", recipe, *overrides, *VARIANTS[variant], f"seed={seed}", f"run_dir={run}")
    spnet("eval", run)
    metrics = json.loads((run / "eval/val/metrics.json").read_text())
    return [metrics["miou"], metrics["boundary_iou"], *(metrics["class_iou"][name] for name in THIN_CLASSES)]


def main(recipe, *overrides):
    print("| Network | mIoU | Boundary IoU | Pole | Sign | Fence |\n" + "|---" * 6 + "|")
    for variant in VARIANTS:
        runs = np.array([scores(recipe, overrides, variant, seed) for seed in SEEDS])
        cells = [f"{column.mean():.1f} ± {np.ptp(column) / 2:.1f}" for column in runs.T]
        print("|", " | ".join([f"`{variant}`", *cells]), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
