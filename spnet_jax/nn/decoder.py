"""A light decoder, which is not part of the paper's network."""

from collections.abc import Sequence

from flax import nnx

from spnet_jax.nn.activation import relu
from spnet_jax.nn.arrays import Array
from spnet_jax.nn.conv import ConvNorm
from spnet_jax.nn.resample import upsample


class Decoder(nnx.Module):
    """Brings a coarse map up to a backbone's early maps, adding each one's detail on the way.

    `early_widths` and `early` list those maps as the backbone gives them, finest first.
    """

    def __init__(self, channels: int, early_widths: Sequence[int], width: int, *, rngs: nnx.Rngs) -> None:
        self.reduce = ConvNorm(channels, width, 1, rngs=rngs)
        self.laterals = nnx.List([ConvNorm(early, width, 1, rngs=rngs) for early in early_widths])
        self.blends = nnx.List([ConvNorm(width, width, 3, relu=True, rngs=rngs) for _ in early_widths])

    def __call__(self, x: Array, early: Sequence[Array]) -> Array:
        x = self.reduce(x)
        for lateral, blend, detail in reversed(list(zip(self.laterals, self.blends, early, strict=True))):
            x = blend(relu(upsample(x, detail.shape[1:3]) + lateral(detail)))
        return x
