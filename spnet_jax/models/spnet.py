"""The Strip Pooling network (Hou et al., 2020)."""

from collections.abc import Sequence
from typing import Any, Protocol

import jax.numpy as jnp
from flax import nnx

from spnet_jax.models.heads import Head, MixedPoolingHead, PyramidHead, Scorer
from spnet_jax.nn import upsample
from spnet_jax.nn.arrays import Array, AxisName
from spnet_jax.nn.mixed_pooling import Branches
from spnet_jax.nn.norm import share_statistics


class Backbone(Protocol):
    """A module that gives two or more NHWC maps, deepest last, and says how wide they are."""

    widths: tuple[int, ...]

    def __call__(self, images: Array) -> Sequence[Array]: ...


class SPNet(nnx.Module):
    """Normalised NHWC images in, float32 logits of the same height and width out."""

    def __init__(
        self,
        backbone: Backbone,
        num_classes: int,
        *,
        head: Head = "mixed",
        mpms: int = 2,
        branches: Branches = "both",
        decoder: bool = False,
        neutral_start: bool = True,
        axis_name: AxisName = None,
        rngs: nnx.Rngs,
    ) -> None:
        *early, middle, last = backbone.widths
        if decoder and not early:
            raise ValueError("A decoder needs a backbone that gives three or more maps.")
        early = early if decoder else []
        self.backbone = backbone
        self.head = (
            PyramidHead(last, num_classes, early, rngs=rngs)
            if head == "pyramid"
            else MixedPoolingHead(
                last, num_classes, early, mpms=mpms, branches=branches, neutral_start=neutral_start, rngs=rngs
            )
        )
        self.aux_head = Scorer(middle, middle // 4, num_classes, rngs=rngs)
        share_statistics(self, axis_name)

    def __call__(self, images: Array) -> Array:
        return upsample(self.coarse_logits(images).astype(jnp.float32), images.shape[1:3])

    def coarse_logits(self, images: Array) -> Array:
        *early, _, last = self.backbone(images)
        return self.head(last, early)

    def training_logits(self, images: Array) -> list[Array]:
        """The main and the auxiliary logits, not yet upsampled: the loss does that in pieces."""
        *early, middle, last = self.backbone(images)
        return [self.head(last, early), self.aux_head(middle)]


def coarsest_logits(model: Any, *inputs: Array) -> Array:
    """`model(*inputs)`, without the last upsampling where that is known to be all that it leaves out."""
    return model.coarse_logits(*inputs) if type(model).__call__ is SPNet.__call__ else model(*inputs)
