"""Losses on coarse logits, which never hold them at the size of the labels."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Integer

from spnet_jax.nn.arrays import Array, AxisName
from spnet_jax.training.bands import banded_cross_entropy


def pixel_weights(labels: Integer[Array, "*n"], class_weights: Float[Array, " classes"]) -> Float[Array, "*n"]:
    """Each pixel's class weight, and zero where the label is no class."""
    if isinstance(class_weights, np.ndarray) and (class_weights == 1).all():  # a look-up for each pixel slows a TPU
        return ((labels >= 0) & (labels.astype(jnp.int32) < len(class_weights))).astype(jnp.float32)
    return jnp.asarray(class_weights).at[labels.astype(jnp.int32)].get(mode="fill", fill_value=0)


def cross_entropy_sum(
    logits: Float[Array, "n h w classes"],
    labels: Integer[Array, "n height width"],
    weights: Float[Array, "n height width"],
) -> Float[Array, ""]:
    """The weighted sum over pixels, after upsampling the logits to the labels with aligned corners."""
    logits = logits.astype(jnp.float32)
    if logits.shape[:3] == labels.shape:
        is_label = labels[..., None] == jnp.arange(logits.shape[-1])
        return (weights * (jax.nn.logsumexp(logits, -1) - jnp.where(is_label, logits, 0).sum(-1))).sum()
    return banded_cross_entropy(logits, labels, weights)


def soft_iou_loss(
    logits: Float[Array, "n h w classes"],
    labels: Integer[Array, "n height width"],
    weights: Float[Array, "n height width"],
    axis_name: AxisName = None,
) -> Float[Array, ""]:
    """One minus the mean IoU of probabilities, over the classes that the batch holds on all of `axis_name`.

    Each logit is compared with the label under it, so nothing is upsampled. Pixels of no weight are left out.
    """
    rows, columns = (np.linspace(0, labels.shape[i] - 1, logits.shape[i]).round().astype(int) for i in (1, 2))
    scored = weights[:, rows][:, :, columns, None] > 0
    truth = scored * jax.nn.one_hot(labels[:, rows][:, :, columns], logits.shape[-1])
    predicted = scored * jax.nn.softmax(logits.astype(jnp.float32))
    sums = jnp.stack([x.sum((0, 1, 2)) for x in (truth * predicted, truth, predicted)])
    shared, true_area, predicted_area = sums if axis_name is None else jax.lax.psum(sums, axis_name)
    present = true_area > 0
    misses = 1 - shared / jnp.maximum(true_area + predicted_area - shared, 1)
    return (present * misses).sum() / jnp.maximum(present.sum(), 1)
