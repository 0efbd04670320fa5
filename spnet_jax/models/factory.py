"""Models by name."""

import os
from collections.abc import Mapping
from typing import Any, Literal, get_args

from flax import nnx
from jax.typing import DTypeLike

from spnet_jax.errors import UserError
from spnet_jax.models.dpn import DPN
from spnet_jax.models.resnet import DilatedResNet
from spnet_jax.models.spnet import SPNet
from spnet_jax.models.vgg import DilatedVGG
from spnet_jax.nn import Refiner
from spnet_jax.nn.arrays import AxisName
from spnet_jax.torch_weights import load_imagenet_weights

ModelName = Literal["spnet18", "spnet34", "spnet50", "spnet101", "dpn"]


def create_model(
    name: str,
    num_classes: int,
    *,
    rngs: nnx.Rngs,
    pretrained: str | os.PathLike[str] | None = None,
    dtype: DTypeLike = "float32",
    axis_name: AxisName = None,
    refiner: Mapping[str, Any] | None = None,
    **options: Any,
) -> SPNet | DPN:
    """A model as its authors describe it, in training mode.

    Args:
        pretrained: ImageNet weights for the backbone, as a hub name or a file.
        dtype: What the model computes in. Weights and statistics are always float32.
        axis_name: A mapped axis that batch statistics cover in training.
        refiner: Arguments for `nn.Refiner`. They add one to an SPNet, and adjust DPN's own.
        options: Arguments for `DilatedResNet` and `SPNet`, or for `DilatedVGG`.
    """
    if name not in get_args(ModelName):
        raise UserError(f"There is no model '{name}'. Choose from {', '.join(get_args(ModelName))}.")
    if name == "dpn":
        unary = DilatedVGG(num_classes, dtype=dtype, rngs=rngs, **options)
        if pretrained is not None:
            load_imagenet_weights(unary.backbone, pretrained)
        return DPN(unary, Refiner(num_classes, dtype=dtype, rngs=rngs, **refiner or {}), sigmoid=True)

    head = {key: options.pop(key) for key in ("head", "mpms", "branches", "decoder") if key in options}
    backbone = DilatedResNet(int(name.removeprefix("spnet")), dtype=dtype, rngs=rngs, **options)
    if pretrained is not None:
        load_imagenet_weights(backbone, pretrained)
        backbone.offset_neutral_gates()
    model = SPNet(backbone, num_classes, neutral_start=backbone.neutral_start, axis_name=axis_name, rngs=rngs, **head)
    if refiner is None:
        return model
    return DPN(model, Refiner(num_classes, dtype=dtype, rngs=rngs, **refiner))
