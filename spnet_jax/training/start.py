"""The weights and class weights that a new run starts with."""

import logging

import numpy as np
from flax import nnx

from spnet_jax.config import Config
from spnet_jax.data.dataset import Split
from spnet_jax.data.survey import class_frequencies
from spnet_jax.errors import UserError
from spnet_jax.models.dpn import unary_of
from spnet_jax.runs import build_model, open_snapshot
from spnet_jax.weights import Weights, assign, variables_of, weights_of


def initial_weights(config: Config, classes: tuple[str, ...], model: nnx.Module | None) -> Weights:
    source = config.model.init_from
    if model is None:
        model = build_model(config, len(classes), pretrained=None if source else config.model.pretrained)
    else:
        model = nnx.clone(model)
    if source:
        _inherit(model, config, classes, source)
    return weights_of(model)


def _inherit(model: nnx.Module, config: Config, classes: tuple[str, ...], source: str) -> None:
    """Takes another run's weights. Layers that depend on the classes or the decoder start afresh if those differ."""
    snapshot = open_snapshot(source)
    old, new, stages = snapshot.info.config.model, config.model, config.train.stages
    # A network that stays frozen cannot adapt to either change.
    if (old.output_stride, old.decoder) != (new.output_stride, new.decoder) and stages and not stages.unary.share:
        raise UserError(
            f"{source} was trained with another output stride or decoder. "
            f"Set model.output_stride={old.output_stride} model.decoder={str(old.decoder).lower()}."
        )
    stored = {name.removeprefix("unary."): array for name, array in snapshot.weights.items()}
    refiner = {name: v for name, v in variables_of(model).items() if name.startswith("refiner.")}
    variables = variables_of(unary_of(model)) | refiner
    fresh = set() if refiner and any(name.startswith("refiner.") for name in stored) else {"refiner"}
    if snapshot.info.classes != classes:
        logging.getLogger(__name__).info("%s has other classes, so the classifiers start afresh.", source)
        fresh |= {"refiner", "classifier"}
    if old.decoder != new.decoder:
        logging.getLogger(__name__).info("%s differs in model.decoder, so the last layers start afresh.", source)
        fresh |= {"decoder", "classifier"}
    assign(
        {name: v for name, v in variables.items() if fresh.isdisjoint(name.split("."))},
        {name: array for name, array in stored.items() if fresh.isdisjoint(name.split("."))},
        source,
    )


def class_weights(config: Config, split: Split, classes: int) -> np.ndarray:
    setting = config.train.class_weights
    if setting == "balanced":
        return (1 / np.log(1.02 + class_frequencies(split, classes))).astype(np.float32)
    if setting is not None and len(setting) != classes:
        raise UserError(f"train.class_weights has {len(setting)} values. Give one for each of the {classes} classes.")
    return np.array(setting or [1] * classes, np.float32)
