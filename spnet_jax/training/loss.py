"""Losses on coarse logits, which never hold them at the size of the labels."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Integer

from spnet_jax.nn.arrays import Array, AxisName, multiply_each
from spnet_jax.nn.resample import bilinear_matrix

_BAND_ELEMENTS = 2**21  # full-size logits alive at a time, for each image


def pixel_weights(labels: Integer[Array, "*n"], class_weights: Float[Array, " classes"]) -> Float[Array, "*n"]:
    """Each pixel's class weight, and zero where the label is no class."""
    return jnp.asarray(class_weights).at[labels.astype(jnp.int32)].get(mode="fill", fill_value=0)


def cross_entropy_sum(
    logits: Float[Array, "n h w classes"],
    labels: Integer[Array, "n height width"],
    weights: Float[Array, "n height width"],
) -> Float[Array, ""]:
    """The weighted sum over pixels, after upsampling the logits to the labels with aligned corners."""
    logits = logits.astype(jnp.float32)
    if logits.shape[:3] == labels.shape:
        return _loss_and_gradient(logits, labels[..., None], weights[..., None], axis=-1)[0]
    return _upsampled(logits, labels, weights)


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


def _loss_and_gradient(logits: Array, labels: Array, weights: Array, axis: int) -> tuple[Array, Array]:
    chosen = labels == jax.lax.broadcasted_iota(jnp.int32, logits.shape, axis % logits.ndim)
    shifted = logits - jax.lax.stop_gradient(logits.max(axis, keepdims=True))
    exponentials = jnp.exp(shifted)
    total = exponentials.sum(axis, keepdims=True)
    losses = jnp.log(total) - jnp.where(chosen, shifted, 0).sum(axis, keepdims=True)
    return (weights * losses).sum(), weights * (exponentials / total - chosen)


def _in_bands(logits: Array, labels: Array, weights: Array) -> tuple[Array, Array]:
    """The loss and its gradient, both from one pass over bands of rows."""
    (n, h, w, classes), (_, height, width) = logits.shape, labels.shape
    bands = min(-(-height * width * classes // _BAND_ELEMENTS), height)
    rows = -(-height // bands)

    def split(x: Array) -> Array:  # (n, height, width) → (bands, n, rows, 1, width)
        x = jnp.pad(x, ((0, 0), (0, bands * rows - height), (0, 0)))
        return x.reshape(n, bands, rows, 1, width).swapaxes(0, 1)

    across = bilinear_matrix(w, width)
    down = jnp.pad(bilinear_matrix(h, height), ((0, bands * rows - height), (0, 0))).reshape(bands, rows, h)
    # Columns go last, so that the sums over classes run on whole rows of pixels.
    coarse = logits.swapaxes(2, 3).reshape(n, h, classes * w)
    product = partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)

    def band(total: jax.Array, inputs: tuple[Array, Array, Array]) -> tuple[jax.Array, Array]:
        down, labels, weights = inputs
        fine = product(multiply_each(down, coarse).reshape(n, rows, classes, w), across.T)
        loss, gradient = _loss_and_gradient(fine, labels, weights, axis=2)
        gradient = multiply_each(down.T, product(gradient, across).reshape(n, rows, classes * w))
        return total + gradient.astype(total.dtype), loss

    gradient, losses = jax.lax.scan(band, jnp.zeros_like(coarse), (down, split(labels), split(weights)))
    return losses.sum(), gradient.reshape(n, h, classes, w).swapaxes(2, 3)


@jax.custom_vjp
def _upsampled(logits: Array, labels: Array, weights: Array) -> Array:
    return _in_bands(logits, labels, weights)[0]


_upsampled.defvjp(_in_bands, lambda gradient, scale: (scale * gradient, None, None))
