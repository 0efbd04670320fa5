"""The exported modules, alone and under JAX's transformations."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import spnet_jax
from spnet_jax.models import DilatedVGG
from tests.support import noise, randomize, relative_error


class LastStage(nnx.Module):
    def __init__(self, **options):
        self.backbone = spnet_jax.DilatedResNet(18, width=2, placement="last_stage", **options)

    def __call__(self, x):
        return self.backbone(x)[-1]


# How to build each, and the channels of its input.
MODULES = {
    "spm": (lambda **options: spnet_jax.StripPoolingModule(64, **options), 64),
    "mpm": (lambda **options: spnet_jax.MixedPoolingModule(128, **options), 128),
    "resnet": (LastStage, 3),
    "spnet": (lambda **options: spnet_jax.create_model("spnet18", 4, width=2, mpms=1, placement="none", **options), 3),
    "dpn": (
        lambda **options: spnet_jax.create_model("dpn", 4, width=2, fc_width=4, refiner={"window": 4}, **options),
        3,
    ),
}
every_module = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in ("spm", "mpm") else [pytest.mark.slow]) for name in MODULES]
)


def pure(name, train=False, **options):
    """x → (the output, the batch statistics), and an input."""
    build, channels = MODULES[name]
    module = randomize(build(rngs=nnx.Rngs(0), **options))
    module.train() if train else module.eval()

    def apply(x):
        copy = nnx.clone(module)
        return copy(x), nnx.state(copy, nnx.BatchStat)

    return apply, noise(4, 17, 27, channels)


@every_module
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.1)])
def test_transformations(name, dtype, tolerance):
    apply, x = pure(name, dtype=dtype)

    def f(x):
        return apply(x)[0].astype("float32")

    @jax.jit
    def everything(x):
        pairs = x.reshape(2, 2, *x.shape[1:])
        y, tangent = jax.jvp(f, (x,), (x,))
        gradient = jax.grad(lambda x: jnp.vdot(jax.checkpoint(f)(x), tangent))(x)
        return y, jax.vmap(f)(pairs), jax.lax.map(f, pairs), jnp.vdot(tangent, tangent), jnp.vdot(gradient, x)

    y, mapped, scanned, forward, backward = everything(x)
    assert (
        relative_error(mapped.reshape(y.shape), y) < tolerance
        and relative_error(scanned.reshape(y.shape), y) < tolerance
    )
    assert relative_error(backward, forward) < tolerance


@every_module
def test_pmap_and_shard_map_equal_one_device(name):
    (alone, x), (shared, _) = pure(name, train=True), pure(name, train=True, axis_name="batch")
    mesh = jax.sharding.Mesh(jax.devices()[:4], ("batch",))
    expected = jax.jit(alone)(x)
    sharded = jax.jit(jax.shard_map(shared, mesh=mesh, in_specs=P("batch"), out_specs=(P("batch"), P())))(x)
    y, statistics = jax.pmap(shared, "batch", out_axes=(0, None))(x[:, None])
    for result in (sharded, (y[:, 0], statistics)):
        for ours, theirs in zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True):
            assert relative_error(ours, theirs) < 1e-3


@every_module
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch_stays_sharded_and_equals_one_device(name, kind):
    apply, x = pure(name, train=True)
    split = NamedSharding(jax.make_mesh((4,), ("batch",), (kind,), devices=jax.devices()[:4]), P("batch"))
    y = jax.jit(apply)(jax.device_put(x, split))[0]
    assert y.sharding.is_equivalent_to(split, y.ndim)
    assert relative_error(np.asarray(y), jax.jit(apply)(x)[0]) < 1e-3


@pytest.mark.parametrize("name", ["spm", "mpm", "spnet"])
@pytest.mark.parametrize("size", [(1, 1), (1, 9)])
def test_tiny_inputs(name, size):
    apply, x = pure(name, train=True, dtype="bfloat16")
    gradient = jax.jit(jax.grad(lambda x: apply(x)[0].astype("float32").sum()))(x[:1, : size[0], : size[1]])
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("name", MODULES)
def test_a_wrong_shape_names_the_right_one(name):
    build, channels = MODULES[name]
    for shape in ((2, channels, 17, 27), (17, 27, channels)):
        with pytest.raises(ValueError, match=rf"\(batch, height, width, {channels}\)"):
            jax.eval_shape(lambda x: build(rngs=nnx.Rngs(0))(x), noise(*shape))


def test_vgg_needs_eight_pixels():
    with pytest.raises(ValueError, match="8×8"):
        jax.eval_shape(lambda x: DilatedVGG(2, rngs=nnx.Rngs(0))(x), noise(1, 7, 30, 3))


def test_using_the_modules_loads_nothing_heavy_and_changes_no_setting():
    script = """
import sys, spnet_jax, spnet_jax.cli
assert "jax" not in sys.modules
import flax.nnx, jax
settings = dict(jax.config.values)
spnet_jax.StripPoolingModule(4, rngs=flax.nnx.Rngs(0))(jax.numpy.ones((1, 2, 2, 4)))
spnet_jax.create_model, spnet_jax.nn.triple_penalty, spnet_jax.Predictor, spnet_jax.load_model
assert not {"grain", "tensorflow_datasets", "cv2", "torch"} & set(sys.modules)
assert all(jax.config.values[key] == value for key, value in settings.items())
"""
    subprocess.run([sys.executable, "-c", script], check=True)
