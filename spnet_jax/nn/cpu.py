"""Convolution for CPUs, where XLA's matrix product is fast and its convolution gradients are not.

Each pixel's neighbours in its row are spread along the channels, one product applies every row of
the kernel, and the results are collected down the columns. For a 3×3 kernel that copies the map
three times, where a full patch matrix would take nine. Nothing here reaches a GPU or TPU program.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint

from spnet_jax.nn.arrays import Array

Convolution = Callable[[Array, Array], Array]
_HEIGHT, _WIDTH = 1, 2


def convolution(native: Convolution, stride: int, dilation: int, custom_gradients: bool) -> Convolution:
    """A function equal to `native`, built from matrix products where they are faster."""

    def forward(x: Array, kernel: Array) -> Array:
        kh, kw, c_in, c_out = kernel.shape
        # The copies pay off only with bfloat16 products, and with enough channels to sum over.
        if x.dtype != jnp.bfloat16 or stride > 1 or kw * c_in < 32 * kh:
            return native(x, kernel)
        matrix = kernel.transpose(1, 2, 0, 3).reshape(kw * c_in, kh * c_out)
        return _collect(_product(_spread(x, _WIDTH, kw, dilation), matrix), _HEIGHT, kh, dilation).astype(x.dtype)

    def backward(saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
        x, kernel = saved
        kh, kw, c_in, c_out = kernel.shape
        if stride > 1:
            patches, unpatch = jax.vjp(lambda x: _patches(x, kh, kw, dilation, stride), x)
            (dx,) = unpatch(_product(grad, _transposed(kernel)).astype(x.dtype))
            return dx, _sum_over_pixels(patches, grad).reshape(kernel.shape)
        # The same steps in reverse, which reverses the order of the taps.
        columns = _spread(grad, _HEIGHT, kh, dilation)
        matrix = kernel[::-1, ::-1].transpose(0, 3, 1, 2).reshape(kh * c_out, kw * c_in)
        dx = _collect(_product(columns, matrix), _WIDTH, kw, dilation)
        dmatrix = _sum_over_pixels(_spread(x, _WIDTH, kw, dilation), columns)
        dkernel = dmatrix.reshape(kw, c_in, kh, c_out).transpose(2, 0, 1, 3)[::-1]
        return dx.astype(x.dtype), dkernel

    if not custom_gradients:
        return forward
    with_gradients = jax.custom_vjp(forward)
    with_gradients.defvjp(lambda x, kernel: (forward(x, kernel), (x, kernel)), backward)
    return with_gradients


def _shifted(x: Array, axis: int, tap: int, taps: int, dilation: int) -> Array:
    """What each pixel reads under one tap of the kernel, with zeros past the edges."""
    offset = (tap - taps // 2) * dilation
    padding = [(-offset, offset, 0) if i == axis else (0, 0, 0) for i in range(x.ndim)]
    return jax.lax.pad(x, jnp.zeros((), x.dtype), padding)


def _spread(x: Array, axis: int, taps: int, dilation: int) -> Array:
    """(n, h, w, c) → (n, h, w, taps · c)"""
    if taps == 1:
        return x

    def copy(x: Array) -> Array:
        return jnp.concatenate([_shifted(x, axis, tap, taps, dilation) for tap in range(taps)], -1)

    # As integers, because XLA would copy bfloat16 by way of float32.
    copy_bits = jax.custom_jvp(lambda x: copy(x.view(f"uint{8 * x.dtype.itemsize}")).view(x.dtype))
    copy_bits.defjvps(lambda tangent, *_: copy(tangent))
    return copy_bits(x)


def _collect(x: Array, axis: int, taps: int, dilation: int) -> Array:
    """(n, h, w, taps · c) → (n, h, w, c)"""
    parts = [_shifted(part, axis, tap, taps, dilation) for tap, part in enumerate(jnp.split(x, taps, -1))]
    return sum(parts[1:], parts[0])


def _patches(x: Array, kh: int, kw: int, dilation: int, stride: int) -> Array:
    """The full patch matrix, for the few strided layers."""
    rows = jnp.concatenate([_shifted(x, _WIDTH, tap, kw, dilation)[:, :, ::stride] for tap in range(kw)], -1)
    return jnp.concatenate([_shifted(rows, _HEIGHT, tap, kh, dilation)[:, ::stride] for tap in range(kh)], -1)


def _sum_over_pixels(a: Array, b: Array) -> Array:
    """(..., i) and (..., j) → (i, j). One of them has to be transposed, so it is the narrower."""
    if a.shape[-1] > b.shape[-1]:
        return _transposed(_sum_over_pixels(b, a))
    return _product(_transposed(a), b).astype(a.dtype)


def _transposed(x: Array) -> Array:
    """(..., c) → (c, rest), in memory too: XLA would fold it into a slower product."""
    return with_layout_constraint(x.reshape(-1, x.shape[-1]).T, Layout(major_to_minor=(0, 1)))


def _product(a: Array, b: Array) -> Array:
    rows = jnp.dot(a.reshape(-1, a.shape[-1]), b.reshape(-1, b.shape[-1]), preferred_element_type=jnp.float32)
    return rows.reshape(*a.shape[:-1], b.shape[-1])
