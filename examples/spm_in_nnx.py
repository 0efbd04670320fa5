"""A strip pooling module inside your own NNX model."""

import jax
import optax
from flax import nnx

import spnet_jax


class Net(nnx.Module):
    def __init__(self, rngs):
        self.features = nnx.Conv(3, 16, (3, 3), rngs=rngs)
        self.spm = spnet_jax.StripPoolingModule(16, rngs=rngs)
        self.classifier = nnx.Conv(16, 2, (1, 1), rngs=rngs)

    def __call__(self, images):
        return self.classifier(self.spm(nnx.relu(self.features(images))))


@nnx.jit
def step(model, optimizer, images, labels):
    def loss_of(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()

    loss, grads = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, grads)
    return loss


# A task that needs a whole row's context: is the row's mean red above zero?
images = jax.random.normal(jax.random.key(0), (16, 16, 24, 3))
labels = (images[..., 0].mean(2, keepdims=True) > 0).repeat(24, axis=2).astype(int)

model = Net(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adam(0.02), wrt=nnx.Param)
losses = [float(step(model, optimizer, images, labels)) for _ in range(100)]
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
