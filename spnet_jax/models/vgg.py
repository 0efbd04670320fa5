"""DPN's unary network, b1–b11: VGG16, dilated to an output stride of 8."""

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from spnet_jax.nn import Conv, upsample
from spnet_jax.nn.activation import relu
from spnet_jax.nn.arrays import Array, feature_map
from spnet_jax.nn.chain import Chain
from spnet_jax.nn.max_pooling import max_pool


class ConvGroup(nnx.Module):
    """Convolutions with ReLU, given as (channels, size, dilation), then perhaps 2×2 max pooling."""

    def __init__(self, c_in: int, layers: list[tuple[int, int, int]], pool: bool, *, rngs: nnx.Rngs) -> None:
        init = nnx.initializers.he_uniform()  # there is no batch norm to restore the scale
        self.convs, self.pool = nnx.List[Conv](), pool
        for c_out, size, dilation in layers:
            self.convs.append(Conv(c_in, c_out, size, dilation=dilation, bias=True, init=init, rngs=rngs))
            c_in = c_out

    def __call__(self, x: Array) -> Array:
        for conv in self.convs:
            x = relu(conv(x))
        return max_pool(x, 2) if self.pool else x


class DilatedVGG(nnx.Module):
    """Normalised NHWC images in, b11 before its sigmoid out, at the same size."""

    def __init__(
        self, num_classes: int, *, width: int = 64, fc_width: int = 4096, dtype: DTypeLike | None = None, rngs: nnx.Rngs
    ) -> None:
        self.dtype = dtype
        self.backbone = Chain(
            ConvGroup(3, [(width, 3, 1)] * 2, pool=True, rngs=rngs),
            ConvGroup(width, [(2 * width, 3, 1)] * 2, pool=True, rngs=rngs),
            ConvGroup(2 * width, [(4 * width, 3, 1)] * 3, pool=True, rngs=rngs),
            ConvGroup(4 * width, [(8 * width, 3, 1)] * 3, pool=False, rngs=rngs),
            ConvGroup(8 * width, [(8 * width, 3, 2)] * 3, pool=False, rngs=rngs),  # b8
            ConvGroup(8 * width, [(fc_width, 7, 4), (fc_width, 1, 1)], pool=False, rngs=rngs),  # b9, b10
        )
        self.classifier = Conv(fc_width, num_classes, 1, bias=True, rngs=rngs)

    def __call__(self, images: Array) -> Array:
        x = feature_map(images, 3, self.dtype)
        if min(x.shape[1:3]) < 8:
            raise ValueError(f"Expected images of at least 8×8 pixels, but got {x.shape}.")
        return upsample(self.classifier(self.backbone(x)).astype(jnp.float32), x.shape[1:3])
