"""The cases through spnet-jax's own code and default settings.

Each function prepares a case and returns the work to time. That returns numbers to compare.
"""

import itertools

import jax
import numpy as np
from flax import nnx

import spnet_jax
from benchmarks import cases
from spnet_jax import parallel
from spnet_jax.data.pipeline import Batch, training_batches
from spnet_jax.data.sources import open_dataset
from spnet_jax.evaluation.scoring import score
from spnet_jax.runs import build_model
from spnet_jax.runtime import keep_freed_memory
from spnet_jax.training.plan import Phase
from spnet_jax.training.state import first_state
from spnet_jax.training.step import make_step
from spnet_jax.weights import bind, weights_of


def start(setting):
    if not setting.gpu:
        keep_freed_memory()  # as the commands do


def device_memory():
    return jax.local_devices()[0].memory_stats()["peak_bytes_in_use"]


def _prepare(setting):
    config = spnet_jax.load_config("ade20k/spnet50", f"data.root={setting.folder}")
    model = nnx.eval_shape(lambda: build_model(config, cases.CLASSES))
    spnet_jax.load_torch_weights(model, setting.folder / "weights.safetensors")
    return config, bind(model, weights_of(model), jax.random.key(0))


def repeated_step(model, config, batch):
    """A function that sends the batch to the devices, queues a step, and returns its loss."""
    phase, mesh = Phase("joint", 0, 10**6), parallel.make_mesh()
    state = parallel.replicate(first_state(model, config, phase, weights_of(model)), mesh)
    step = make_step(model, config, phase, np.ones(cases.CLASSES, np.float32), mesh)

    def once():
        nonlocal state
        state, metrics = step(state, parallel.shard(batch, mesh))
        return metrics["loss"]

    return once


def train_step(setting):
    (config, model), (images, labels) = _prepare(setting), setting.batch()
    step = repeated_step(model, config, Batch(images, labels.astype(np.uint16)))
    return lambda: [float(jax.block_until_ready([step() for _ in range(setting.repeats)])[0])]


def inference(setting):
    model, images = _prepare(setting)[1], spnet_jax.normalize(setting.batch()[0])
    model.eval()
    graph, state = nnx.split(model)
    forward = jax.jit(lambda state, images: nnx.merge(graph, state)(images))

    def work():
        for _ in range(setting.repeats):
            logits = forward(state, images)
        return np.asarray(logits[0, 200, 300]).tolist()

    return work


def multiscale_eval(setting):
    config, model = _prepare(setting)
    predictor, dataset = spnet_jax.Predictor(model, **dict(config.eval)), open_dataset(config.data)
    return lambda: score(predictor, dataset.split("val"), dataset.classes).tally.confusion.sum(0).tolist()


def input_pipeline(setting):
    config = spnet_jax.load_config(
        "ade20k/spnet50", f"data.root={setting.folder}", "augment.rotation=10", "augment.blur=true"
    )
    split = open_dataset(config.data).split("train")

    def work():
        with training_batches(split, config) as batches:
            labels = [batch.labels[:, ::16, ::16] for batch in itertools.islice(batches, cases.PIPELINE_BATCHES)]
        return [float(np.mean(np.array(labels) < cases.CLASSES))]

    return work
