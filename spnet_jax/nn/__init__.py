"""Layers. Feature maps are NHWC, weights are float32, and a layer computes in its input's type."""

from spnet_jax.nn.conv import Conv, ConvNorm, conv2d
from spnet_jax.nn.decoder import Decoder
from spnet_jax.nn.dropout import ChannelDropout
from spnet_jax.nn.label_context import LabelContext, block_minimum
from spnet_jax.nn.mixed_pooling import MixedPoolingModule
from spnet_jax.nn.norm import BatchNorm
from spnet_jax.nn.pyramid_pooling import PyramidPooling
from spnet_jax.nn.refiner import Refiner, combine
from spnet_jax.nn.resample import adaptive_pool, upsample
from spnet_jax.nn.squeeze_excite import SqueezeExcite
from spnet_jax.nn.strip_pooling import StripPoolingModule, strip_pool
from spnet_jax.nn.triple import TriplePenalty, triple_penalty, video_triple_penalty

__all__ = [
    "BatchNorm",
    "ChannelDropout",
    "Conv",
    "ConvNorm",
    "Decoder",
    "LabelContext",
    "MixedPoolingModule",
    "PyramidPooling",
    "Refiner",
    "SqueezeExcite",
    "StripPoolingModule",
    "TriplePenalty",
    "adaptive_pool",
    "block_minimum",
    "combine",
    "conv2d",
    "strip_pool",
    "triple_penalty",
    "upsample",
    "video_triple_penalty",
]
