"""`spnet eval`"""

from argparse import Namespace
from typing import Any

from spnet_jax import parallel
from spnet_jax.cli.opening import open_run
from spnet_jax.data.clips import examples_for
from spnet_jax.data.sources import open_dataset
from spnet_jax.errors import UserError, first_few
from spnet_jax.evaluation.predictor import Predictor
from spnet_jax.evaluation.scoring import score
from spnet_jax.files import absolute, write_json, write_whole
from spnet_jax.history import read_history
from spnet_jax.tools.report import percent, render_report


def run(arguments: Namespace) -> None:
    model, config, info = open_run(arguments.run_dir, arguments.checkpoint, arguments.overrides, join=True)
    dataset = open_dataset(config.data, info.holdout_edge_for(config.data))
    if dataset.classes != info.classes:
        raise UserError(
            f"{dataset.origin} has the classes {first_few(dataset.classes)}, but the run was trained on "
            f"{first_few(info.classes)}. Give it data with the same classes in the same order."
        )
    split, predictor = examples_for(model, dataset, config.eval.split), Predictor(model)
    result = score(predictor, split, info.classes)
    if not parallel.is_leader():
        return
    protocol = config.eval.model_dump(mode="json") | {"precision": config.precision}
    scores = result.scores() | {"step": info.step, "protocol": protocol}
    _print(scores)
    folder = absolute(arguments.run_dir) / "eval" / config.eval.split
    write_json(folder / "metrics.json", scores)
    page = render_report(info, scores, result, read_history(arguments.run_dir), split, predictor)
    write_whole(folder / "report.html", page.encode(errors="replace"))
    print(f"Wrote metrics.json and report.html in {folder}")


def _print(scores: dict[str, Any]) -> None:
    width = max(map(len, [*scores["class_iou"], "class"]))
    print(f"{'class':<{width}}     IoU  boundary")
    for name, iou in scores["class_iou"].items():
        print(f"{name:<{width}}  {percent(iou):>6}  {percent(scores['class_boundary_iou'][name]):>8}")
    print(
        f"\nmIoU {percent(scores['miou'])}, pixel accuracy {percent(scores['pixel_accuracy'])}, boundary IoU "
        f"{percent(scores['boundary_iou'])} on {scores['images']} images, at step {scores['step']}"
    )
