"""Batch norm with PyTorch's running statistics, shared between devices."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Float

from spnet_jax.nn.arrays import Array, AxisName


class BatchNorm(nnx.BatchNorm):
    """Unlike Flax's, it keeps the unbiased variance, and in float32 whatever the input's type."""

    def __init__(self, channels: int, *, zero_scale: bool = False, rngs: nnx.Rngs) -> None:
        scale_init = nnx.initializers.zeros if zero_scale else nnx.initializers.ones
        super().__init__(channels, momentum=0.9, epsilon=1e-5, scale_init=scale_init, rngs=rngs)

    def __call__(self, x: Float[Array, "n h w c"]) -> Float[Array, "n h w c"]:  # type: ignore[override]
        return normalize_together([self], [x])[0]

    def track(self, moments: Float[Array, "2 c"], count: int) -> tuple[Array, Array]:
        """The batch's mean and variance, which also go into the running statistics."""
        mean, variance = moments[0], jnp.maximum(moments[1] - moments[0] ** 2, 0)
        unbiased = variance * (count / max(count - 1, 1))
        for running, new in ((self.mean, mean), (self.var, unbiased)):
            running[...] += (1 - self.momentum) * (jax.lax.stop_gradient(new) - running[...])
        return mean, variance

    def standardize(self, x: Array, mean: Array, variance: Array) -> Array:
        assert self.scale is not None and self.bias is not None
        gain = self.scale[...] * jax.lax.rsqrt(variance + self.epsilon)
        return _scale_and_shift(x, gain, self.bias[...] - mean * gain)


def normalize_together(norms: list[BatchNorm], maps: list[Array]) -> list[Array]:
    """Each map through its own norm, with one exchange between devices for all of them."""
    pairs = list(zip(norms, maps, strict=True))
    moments = {i: _moments(x) for i, (norm, x) in enumerate(pairs) if not norm.use_running_average}
    devices = 1
    if moments and (axis_name := norms[0].axis_name) is not None:
        devices = jax.lax.axis_size(axis_name)
        joined = jax.lax.pmean(jnp.concatenate(list(moments.values()), axis=1), axis_name)
        parts = jax.lax.split(joined, [part.shape[1] for part in moments.values()], axis=1)
        moments = dict(zip(moments, parts, strict=True))
    return [
        norm.standardize(x, *norm.track(moments[i], devices * math.prod(x.shape[:-1])))
        if i in moments
        else norm.standardize(x, norm.mean[...], norm.var[...])
        for i, (norm, x) in enumerate(pairs)
    ]


def share_statistics(module: nnx.Module, axis_name: AxisName) -> None:
    """In training, let `module` treat the batches along a mapped axis as one."""
    if axis_name is not None:
        module.set_attributes(axis_name=axis_name, raise_if_not_found=False)


# Both are checkpointed, so that the backward pass keeps x and not a float32 copy of it.
@jax.checkpoint
def _moments(x: Array) -> Array:
    rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
    return jnp.stack([rows.mean(0), jnp.square(rows).mean(0)])


@jax.checkpoint
def _scale_and_shift(x: Array, gain: Array, shift: Array) -> Array:
    rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
    return (rows * gain + shift).astype(x.dtype).reshape(x.shape)
