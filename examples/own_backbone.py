"""Our heads on your backbone, trained by our trainer."""

from flax import nnx

import spnet_jax


class Backbone(nnx.Module):
    widths = (16, 32)  # the channels of the maps that it returns

    def __init__(self, rngs):
        self.first = nnx.Conv(3, 16, (3, 3), strides=2, rngs=rngs)
        self.second = nnx.Conv(16, 32, (3, 3), strides=2, rngs=rngs)

    def __call__(self, images):
        middle = nnx.relu(self.first(images))
        return [middle, nnx.relu(self.second(middle))]


rngs = nnx.Rngs(0)
model = spnet_jax.SPNet(Backbone(rngs), num_classes=5, mpms=1, rngs=rngs)
config = spnet_jax.load_config("quickstart", "run_dir=runs/own", "train.steps=60", "train.crop_size=64")
spnet_jax.train(config, model)
trained = spnet_jax.load_model("runs/own", model=model)
