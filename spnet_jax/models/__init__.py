"""Backbones, heads and whole models."""

from spnet_jax.models.dpn import DPN
from spnet_jax.models.factory import create_model
from spnet_jax.models.heads import MixedPoolingHead, PyramidHead
from spnet_jax.models.inputs import normalize
from spnet_jax.models.resnet import DilatedResNet
from spnet_jax.models.spnet import SPNet
from spnet_jax.models.vgg import DilatedVGG

__all__ = [
    "DPN",
    "DilatedResNet",
    "DilatedVGG",
    "MixedPoolingHead",
    "PyramidHead",
    "SPNet",
    "create_model",
    "normalize",
]
