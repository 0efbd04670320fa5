"""DPN's pairwise layers against its unary network and the direct sum: `python -m benchmarks.dpn`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import spnet_jax
from benchmarks.timing import median_seconds, report
from spnet_jax.runtime import keep_freed_memory

SIDE, CLASSES = 512, 21


def direct_sum(probs, colors, color_weight, position_weight, window=50):
    """One pass over the image for each of the window's offsets."""
    padding = [(0, 0), *[(window // 2, window - 1 - window // 2)] * 2, (0, 0)]
    padded = [jnp.pad(x, padding) for x in (probs, colors)]

    def add(index, total):
        dy, dx = index // window, index % window
        p, c = (jax.lax.dynamic_slice(x, (0, dy, dx, 0), (1, SIDE, SIDE, x.shape[-1])) for x in padded)
        position = ((dy - window // 2) ** 2 + (dx - window // 2) ** 2) / window**2
        return total + (color_weight * jnp.square(colors - c).sum(-1, keepdims=True) + position_weight * position) * p

    return probs * jax.lax.fori_loop(0, window**2, add, jnp.zeros_like(probs)) / window**2


def timed_module(module, *inputs):
    graph, state = nnx.split(module)
    return median_seconds(jax.jit(lambda state, *x: nnx.merge(graph, state)(*x)), state, *inputs)


def main():
    keep_freed_memory()
    random = np.random.default_rng(0)
    colors, logits = (jnp.asarray(random.random((1, SIDE, SIDE, c), np.float32)) for c in (3, CLASSES))
    for dtype in ("bfloat16", "float32"):
        model = spnet_jax.create_model("dpn", CLASSES, dtype=dtype, rngs=nnx.Rngs(0))
        unary, pairwise = timed_module(model.unary, colors), timed_module(model.refiner, logits, colors)
        report(f"b1-b11, {dtype}", unary)
        report(f"b12-b15, {dtype}: {pairwise / unary:.0%} of that", pairwise)

    inputs = jax.nn.softmax(logits), colors, 1.0, -2.0
    ours, direct = jax.jit(spnet_jax.nn.triple_penalty), jax.jit(direct_sum)
    expected = direct(*inputs)
    assert jnp.abs(ours(*inputs) - expected).max() < 1e-4 * jnp.abs(expected).max()
    slow = median_seconds(direct, *inputs, rounds=1)
    report("b12 as a direct sum", slow)
    for window in (10, 50, 200):
        compiled = jax.jit(partial(spnet_jax.nn.triple_penalty, window=window)).lower(*inputs).compile()
        seconds = median_seconds(compiled, *inputs)
        ratio = f": {slow / seconds:.0f} times as fast" * (window == 50)
        report(f"b12, window {window}{ratio}", seconds, compiled.memory_analysis().temp_size_in_bytes / 1e9)


if __name__ == "__main__":
    main()
