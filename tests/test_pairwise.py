"""DPN's b12–b15 against direct sums."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy.special import softmax

from spnet_jax import nn
from tests.support import noise, randomize, relative_error


def inputs(*shape, classes=3):
    return softmax(2 * noise(*shape, classes), -1), np.random.default_rng(1).random((*shape, 3), np.float32)


def direct_sum(probs, colors, color_weight, position_weight, window):
    """Over all pairs of pixels (j, z)."""
    n, h, w, _ = probs.shape
    places = np.indices((h, w)).reshape(2, -1).T
    offset = places[None] - places[:, None]
    inside = ((offset >= -(window // 2)) & (offset <= window - 1 - window // 2)).all(-1)
    p, c = probs.reshape(n, h * w, -1), colors.reshape(n, h * w, 3)
    distance = color_weight * ((c[:, :, None] - c[:, None]) ** 2).sum(-1) + position_weight * (
        (offset / window) ** 2
    ).sum(-1)
    return (p * jnp.matmul(distance * inside, p, precision="highest") / window**2).reshape(probs.shape)


@pytest.mark.parametrize(
    ("size", "window", "weights"),
    [
        ((9, 11), 4, (1.0, 2.0)),
        ((9, 11), 5, (-3.0, 0.5)),
        ((7, 6), 50, (2.0, -9.0)),
        ((3, 300), 50, (-1.0, -1.0)),
        ((140, 2), 2, (1.0, 1.0)),
    ],
)
def test_triple_penalty_and_its_gradients(size, window, weights):
    probs, colors = inputs(2, *size)

    def with_gradients(function):
        y, backward = jax.vjp(lambda *x: function(*x, window), probs, colors, *weights)
        return y, *backward(noise(*y.shape, seed=3))

    results = (jax.jit(with_gradients, static_argnums=0)(f) for f in (nn.triple_penalty, direct_sum))
    for ours, expected in zip(*results, strict=True):
        assert relative_error(ours, expected) < 1e-4


def test_triple_penalty_is_float32_for_bfloat16_inputs():
    probs, colors = (jnp.asarray(x, "bfloat16") for x in inputs(1, 9, 9))
    expected = direct_sum(probs.astype("float32"), colors.astype("float32"), 1.0, 1.0, 6)
    assert relative_error(nn.triple_penalty(probs, colors, 1.0, 1.0, 6), expected) < 1e-4


def carried(flow, t, step, y, x):
    """Where pixel (y, x) of frame t lies in frame t + step."""
    dx, dy = flow[0, t, int(step > 0), y, x] if step else (0, 0)
    return int(np.clip(np.rint(y + dy), 0, flow.shape[3] - 1)), int(np.clip(np.rint(x + dx), 0, flow.shape[4] - 1))


@pytest.mark.parametrize("window", [3, 4])
def test_video_triple_penalty(window):
    (probs, colors), flow = inputs(1, 3, 5, 6), 2 * noise(1, 3, 2, 5, 6, 2)
    expected, offsets = np.zeros(probs.shape), range(-(window // 2), window - window // 2)
    for (t, y, x), step, dy, dx in itertools.product(np.ndindex(3, 5, 6), (-1, 0, 1), offsets, offsets):
        cy, cx = carried(flow, t, step, y, x)
        if 0 <= t + step < 3 and 0 <= cy + dy < 5 and 0 <= cx + dx < 6:
            z = (0, t + step, cy + dy, cx + dx)
            distance = 2 * ((colors[0, t, y, x] - colors[z]) ** 2).sum() - 3 * (
                (dy**2 + dx**2) / window**2 + (step / 3) ** 2
            )
            expected[0, t, y, x] += probs[0, t, y, x] * distance * probs[z] / (3 * window**2)
    actual = jax.jit(nn.video_triple_penalty, static_argnums=5)(probs, colors, flow, 2.0, -3.0, window)
    assert relative_error(actual, expected) < 1e-4


def numpy_b13_b14(refiner, maps):
    patches = np.lib.stride_tricks.sliding_window_view(np.pad(maps, [(0, 0), (4, 4), (4, 4), (0, 0)]), (9, 9), (1, 2))
    conv = refiner.context.conv
    mixed = np.einsum("nhwcij,ijco->nhwo", patches, np.asarray(conv.kernel[...])) + np.asarray(conv.bias[...])
    return np.stack([mixed[..., 5 * v : 5 * v + 5].min(-1) for v in range(3)], -1)


@pytest.mark.parametrize("iterations", [1, 2])
def test_refiner_equals_numpy(iterations):
    unary, colors = inputs(2, 8, 9)
    refiner = randomize(nn.Refiner(3, window=4, iterations=iterations, rngs=nnx.Rngs(0)))
    b12, probs = refiner.triple, unary
    for _ in range(iterations):
        penalty = (
            b12.scale[...] * direct_sum(probs, colors, b12.color_weight[...], b12.position_weight[...], 4)
            + b12.bias[...]
        )
        b14 = numpy_b13_b14(refiner, penalty)
        probs = softmax(np.log(unary) - b14, -1)
    assert relative_error(jax.nn.softmax(nnx.jit(lambda m: m(jnp.log(unary) + 7, colors))(refiner)), probs) < 1e-5
    assert relative_error(nn.combine(unary, b14), probs) < 1e-5


def test_video_context_reads_the_other_frames_along_the_flow():
    (probs, colors), flow = inputs(1, 3, 5, 6), 2 * noise(1, 3, 2, 5, 6, 2)
    refiner = randomize(nn.Refiner(3, window=4, video=True, rngs=nnx.Rngs(0)))
    b12, maps = np.asarray(nnx.jit(lambda m: m.triple(probs, colors, flow))(refiner)), np.zeros((3, 5, 6, 3, 3))
    for (t, y, x), step in itertools.product(np.ndindex(3, 5, 6), (-1, 0, 1)):
        if 0 <= t + step < 3:
            maps[t, y, x, step + 1] = b12[0, t + step, *carried(flow, t, step, y, x)]
    expected = np.log(probs) - numpy_b13_b14(refiner, maps.reshape(3, 5, 6, 9))
    assert relative_error(nnx.jit(lambda m: m(jnp.log(probs), colors, flow))(refiner), expected) < 1e-5


def test_no_stage_starts_worse_than_the_last():
    probs, colors = inputs(1, 12, 12)
    refiner, log_probs = nn.Refiner(3, window=6, rngs=nnx.Rngs(0)), np.log(probs)
    refine = nnx.jit(lambda m, context: m.refine(log_probs, colors, with_context=context), static_argnums=1)
    np.testing.assert_allclose(refine(refiner, True), log_probs, atol=1e-6)
    refiner.triple.color_weight[...] = 10.0
    assert relative_error(refine(refiner, True) - log_probs, refine(refiner, False) - log_probs) < 0.03
    assert len(np.unique(refiner.context.conv.kernel[0, 0, 0, :5])) == 5


def test_stride_approximates_the_full_size_penalty_on_smooth_maps():
    probs, colors = (nn.upsample(x, (41, 47)) for x in inputs(1, 3, 3))
    penalties = []
    for stride in (1, 2):
        refiner = nn.Refiner(3, window=18, stride=stride, rngs=nnx.Rngs(0))
        refiner.triple.position_weight[...] = 5.0
        penalties.append(nnx.jit(lambda m: m(jnp.log(probs), colors) - jnp.log(probs))(refiner))
    assert np.abs(penalties[1] - penalties[0]).mean() < 0.08 * np.abs(penalties[0]).mean()


def test_certain_probabilities_stay_finite():
    probs, colors = np.eye(3, dtype=np.float32)[np.arange(36).reshape(1, 6, 6) % 3], inputs(1, 6, 6)[1]
    refiner = randomize(nn.Refiner(3, window=4, iterations=2, rngs=nnx.Rngs(0)))

    def total(refiner, probs):
        refined = refiner(1e4 * probs, colors)
        return (
            jax.nn.log_softmax(refined)[..., 0].sum() + nn.combine(probs, refiner.triple(probs, colors))[..., 0].sum()
        )

    results = nnx.jit(nnx.value_and_grad(total, argnums=(0, 1)))(refiner, jnp.asarray(probs))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(results))
