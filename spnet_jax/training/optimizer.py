"""SGD or AdamW as PyTorch defines them, under the polynomial schedule."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import optax

from spnet_jax.config import TrainConfig
from spnet_jax.training.plan import Phase

_PENALTY_WEIGHTS = ("color_weight", "position_weight")


def learning_rate(config: TrainConfig, phase: Phase, done: Any, xp: Any = jnp) -> Any:
    """The backbone's rate after `done` steps of the phase. The log passes NumPy as `xp`."""
    warmup = xp.minimum((done + 1) / max(config.warmup_steps, 1), 1)
    return config.learning_rate * phase.rate * warmup * (1 - done / (phase.stop - phase.start)) ** 0.9


def make_optimizer(config: TrainConfig, phase: Phase) -> optax.GradientTransformation:
    # At their rate, decay would pin the triple penalty's weights to zero.
    decay = optax.add_decayed_weights(config.weight_decay, lambda p: {name: ".triple." not in name for name in p})
    if config.optimizer == "sgd":
        direction = optax.chain(decay, optax.trace(config.momentum))
    else:
        direction = optax.chain(optax.scale_by_adam(b1=config.momentum), decay)
    return optax.chain(
        direction,
        optax.stateless(lambda updates, _: {name: _rate_factor(config, name) * u for name, u in updates.items()}),
        optax.scale_by_learning_rate(partial(learning_rate, config, phase)),
    )


def _rate_factor(config: TrainConfig, weight: str) -> float:
    parts = weight.removeprefix("unary.").split(".")
    if parts[-1] in _PENALTY_WEIGHTS:
        return config.penalty_rate
    if parts[0] in ("head", "aux_head", "classifier", "refiner"):
        return config.head_rate
    return config.gate_rate if "gate" in parts else 1.0
