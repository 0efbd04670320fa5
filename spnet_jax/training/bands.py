"""Cross entropy after upsampling, without ever storing logits at the size of the labels.

Only the columns are upsampled in memory. The fine rows between two coarse ones form a band, and each is a blend
of those two. XLA computes the blends inside each of three passes: the maximum, the sums and the gradient.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier

from spnet_jax.nn import upsample
from spnet_jax.nn.arrays import Array
from spnet_jax.nn.moments import sum_both

_MOST_ROWS = 12  # in a band, since the gradient's pass is written out for each


class _Bands(NamedTuple):
    """Indexed by the row within its band, and then by the band. Short bands are padded with rows of no weight."""

    labels: Array  # (rows, bands, n, width)
    weights: Array  # the same
    fraction: Array  # (rows, bands, 1, 1, 1): how far the row lies towards the next coarse row


def banded_cross_entropy(logits: Array, labels: Array, weights: Array) -> Array:
    height, width = labels.shape[1:]
    # Coarse rows that are far apart get more between them, evenly spaced, which changes no blend.
    gaps = max(logits.shape[1] - 1, 1)
    count = gaps * math.ceil(height / gaps / _MOST_ROWS) + 1
    coarse = upsample(logits, (count, logits.shape[2]))
    coarse = jnp.concatenate([coarse, coarse[:, -1:]], 1).swapaxes(0, 1)  # the last fine row has a band of its own
    wide = upsample(coarse, (len(logits), width))
    return _loss(wide, _split(labels, weights, count))


def _split(labels: Array, weights: Array, count: int) -> _Bands:
    height = labels.shape[1]
    band, remainder = np.divmod(np.arange(height) * (count - 1), max(height - 1, 1))
    lengths = np.bincount(band, minlength=count)
    place = np.arange(lengths.max())[:, None]
    rows = np.minimum(np.searchsorted(band, np.arange(count)) + place, height - 1)
    real, fraction = place < lengths, remainder[rows] / max(height - 1, 1)
    return _Bands(
        jnp.swapaxes(labels, 0, 1)[rows],
        jnp.swapaxes(weights, 0, 1)[rows] * real[..., None, None],
        fraction.astype(np.float32)[..., None, None, None],
    )


def _blend(wide: Array, fraction: Array) -> Array:
    return wide[:-1] * (1 - fraction) + wide[1:] * fraction


def _is_label(labels: Array, classes: int) -> Array:
    return labels[..., None] == jnp.arange(classes)


def _forward(wide: Array, bands: _Bands) -> tuple[Array, tuple[Array, Array, _Bands]]:
    peak = _blend(wide, bands.fraction).max(-1)
    peak, wide = optimization_barrier((peak, wide))  # or XLA would store the blends to share them between passes
    fine = _blend(wide, bands.fraction)
    own = jnp.where(_is_label(bands.labels, wide.shape[-1]), fine, 0)
    total, own = sum_both(jnp.exp(fine - peak[..., None]), own, (4,))
    log_total = peak + jnp.log(total)
    return (bands.weights * (log_total - own)).sum(), (wide, log_total, bands)


def _backward(saved: tuple[Array, Array, _Bands], scale: Array) -> tuple[Array, None]:
    wide, log_total, bands = saved

    def gradient(wide: Array, shares: Array) -> Array:
        total = 0
        for row, fraction in enumerate(bands.fraction):
            probs = jnp.exp(_blend(wide, fraction) - log_total[row, ..., None])
            error = probs - _is_label(bands.labels[row], wide.shape[-1])
            total += error * (scale * bands.weights[row, ..., None]) * shares[row]
        return total

    first, second = optimization_barrier((wide, wide))
    rest = [(0, 0)] * 3
    from_below = jnp.pad(gradient(first, 1 - bands.fraction), [(0, 1), *rest])
    from_above = jnp.pad(gradient(second, bands.fraction), [(1, 0), *rest])
    return from_below + from_above, None


_loss = jax.custom_vjp(lambda wide, bands: _forward(wide, bands)[0])
_loss.defvjp(_forward, _backward)
