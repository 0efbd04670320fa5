"""A sequence of layers that can trade time for memory in the backward pass."""

from flax import nnx

from spnet_jax.nn.arrays import Array


class Chain(nnx.Sequential):
    """Layers in a row. With `remat`, only their inputs are kept, and the rest is computed again."""

    remat: bool

    def __init__(self, *layers: nnx.Module) -> None:
        super().__init__(*layers)
        self.remat = False

    def __call__(self, x: Array) -> Array:
        for layer in self.layers:
            x = nnx.remat(lambda layer, x: layer(x))(layer, x) if self.remat else layer(x)
        return x
