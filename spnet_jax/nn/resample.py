"""Bilinear resizing and adaptive pooling, as a product with one small matrix for each axis."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jaxtyping import Float

from spnet_jax.nn.arrays import Array, precision_of


def bilinear_matrix(old: int, new: int, align_corners: bool = True) -> Float[Array, "new old"]:
    # Output i reads input numerator / denominator. Integers keep that exact at any size.
    i = jnp.arange(new)[:, None]
    if align_corners:
        numerator, denominator = i * (old - 1), jnp.maximum(jnp.asarray(new - 1), 1)
    else:
        denominator = jnp.asarray(2 * new)
        numerator = jnp.clip((2 * i + 1) * old - new, 0, (old - 1) * denominator)
    return jnp.maximum(0, 1 - jnp.abs(numerator - jnp.arange(old) * denominator) / denominator)


def _pooling_matrix(old: int, new: int) -> Float[Array, "new old"]:
    i, j = jnp.arange(new)[:, None], jnp.arange(old)
    start, stop = i * old // new, -(-(i + 1) * old // new)
    return ((start <= j) & (j < stop)) / (stop - start)


def _resample(x: Array, size: tuple[int, ...], matrix: Callable[[int, int], Array]) -> Array:
    for axis, product in ((-3, "ih,...hwc->...iwc"), (-2, "jw,...hwc->...hjc")):
        old, new = x.shape[axis], size[axis + 3]
        if old != new:
            x = jnp.einsum(product, matrix(old, new).astype(x.dtype), x, precision=precision_of(x))
    return x


def upsample(
    x: Float[Array, "*n h w c"], size: tuple[int, ...], align_corners: bool = True
) -> Float[Array, "*n new_h new_w c"]:
    """Bilinear. With aligned corners, output i reads input `i · (in − 1) / (out − 1)`."""
    return _resample(x, size, partial(bilinear_matrix, align_corners=align_corners))


def adaptive_pool(
    x: Float[Array, "*n h w c"], bins: tuple[int, ...]
) -> Float[Array, "*n bins_h bins_w c"]:
    """Bin i of n is the mean from `floor(i · size / n)` to `ceil((i + 1) · size / n)`."""
    return _resample(x, bins, _pooling_matrix)
