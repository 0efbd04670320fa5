"""The Predictor's compiled functions."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from spnet_jax.evaluation.geometry import Taps
from spnet_jax.models import normalize
from spnet_jax.parallel import SPLIT, WHOLE


@lru_cache(maxsize=4)  # so that each validation of a run finds its function compiled
def window_function(graph: nnx.GraphDef[Any], structure: Any, flip: bool, mesh: Mesh) -> Callable[..., Any]:
    """(the model's arrays, RGB windows, flow or None) → probabilities, one array for each window a device has."""

    def probabilities(arrays: list[jax.Array], rgb: jax.Array, flow: jax.Array | None) -> list[jax.Array]:
        model = nnx.merge(graph, jax.tree.unflatten(structure, arrays))
        images = normalize(rgb)
        if flip:
            images = jnp.concatenate([images, jnp.flip(images, -2)])
        if flip and flow is not None:  # in the mirror, motion along x changes sign
            flow = jnp.concatenate([flow, jnp.flip(flow, -2) * jnp.array([-1, 1])])
        logits = model(images) if flow is None else model(images, flow)
        probs = jax.nn.softmax(logits.astype(jnp.float32))
        if flip:
            probs = (probs[: len(rgb)] + jnp.flip(probs[len(rgb) :], -2)) / 2
        return jnp.split(probs, len(rgb))

    return jax.jit(
        jax.shard_map(probabilities, mesh=mesh, in_specs=(WHOLE, SPLIT, SPLIT), out_specs=SPLIT, check_vma=False)
    )


@partial(jax.jit, donate_argnums=0)
def add_window(tile: jax.Array | None, probs: jax.Array, rows: Taps, columns: Taps) -> jax.Array:
    """Adds a window's share to a tile of the result, or starts the tile."""

    def resample(x: jax.Array, taps: Taps) -> jax.Array:
        low, high = (x.at[index].get(mode="promise_in_bounds") for index in taps.pixel)
        return low * taps.weight[0, :, None, None] + high * taps.weight[1, :, None, None]

    share = resample(resample(probs[0], rows).swapaxes(0, 1), columns).swapaxes(0, 1)
    return share if tile is None else tile + share


@jax.jit
def most_likely(tile: jax.Array) -> jax.Array:
    return jnp.argmax(tile, -1).astype(jnp.uint16)
