"""Convolution for CPUs, where XLA's matrix product is fast and its convolutions are not.

3×3 layers use Winograd's F(2×2, 3×3) (Lavin and Gray, 2016), which takes 16 products for a tile of four
pixels instead of 36. The others multiply a matrix of patches. Nothing here reaches a GPU or TPU program.
"""

import math
import operator
from collections.abc import Callable
from functools import reduce
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Layout, with_layout_constraint

from spnet_jax.nn.arrays import Array

Convolution = Callable[[Array, Array], Array]
Shape = tuple[int, ...]
_WIDE = 32  # with fewer channels, the copies cost more than the products save
_MANY = 512  # with fewer pixels, so does turning the kernel into terms
_MOST_BYTES = 2**31  # of copies in a layer's forward pass

# Along an axis, a tile is two pixels a dilation apart. Each of its four terms adds two pixels, given as
# (steps from the tile's first pixel, sign). These are the rows of the paper's Bᵀ and of its A.
_INPUT_TERMS = np.array([[(-1, 1), (1, -1)], [(0, 1), (1, 1)], [(1, 1), (0, -1)], [(0, 1), (2, -1)]])
_OUTPUT_TERMS = np.array([[(0, 1), (0, 0)], [(0, 1), (1, 1)], [(0, 1), (1, -1)], [(1, -1), (1, 0)]])
# The paper's G, for both axes at once: from 9 taps to 16 terms.
_KERNEL_TERMS = np.kron(*[np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]], np.float32) / 2] * 2)


def convolve(native: Convolution, stride: int, dilation: int, custom_gradients: bool, x: Array, kernel: Array) -> Array:
    """`native(x, kernel)`, from matrix products where they are faster."""
    if not _suits(x, kernel):
        return native(x, kernel)
    (kh, kw, c_in, c_out), pixels = kernel.shape, math.prod(x.shape[:3])
    in_tiles = (kh, kw, stride) == (3, 3, 1) and min(c_in, c_out) >= _WIDE and pixels >= _MANY
    copied = 4 * (c_in * x.dtype.itemsize + c_out * 4) if in_tiles else kh * kw * c_in * x.dtype.itemsize  # a pixel

    def forward(x: Array, kernel: Array) -> Array:
        slow_patches = c_in < _WIDE or (stride > 1 and kh * kw > 1)
        uncached = in_tiles and c_in <= 2 * _WIDE and pixels > 2**15  # few products for each term, and from memory
        if slow_patches or uncached or copied * pixels > _MOST_BYTES:
            return native(x, kernel)
        if in_tiles:
            return _from_terms(_to_terms(x, _INPUT_TERMS, dilation), kernel, x.shape, dilation)
        patches = _to_patches(x, kh, kw, stride, dilation)
        return _product(_rows(patches), _rows(kernel)).astype(x.dtype).reshape(*patches.shape[:3], c_out)

    def backward(saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
        dx, dkernel = (
            _tile_gradients(*saved, grad, dilation) if in_tiles else _patch_gradients(*saved, grad, stride, dilation)
        )
        return dx.astype(grad.dtype), dkernel.astype(grad.dtype).reshape(kh, kw, c_in, c_out)

    if custom_gradients:
        with_vjp = jax.custom_vjp(forward)
        with_vjp.defvjp(lambda x, kernel: (forward(x, kernel), (x, kernel)), backward)
        return with_vjp(x, kernel)
    with_jvp = jax.custom_jvp(forward)  # or its gathers would turn into slow scatters
    with_jvp.defjvps(lambda dx, _, x, kernel: native(dx, kernel), lambda dkernel, _, x, kernel: native(x, dkernel))
    return with_jvp(x, kernel)


def gram_matrix(x: Array) -> Array:
    """(n, h, w, c) → (c, c), summed over the pixels."""
    return _sum_over_rows(_rows(x), _rows(x))


def _suits(x: Array, kernel: Array) -> bool:
    """The gathers need known sizes, a centre tap, and the whole batch on one device."""
    mesh = jax.typeof(x).sharding.mesh
    return (
        x.dtype in (jnp.bfloat16, jnp.float32)
        and all(isinstance(size, int) and size > 0 for size in (*x.shape, *kernel.shape))
        and kernel.shape[0] % 2 == kernel.shape[1] % 2 == 1
        and not mesh.explicit_axes
        and all(mesh.shape[axis] == 1 for axis in mesh.auto_axes)
    )


def _to_terms(x: Array, terms: np.ndarray, dilation: int) -> Array:
    """(n, h, w, c) → (16, tiles, c)"""
    n, h, w, c = x.shape
    a, b, image, top, left = np.ix_(range(4), range(4), range(n), _tiles(h, dilation), _tiles(w, dilation))
    # XLA stores a padded x, where it would compute a bare one again for each term.
    framed, parts = _copy(lambda x: jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), x), []
    for (down, row_sign), (across, column_sign) in product(terms.transpose(1, 2, 0), repeat=2):
        pixel = image, 1 + top + down[a] * dilation, 1 + left + across[b] * dilation
        parts.append(_gather(framed, pixel, row_sign[a], column_sign[b]))
    return reduce(operator.add, parts).astype(x.dtype).reshape(16, -1, c)


