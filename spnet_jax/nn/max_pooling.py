"""Max pooling at stride 2, as maxima of slices.

XLA's own has a gradient that scatters, which is slow and, on a GPU, not repeatable.
"""

from functools import reduce

import jax
import jax.numpy as jnp
from jaxtyping import Float

from spnet_jax.nn.arrays import Array


def max_pool(x: Float[Array, "n h w c"], size: int) -> Float[Array, "n new_h new_w c"]:
    """Windows of 3 are padded by 1, and windows of 2 are not."""
    for axis in (1, 2):
        padding = [((size - 1) // 2,) * 2 if i == axis else (0, 0) for i in range(4)]
        x = jnp.pad(x, padding, constant_values=-jnp.inf)
        span = x.shape[axis] - size + 1
        x = reduce(jnp.maximum, [jax.lax.slice_in_dim(x, i, i + span, 2, axis) for i in range(size)])
    return x
