"""Convolution with PyTorch's padding, alone and followed by batch norm."""

from functools import partial
from typing import Any

import jax
from flax import nnx
from jaxtyping import Float

from spnet_jax.nn import cpu
from spnet_jax.nn.arrays import Array, precision_of
from spnet_jax.nn.norm import BatchNorm, normalize_together

_PYTORCH_INIT = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


def conv2d(
    x: Float[Array, "n h w c_in"],
    kernel: Float[Array, "kh kw c_in c_out"],
    stride: int = 1,
    dilation: int = 1,
    custom_gradients: bool = False,
) -> Float[Array, "n new_h new_w c_out"]:
    """Pads `dilation · (k − 1) / 2` zeros on both sides, which is not XLA's SAME at stride 2.

    `custom_gradients` makes the backward pass faster on a CPU, and rules out `jax.jvp`.
    """
    native = partial(
        jax.lax.conv_general_dilated,
        window_strides=(stride, stride),
        padding=[(dilation * (k // 2),) * 2 for k in kernel.shape[:2]],
        rhs_dilation=(dilation, dilation),
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        precision=precision_of(x),
    )
    on_cpu = partial(cpu.convolve, native, stride, dilation, custom_gradients)
    return jax.lax.platform_dependent(x, kernel.astype(x.dtype), cpu=on_cpu, default=native)


# Layers of the same shape are then traced and lowered once.
_shared_conv2d = jax.jit(conv2d, static_argnums=(2, 3, 4))


class Conv(nnx.Module):
    def __init__(
        self,
        c_in: int,
        c_out: int,
        size: int | tuple[int, int],
        *,
        stride: int = 1,
        dilation: int = 1,
        bias: bool = False,
        init: nnx.Initializer = _PYTORCH_INIT,
        rngs: nnx.Rngs,
    ) -> None:
        height, width = (size, size) if isinstance(size, int) else size
        self.kernel = nnx.Param(init(rngs.params(), (height, width, c_in, c_out), "float32"))
        self.bias = nnx.Param(jax.numpy.zeros(c_out, "float32")) if bias else None
        self.stride, self.dilation = stride, dilation
        self.custom_gradients = False  # the trainer turns them on

    def __call__(self, x: Float[Array, "n h w c_in"]) -> Float[Array, "n new_h new_w c_out"]:
        y = _shared_conv2d(x, self.kernel[...], self.stride, self.dilation, self.custom_gradients)
        return y if self.bias is None else (y + self.bias[...]).astype(y.dtype)


class ConvNorm(nnx.Module):
    """A convolution without bias, then batch norm. `geometry` is its stride and dilation."""

    def __init__(
        self,
        c_in: int,
        c_out: int,
        size: int | tuple[int, int],
        *,
        zero_scale: bool = False,
        rngs: nnx.Rngs,
        **geometry: Any,
    ) -> None:
        self.conv = Conv(c_in, c_out, size, rngs=rngs, **geometry)
        self.norm = BatchNorm(c_out, zero_scale=zero_scale, rngs=rngs)

    def __call__(self, x: Float[Array, "n h w c_in"]) -> Float[Array, "n new_h new_w c_out"]:
        return self.norm(self.conv(x))


def side_by_side(*branches: tuple[ConvNorm, Array]) -> list[Array]:
    """`[layer(x) for layer, x in branches]`, at the cost of one collective instead of several."""
    norms = [layer.norm for layer, _ in branches]
    return normalize_together(norms, [layer.conv(x) for layer, x in branches])