def _from_terms(terms: Array, kernel: Array, shape: Shape, dilation: int) -> Array:
    """(16, tiles, c_in) → (n, h, w, c_out). A tile's first pixel is terms 0 + 1 + 2, and its second 1 − 2 − 3."""
    n, h, w, _ = shape
    matrices = (_KERNEL_TERMS.astype(kernel.dtype) @ kernel.reshape(9, -1)).reshape(16, *kernel.shape[2:])
    products = _product(terms, matrices).reshape(4, 4, n, len(_tiles(h, dilation)), len(_tiles(w, dilation)), -1)
    image, *pixel = np.ix_(range(n), range(h), range(w))
    tile = [i // (2 * dilation) * dilation + i % dilation for i in pixel]
    lower, right = (i // dilation % 2 for i in pixel)
    parts = [
        _gather(products, (lower + a, right + b, image, *tile), (-1) ** (lower * (a > 0)), (-1) ** (right * (b > 0)))
        for a, b in np.ndindex(3, 3)
    ]
    return reduce(operator.add, parts).astype(terms.dtype).reshape(n, h, w, -1)


def _tile_gradients(x: Array, kernel: Array, grad: Array, dilation: int) -> tuple[Array, Array]:
    """x's is a convolution of `grad` with the kernel turned round, and the kernel's uses the same terms."""
    terms = _to_terms(grad, _INPUT_TERMS, dilation)
    dx = _from_terms(terms, _transposed(kernel[::-1, ::-1]), x.shape, dilation)
    dmatrices = _sum_over_rows(_to_terms(x, _OUTPUT_TERMS, dilation), terms)
    return dx, jnp.tensordot(_KERNEL_TERMS.T[::-1], dmatrices, 1)


def _tiles(length: int, dilation: int) -> list[int]:
    """Their first pixels."""
    return [i for i in range(length) if i // dilation % 2 == 0]


def _to_patches(x: Array, kh: int, kw: int, stride: int, dilation: int) -> Array:
    """(n, h, w, c) → (n, new_h, new_w, kh · kw · c)"""

    def spread(x: Array) -> Array:
        for axis, taps in ((2, kw), (1, kh)):
            offsets = [dilation * (tap - taps // 2) for tap in range(taps)]
            shifts = [[(-offset, offset, 0) if i == axis else (0, 0, 0) for i in range(4)] for offset in offsets]
            shifted = [jax.lax.pad(x, x.dtype.type(0), shift) for shift in shifts]
            x = jnp.concatenate([jax.lax.slice_in_dim(part, 0, None, stride, axis) for part in shifted], -1)
        return x

    return _copy(spread, x) if kh * kw > 1 else x[:, ::stride, ::stride]


def _from_patches(patches: Array, shape: Shape, stride: int, dilation: int) -> Array:
    """(n, new_h, new_w, kh, kw, c) → (n, h, w, c), each pixel the sum of its places in the patches."""
    kh, kw = patches.shape[3:5]
    if kh == kw == stride == 1:
        return patches.reshape(shape)
    image, row, column = np.ix_(*map(range, shape[:3]))
    parts = []
    for a, b in np.ndindex(kh, kw):
        i, j = row - (a - kh // 2) * dilation, column - (b - kw // 2) * dilation
        parts.append(_gather(patches, (image, i // stride, j // stride, a, b), i % stride == 0, j % stride == 0))
    return reduce(operator.add, parts).reshape(shape)


def _patch_gradients(x: Array, kernel: Array, grad: Array, stride: int, dilation: int) -> tuple[Array, Array]:
    """At stride 1, `grad` takes the kernel's rows, last first, and x its columns: kh + kw copies, not kh · kw."""
    kh, kw, c_in, c_out = kernel.shape
    rows = kh if stride == 1 else 1
    patches = _to_patches(x, kh // rows, kw, stride, dilation)
    grads = _stored(_rows(_to_patches(grad, rows, 1, 1, dilation)))
    dpatches = _product(grads, _rows(_transposed(kernel.reshape(rows, -1, c_out)[::-1])))
    dkernel = _sum_over_rows(_rows(patches), grads).reshape(-1, rows, c_out).swapaxes(0, 1)[::-1]
    return _from_patches(dpatches.reshape(*patches.shape[:3], -1, kw, c_in), x.shape, stride, dilation), dkernel


def _gather(x: Array, index: tuple[Any, ...], *factors: np.ndarray) -> Array:
    """`x[index]` times the factors, as float32 rows, and zero outside x. XLA adds several of these in one pass."""
    flat = jnp.int32(0)  # the small index arrays are broadcast in that pass too
    for axis, (i, length) in enumerate(zip(index, x.shape[:-1], strict=True)):
        flat += np.clip(i, 0, length - 1) * math.prod(x.shape[axis + 1 : -1])
        if not np.all(inside := (i >= 0) & (i < length)):
            factors += (inside,)
    weight = math.prod((np.asarray(factor, np.float32) for factor in factors), start=jnp.ones(flat.shape, "float32"))
    rows = jnp.asarray(_rows(x)).at[flat.ravel()].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return rows * weight.reshape(-1, 1)


def _copy(rearrange: Callable[[Array], Array], x: Array) -> Array:
    """`rearrange(x)`, on bfloat16's bits: XLA would copy its values by way of float32."""
    on_bits = jax.custom_jvp(lambda x: rearrange(x.view("uint16")).view(x.dtype))
    on_bits.defjvps(lambda tangent, *_: rearrange(tangent))
    return on_bits(x) if x.dtype == jnp.bfloat16 else rearrange(x)


def _sum_over_rows(a: Array, b: Array) -> Array:
    """(..., rows, i) and (..., rows, j) → (..., i, j). One of them has to be transposed, so it is the narrower."""
    return _transposed(_sum_over_rows(b, a)) if a.shape[-1] > b.shape[-1] else _product(_transposed(a), b)


def _transposed(x: Array) -> Array:
    return _stored(_stored(x).mT)


def _stored(x: Array) -> Array:
    """In memory, row by row: XLA would fold a change of layout into its neighbours, and slow them severalfold.

    For the custom gradients only, since `jax.export` refuses it.
    """
    return with_layout_constraint(x, Layout(major_to_minor=tuple(range(x.ndim))))


def _rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def _product(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, preferred_element_type=jnp.float32)
