"""Cross entropy on upsampled logits, without ever holding them at full size."""

import jax
import jax.numpy as jnp
from jaxtyping import Float, Integer

from spnet_jax.nn.arrays import Array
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

    across, exact = bilinear_matrix(w, width), jax.lax.Precision.HIGHEST
    down = jnp.pad(bilinear_matrix(h, height), ((0, bands * rows - height), (0, 0))).reshape(bands, rows, h)
    # Columns go last, so that the sums over classes run on whole rows of pixels.
    tall = jnp.einsum("brh,nhwc->bnrcw", down, logits, precision=exact)

    def band(inputs: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        narrow, labels, weights = inputs
        loss, gradient = _loss_and_gradient(jnp.dot(narrow, across.T, precision=exact), labels, weights, axis=2)
        return loss, jnp.dot(gradient, across, precision=exact)

    losses, gradients = jax.lax.map(band, (tall, split(labels), split(weights)))
    return losses.sum(), jnp.einsum("brh,bnrcw->nhwc", down, gradients, precision=exact)


@jax.custom_vjp
def _upsampled(logits: Array, labels: Array, weights: Array) -> Array:
    return _in_bands(logits, labels, weights)[0]


_upsampled.defvjp(_in_bands, lambda gradient, scale: (scale * gradient, None, None))
