"""Reading a clip's other frames along its optical flow.

`flow[n, t, 0]` carries the pixels of frame t to frame t − 1, and `flow[n, t, 1]` to frame t + 1.
Its last axis is (x, y) in pixels, as in OpenCV.
"""

import jax.numpy as jnp
from jaxtyping import Float

from spnet_jax.nn.arrays import Array


def follow_flow(
    maps: Float[Array, "n t h w c"], flow: Float[Array, "n t 2 h w 2"], offset: int
) -> Float[Array, "n t h w c"]:
    """The value in frame `t + offset` nearest to where each pixel goes; zero outside the clip."""
    if offset == 0:
        return maps
    batch, frames, height, width, _ = maps.shape
    n, t, y, x = jnp.ogrid[:batch, :frames, :height, :width]
    motion = jnp.round(flow[:, :, int(offset > 0)]).astype(jnp.int32)
    y, x = jnp.clip(y + motion[..., 1], 0, height - 1), jnp.clip(x + motion[..., 0], 0, width - 1)
    inside = (t + offset >= 0) & (t + offset < frames)
    return jnp.where(inside[..., None], maps[n, jnp.clip(t + offset, 0, frames - 1), y, x], 0)
