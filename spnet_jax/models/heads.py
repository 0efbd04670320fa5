"""Heads: a backbone's map in, logits at the same resolution out."""

from typing import Literal

from flax import nnx
from jax.nn import relu

from spnet_jax.nn import ChannelDropout, Conv, ConvNorm, MixedPoolingModule, PyramidPooling
from spnet_jax.nn.arrays import Array
from spnet_jax.nn.chain import Chain
from spnet_jax.nn.mixed_pooling import Branches

Head = Literal["mixed", "pyramid"]


class Scorer(nnx.Module):
    """The end of every head, and all of the auxiliary one."""

    def __init__(self, channels: int, hidden: int, num_classes: int, *, rngs: nnx.Rngs) -> None:
        self.hidden = ConvNorm(channels, hidden, 3, rngs=rngs)
        self.dropout = ChannelDropout(0.1, rngs=rngs)
        self.classifier = Conv(hidden, num_classes, 1, bias=True, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return self.classifier(self.dropout(relu(self.hidden(x))))


class MixedPoolingHead(nnx.Module):
    """SPNet's head. With no MPMs it is the paper's base FCN."""

    def __init__(
        self,
        channels: int,
        num_classes: int,
        *,
        mpms: int = 2,
        branches: Branches = "both",
        neutral_start: bool = True,
        rngs: nnx.Rngs,
    ) -> None:
        half = channels // 2
        self.reduce = ConvNorm(channels, half, 1, rngs=rngs)
        self.mpms = Chain(
            *[MixedPoolingModule(half, branches=branches, neutral_start=neutral_start, rngs=rngs) for _ in range(mpms)]
        )
        self.scorer = Scorer(half, channels // 4, num_classes, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return self.scorer(self.mpms(relu(self.reduce(x))))


class PyramidHead(nnx.Module):
    def __init__(self, channels: int, num_classes: int, *, rngs: nnx.Rngs) -> None:
        self.pyramid = PyramidPooling(channels, rngs=rngs)
        self.scorer = Scorer(2 * channels, channels // 4, num_classes, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return self.scorer(self.pyramid(x))
