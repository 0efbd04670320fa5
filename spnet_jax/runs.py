"""Opening a run or an export, and building the model that it describes."""

from typing import Any, Literal

import jax
import safetensors.numpy
from flax import nnx

from spnet_jax.checkpoints import Checkpoints
from spnet_jax.config import Config
from spnet_jax.errors import UserError
from spnet_jax.files import PathLike, absolute
from spnet_jax.history import best_step, read_history, scores_of
from spnet_jax.models import create_model
from spnet_jax.snapshot import Info, NewerFormatError, Snapshot
from spnet_jax.weights import bind, require_match, weights_of

Which = Literal["latest", "best"] | int
EXPORT_INFO, EXPORT_WEIGHTS = "config.json", "model.safetensors"


def build_model(config: Config, num_classes: int, *, pretrained: str | None = None) -> nnx.Module:
    settings = config.model
    if settings.name == "custom":
        raise UserError(
            "model.name is custom, so only your own code can build the model. In Python, call "
            "spnet_jax.train(config, model) or spnet_jax.load_model(run_dir, model=model)."
        )
    if settings.name == "dpn":
        options = settings.model_dump(include={"width", "fc_width", "refiner"})
    else:
        options = settings.model_dump(exclude={"name", "pretrained", "init_from", "fc_width"})
    return create_model(
        settings.name,
        num_classes,
        rngs=nnx.Rngs(config.seed),
        pretrained=pretrained,
        dtype=config.precision,
        **options,
    )


def open_snapshot(folder: PathLike, checkpoint: Which = "latest") -> Snapshot:
    """The weights to predict with, from a run or a safetensors export."""
    checkpoints = Checkpoints(folder)
    if not (steps := checkpoints.steps()):
        if (absolute(folder) / EXPORT_WEIGHTS).exists():
            if checkpoint != "latest":
                raise UserError(f"{folder} is an export, which holds one model. Leave out --checkpoint.")
            return _open_export(folder)
        raise UserError(
            f"There is no checkpoint in {folder}. Give the run_dir of a run that has saved one "
            "(see `spnet train`), or the folder of a safetensors export."
        )
    if checkpoint == "latest" and (latest := checkpoints.load_latest()):
        return latest
    step = best_step(scores_of(read_history(folder)), steps) if checkpoint == "best" else checkpoint
    if step not in steps:
        wanted = "validated checkpoint" if checkpoint == "best" else f"checkpoint of step {checkpoint}"
        raise UserError(f"{folder} has no {wanted}. Choose one of its steps: {', '.join(map(str, steps))}.")
    return checkpoints.load(int(step))


def restore_model(snapshot: Snapshot, config: Config | None = None, skeleton: nnx.Module | None = None) -> Any:
    """A model in evaluation mode, which carries its `classes`, `colors` and evaluation `protocol`."""
    info = snapshot.info
    settings = config or info.config
    if skeleton is None:
        skeleton = nnx.eval_shape(lambda: build_model(settings, len(info.classes)))
    shapes = {name: array.shape for name, array in weights_of(skeleton).items()}
    require_match(shapes, snapshot.weights, info.config.run_dir, "Use the model that the run trained.")
    model: Any = bind(skeleton, jax.device_put(dict(snapshot.weights)), jax.random.key(settings.seed))
    model.classes, model.colors, model.protocol = info.classes, info.colors, settings.eval
    model.eval()
    return model


def load_model(folder: PathLike, checkpoint: Which = "latest", *, model: nnx.Module | None = None) -> Any:
    """The model of a run or an export, in evaluation mode and in the run's precision.

    `checkpoint` is "latest", "best" or a step. For a run of your own model, pass one like it.
    """
    return restore_model(open_snapshot(folder, checkpoint), skeleton=model)


def _open_export(folder: PathLike) -> Snapshot:
    path = absolute(folder)
    try:
        info = Info.parse((path / EXPORT_INFO).read_text(), path)
        return Snapshot(info, safetensors.numpy.load((path / EXPORT_WEIGHTS).read_bytes()))
    except NewerFormatError:
        raise
    except (OSError, ValueError, KeyError, safetensors.SafetensorError) as error:
        raise UserError(
            f"{path} is not a whole export of {EXPORT_INFO} and {EXPORT_WEIGHTS}. Run `spnet export` again."
        ) from error
