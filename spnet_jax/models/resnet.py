"""Dilated ResNets with a gate, usually an SPM, in some of their blocks."""

from collections.abc import Callable
from functools import partial
from typing import Literal

from flax import nnx
from jax.typing import DTypeLike

from spnet_jax.nn import ConvNorm, SqueezeExcite, StripPoolingModule
from spnet_jax.nn.activation import relu
from spnet_jax.nn.arrays import Array, AxisName, feature_map
from spnet_jax.nn.chain import Chain
from spnet_jax.nn.conv import side_by_side
from spnet_jax.nn.max_pooling import max_pool
from spnet_jax.nn.norm import share_statistics

Stem = Literal["deep", "plain"]
Gate = Literal["strip", "squeeze_excite"]
# The paper's "L" is each stage's last block, and its "A" is every block of the last stage.
Placement = Literal["none", "last_blocks", "last_stage", "both", "everywhere"]

_BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}
_GATES: dict[str, Callable[..., nnx.Module]] = {"strip": StripPoolingModule, "squeeze_excite": SqueezeExcite}


class ResidualBlock(nnx.Module):
    """A basic block (3×3, 3×3) or a bottleneck (1×1, 3×3, 1×1), gated before its last convolution."""

    def __init__(
        self,
        c_in: int,
        width: int,
        *,
        bottleneck: bool,
        stride: int,
        dilations: tuple[int, int],
        gate: nnx.Module | None,
        rngs: nnx.Rngs,
    ) -> None:
        conv = partial(ConvNorm, rngs=rngs)
        self.channels = 4 * width if bottleneck else width
        first = [conv(c_in, width, 1, relu=True)] if bottleneck else []
        spatial = conv(width if bottleneck else c_in, width, 3, relu=True, stride=stride, dilation=dilations[0])
        last = conv(width, self.channels, 1) if bottleneck else conv(width, width, 3, dilation=dilations[1])
        self.convs = nnx.List([*first, spatial, last])
        self.gate = gate
        reshapes = stride > 1 or c_in != self.channels
        self.shortcut = conv(c_in, self.channels, 1, stride=stride) if reshapes else None

    def __call__(self, x: Array) -> Array:
        *inner, last = self.convs
        y = x
        for conv in inner:
            y = conv(y)
        if self.gate is not None:
            y = self.gate(y)
        if self.shortcut is None:
            return relu(last(y) + x)
        y, x = side_by_side((last, y), (self.shortcut, x))
        return relu(y + x)


class DilatedResNet(nnx.Module):
    """Normalised NHWC images in, the four stages' maps out. `widths` gives their channels.

    The stem defaults to that of the usual weights: deep for ResNet-50 and -101, else plain.
    """

    def __init__(
        self,
        depth: int = 50,
        *,
        stem: Stem | None = None,
        width: int = 64,
        output_stride: int = 8,
        gate: Gate = "strip",
        placement: Placement = "both",
        neutral_start: bool = True,
        dtype: DTypeLike | None = None,
        axis_name: AxisName = None,
        rngs: nnx.Rngs,
    ) -> None:
        if depth not in _BLOCKS or output_stride not in (8, 16, 32):
            raise ValueError(f"Expected a depth in {tuple(_BLOCKS)} and an output stride of 8, 16 or 32.")
        self.dtype, self.neutral_start, bottleneck = dtype, neutral_start, depth >= 50
        conv = partial(ConvNorm, relu=True, rngs=rngs)
        if {"deep": True, "plain": False, None: bottleneck}[stem]:
            layers = [conv(3, width, 3, stride=2), conv(width, width, 3), conv(width, 2 * width, 3)]
        else:
            layers = [conv(3, width, 7, stride=2)]
        self.stem = nnx.List(layers)

        stages, channels = [], layers[-1].norm.num_features
        for stage, count in enumerate(_BLOCKS[depth]):
            blocks = []
            for index in range(count):
                inner, gated = width << stage, _has_gate(placement, index == count - 1, stage == 3)
                block = ResidualBlock(
                    channels,
                    inner,
                    bottleneck=bottleneck,
                    stride=2 if index == 0 and stage > 0 and 4 << stage <= output_stride else 1,
                    dilations=_dilations(stage, index, output_stride, bottleneck),
                    gate=_GATES[gate](inner, neutral_start=neutral_start, rngs=rngs) if gated else None,
                    rngs=rngs,
                )
                blocks.append(block)
                channels = block.channels
            stages.append(Chain(*blocks))
        self.stages = nnx.List(stages)
        self.widths = tuple(channels >> shift for shift in (3, 2, 1, 0))
        share_statistics(self, axis_name)

    def __call__(self, images: Array) -> list[Array]:
        x: Array = feature_map(images, 3, self.dtype)
        for conv in self.stem:
            x = conv(x)
        x = max_pool(x, 3)
        maps = []
        for stage in self.stages:
            x = stage(x)
            maps.append(x)
        return maps

    def offset_neutral_gates(self) -> None:
        """A neutral gate halves its input: double the next kernel, to keep pretrained features."""
        for _, block in nnx.iter_modules(self):
            if self.neutral_start and isinstance(block, ResidualBlock) and block.gate is not None:
                block.convs[-1].conv.kernel[...] *= 2


def _has_gate(placement: Placement, last_block: bool, last_stage: bool) -> bool:
    return {
        "none": False,
        "last_blocks": last_block,
        "last_stage": last_stage,
        "both": last_block or last_stage,
        "everywhere": True,
    }[placement]


def _dilations(stage: int, index: int, output_stride: int, bottleneck: bool) -> tuple[int, int]:
    """For a block's first 3×3 convolution, and for its second if it has one."""
    dilation = max((4 << stage) // output_stride, 1)  # makes up for the strides left out so far
    if bottleneck and stage == 3 and dilation > 1:
        return dilation << index, 1
    return (max(dilation // 2, 1) if index == 0 else dilation), dilation
