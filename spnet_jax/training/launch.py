"""Setting a run up, or picking it up where it stopped."""

import logging
from contextlib import ExitStack, closing
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from spnet_jax import parallel
from spnet_jax.checkpoints import Checkpoints
from spnet_jax.config import Config, TrainConfig, override
from spnet_jax.data.clips import examples_for
from spnet_jax.data.sources import open_dataset
from spnet_jax.errors import UserError
from spnet_jax.files import absolute
from spnet_jax.history import read_history, scores_of
from spnet_jax.models import DPN
from spnet_jax.runs import build_model
from spnet_jax.snapshot import Info, Snapshot
from spnet_jax.stopping import StopSignal
from spnet_jax.training.lock import sole_trainer
from spnet_jax.training.loop import Trainer
from spnet_jax.training.plan import plan
from spnet_jax.training.recorder import Recorder
from spnet_jax.training.resume import inherited_holdout_edge, resume_point
from spnet_jax.training.start import class_weights, initial_weights

_logger = logging.getLogger(__name__)


def train(config: Config, model: nnx.Module | None = None) -> None:
    """Trains the config's model, or your own, and resumes if `config.run_dir` holds the same run.

    Your own model maps normalised NHWC images to logits, and is not changed: `load_model` gives the
    trained one. If it has `training_logits(images)`, that gives the main logits and any auxiliary ones.
    """
    parallel.join_cluster(config.cluster)
    mesh = mesh_for(config.train)
    parallel.connect(mesh)
    if model is not None:
        config = override(config, "model.name=custom")
    dataset = open_dataset(config.data, inherited_holdout_edge(config))
    classes = len(dataset.classes)
    skeleton = nnx.eval_shape(lambda: build_model(config, classes)) if model is None else model
    split, validation = examples_for(skeleton, dataset, "train"), examples_for(skeleton, dataset, "val")
    phases = plan(config.train, len(split))
    if config.train.stages and not isinstance(skeleton, DPN):
        raise UserError("train.stages needs a DPN. Wrap the model in one, or set train.stages=null.")
    fingerprint = "".join(dataset.split(name).fingerprint() for name in ("train", "val"))
    info = Info(
        step=0,
        config=config,
        classes=dataset.classes,
        colors=dataset.colors,
        data_fingerprint=fingerprint,
        holdout_edge=dataset.holdout_edge,
    )

    with ExitStack() as stack:
        confirm = stack.enter_context(sole_trainer(absolute(config.run_dir))) if parallel.is_leader() else None
        parallel.gather(np.zeros(1))  # no host reads the folder before it is ours
        snapshot = resume_point(Checkpoints(config.run_dir), info)
        done = snapshot.info.step if snapshot else 0
        validated = bool(parallel.gather(np.array([done in scores_of(read_history(config.run_dir))]))[0, 0])
        if done > phases[-1].stop or (done == phases[-1].stop and validated):
            _logger.info("The run in %s has already finished its %d steps.", config.run_dir, done)
            return
        _logger.info(
            "%s %s at step %d of %d on %d %s device(s), with %d examples of %d classes.",
            "Resuming" if snapshot else "Starting", config.run_dir, done, phases[-1].stop,
            mesh.size, jax.default_backend(), len(split), classes,
        )  # fmt: skip
        weights = class_weights(config, split, classes)
        snapshot = snapshot or Snapshot(info, initial_weights(config, dataset.classes, model))
        stop = stack.enter_context(StopSignal())
        recorder = stack.enter_context(closing(Recorder(config, done, confirm))) if confirm else None
        trainer = Trainer(skeleton, info, phases, mesh, weights, validation, recorder, stop)
        trainer.restore(snapshot)
        del snapshot
        trainer.run(split, validated)


def mesh_for(config: TrainConfig, devices: list[Any] | None = None) -> Mesh:
    mesh = parallel.make_mesh(devices, config.batch_norm if isinstance(config.batch_norm, int) else None)
    if config.batch_size % (multiple := mesh.size * config.accumulate):
        parts = f"{mesh.size} devices" + f" × {config.accumulate} micro-batches (train.accumulate)" * (
            config.accumulate > 1
        )
        raise UserError(
            f"train.batch_size={config.batch_size} does not divide by {parts}. Make it a multiple of {multiple}."
        )
    return mesh
