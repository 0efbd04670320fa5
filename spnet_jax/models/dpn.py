"""The Deep Parsing Network (Liu et al., 2015 and 2018): a unary network, then a refiner."""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx

from spnet_jax.models.inputs import to_colors
from spnet_jax.nn import Refiner
from spnet_jax.nn.arrays import Array

# The four stages of training, named for what they train: b1–b11, b12, b13, and everything.
Stage = Literal["unary", "triple", "context", "joint"]


class DPN(nnx.Module):
    """Normalised NHWC images in, float32 logits of the same height and width out.

    `unary` is any model that gives logits. p is their sigmoid in the paper, and else their softmax.
    With a video refiner, pass clips (n, t, h, w, 3) and their flow, and get the middle frames' logits.
    """

    def __init__(self, unary: Callable[[Array], Array], refiner: Refiner, *, sigmoid: bool = False) -> None:
        self.unary, self.refiner, self.sigmoid = unary, refiner, sigmoid

    def __call__(self, images: Array, flow: Array | None = None) -> Array:
        return self.training_logits(images, flow)[0]

    def training_logits(self, images: Array, flow: Array | None = None, stage: Stage = "joint") -> list[Array]:
        """What a stage's loss sees: `ln p`, then `ln p − b12`, then `ln p − b14`."""
        middle = (slice(None), images.shape[1] // 2) if flow is not None else ()
        if stage == "unary":
            return [self._log_probs(images[middle])]
        if flow is None:
            log_probs = self._log_probs(images)
        else:
            frames = self._log_probs(images.reshape(-1, *images.shape[2:]))
            log_probs = frames.reshape(*images.shape[:-1], -1)
        logits = self.refiner.refine(log_probs, to_colors(images), flow, with_context=stage != "triple")
        return [logits[middle]]

    def _log_probs(self, images: Array) -> Array:
        logits = self.unary(images).astype(jnp.float32)
        return jax.nn.log_sigmoid(logits) if self.sigmoid else jax.nn.log_softmax(logits)


def takes_clips(model: object) -> bool:
    return isinstance(model, DPN) and model.refiner.video


def unary_of(model: nnx.Module) -> nnx.Module:
    """The model without its refiner, if it has one."""
    return model.unary if isinstance(model, DPN) else model  # type: ignore[return-value]
