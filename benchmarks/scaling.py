"""The training step's memory, and an estimate of its speed on a pod: `python -m benchmarks.scaling`.

Nothing is run. The figures come from the lowered program and from XLA's analysis of it.
"""

import math
from unittest import mock

import jax
import numpy as np
from flax import nnx

import spnet_jax
from spnet_jax import parallel
from spnet_jax.data.pipeline import Batch
from spnet_jax.nn import Conv
from spnet_jax.runs import build_model
from spnet_jax.training.plan import Phase
from spnet_jax.training.state import first_state
from spnet_jax.training.step import make_step
from spnet_jax.weights import weights_of

# A TPU v4 chip's published peaks, and our assumptions about how much of them a step reaches.
FLOPS, MEMORY_BANDWIDTH, LINK_BANDWIDTH = 0.4 * 275e12, 0.7 * 1200e9, 100e9
HOP_SECONDS, COLLECTIVE_SECONDS = 1e-6, 10e-6


def traced_step(name, classes, *overrides):
    config, phase = spnet_jax.load_config(name, *overrides), Phase("joint", 0, 1000)
    model = nnx.eval_shape(lambda: build_model(config, classes))
    state = jax.eval_shape(lambda weights: first_state(model, config, phase, weights), weights_of(model))
    shape = config.train.batch_size, config.train.crop_size, config.train.crop_size
    batch = Batch(jax.ShapeDtypeStruct((*shape, 3), np.uint8), jax.ShapeDtypeStruct(shape, np.uint16))
    step = make_step(model, config, phase, np.ones(classes, np.float32), parallel.make_mesh(jax.devices()[:1]))
    return step.trace(state, batch), state


def print_estimate(images_a_chip):
    traced, state = traced_step("ade20k/spnet101", 150, f"train.batch_size={images_a_chip}")
    program = traced.lower(lowering_platforms=("tpu",)).as_text()
    flops, traffic = convolution_costs(images_a_chip)
    gradients = jax.tree.leaves(state.optimizer)
    gradient_bytes = 4 * sum(x.size for x in gradients)
    exchanges = program.count("stablehlo.all_reduce") - len(gradients) - 3  # all but the sums at the step's two ends
    alone = flops / FLOPS + traffic / MEMORY_BANDWIDTH
    print(f"\n{images_a_chip} images a chip: {flops / 1e12:.2f} TFLOP, {traffic / 1e9:.1f} GB of traffic, ", end="")
    print(f"{exchanges} batch-norm exchanges, {gradient_bytes / 1e6:.0f} MB of gradients, {alone * 1e3:.0f} ms alone")
    for chips in (8, 32, 64, 256):
        latency = COLLECTIVE_SECONDS + HOP_SECONDS * 2 * 3 * (chips ** (1 / 3) - 1)  # a ring on each axis of a torus
        step = alone + (exchanges + 2) * latency + 2 * gradient_bytes * (1 - 1 / chips) / LINK_BANDWIDTH
        print(f"{chips:4} chips: {chips * images_a_chip / step:7.0f} images/s, {alone / step:.0%} of linear")


def convolution_costs(images):
    """Operations and bytes for the step: three products for each convolution, and a dozen passes over its output."""
    config, flops, outputs, call = spnet_jax.load_config("ade20k/spnet101"), [], [], Conv.__call__

    def counted(conv, x):
        y = call(conv, x)
        flops.append(2 * math.prod(y.shape[:3]) * math.prod(conv.kernel.shape))
        outputs.append(y.size * y.dtype.itemsize)
        return y

    with mock.patch.object(Conv, "__call__", counted):
        jax.eval_shape(lambda x: build_model(config, 150).training_logits(x), np.zeros((images, 480, 480, 3), "f"))
    return 3 * sum(flops), 12 * sum(outputs)


def main():
    for name, classes, *overrides in (
        ("ade20k/spnet50", 150),
        ("cityscapes/spnet101", 19),
        ("cityscapes/spnet101", 19, "train.remat=true"),
    ):
        memory = traced_step(name, classes, *overrides)[0].lower().compile().memory_analysis()
        total = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
        print(name, *overrides, f"on {jax.default_backend()}: {(total - memory.alias_size_in_bytes) / 1e9:.1f} GB")
    for images_a_chip in (1, 4):
        print_estimate(images_a_chip)


if __name__ == "__main__":
    main()
