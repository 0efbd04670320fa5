"""Dropout of whole channels that does not depend on how the batch is split over devices."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Float

from spnet_jax.nn.arrays import Array, AxisName


class ChannelDropout(nnx.Dropout):
    def __init__(self, rate: float, *, rngs: nnx.Rngs) -> None:
        super().__init__(rate, rngs=rngs)
        self.axis_name: AxisName = None

    def __call__(self, x: Float[Array, "n h w c"]) -> Float[Array, "n h w c"]:  # type: ignore[override]
        if self.deterministic or self.rate == 0:
            return x
        assert self.rngs is not None
        key, (batch, _, _, channels) = self.rngs(), x.shape
        first = 0 if self.axis_name is None else jax.lax.axis_index(self.axis_name) * batch

        def draw(example: Array) -> Array:
            return jax.random.bernoulli(jax.random.fold_in(key, example), 1 - self.rate, (channels,))

        keep = jax.vmap(draw)(first + jnp.arange(batch))
        return (x * (keep / (1 - self.rate))[:, None, None]).astype(x.dtype)
