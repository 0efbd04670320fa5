"""The same module in a Linen model, through Flax's bridge."""

import flax.linen as nn
import jax
import optax
from flax import nnx

import spnet_jax


def strip_pooling(channels, train, *, rngs):
    module = spnet_jax.StripPoolingModule(channels, rngs=rngs)
    module.train() if train else module.eval()
    return module


class Net(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        x = nn.relu(nn.Conv(16, (3, 3))(images))
        x = nnx.bridge.to_linen(strip_pooling, 16, train, name="spm")(x)
        return nn.Conv(2, (1, 1))(x)


images = jax.random.normal(jax.random.key(0), (16, 16, 24, 3))
labels = (images[..., 0].mean(2, keepdims=True) > 0).repeat(24, axis=2).astype(int)
model, optimizer = Net(), optax.adam(0.02)


@jax.jit
def step(variables, optimizer_state):
    def loss_of(params):
        logits, updated = model.apply({**variables, "params": params}, images, train=True, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), updated

    (loss, updated), grads = jax.value_and_grad(loss_of, has_aux=True)(variables["params"])
    updates, optimizer_state = optimizer.update(grads, optimizer_state)
    params = optax.apply_updates(variables["params"], updates)
    return {**variables, **updated, "params": params}, optimizer_state, loss


variables = model.init(jax.random.key(1), images, train=False)
optimizer_state, losses = optimizer.init(variables["params"]), []
for _ in range(100):
    variables, optimizer_state, loss = step(variables, optimizer_state)
    losses.append(float(loss))

# Evaluation uses the batch statistics that training has gathered.
accuracy = (model.apply(variables, images, train=False).argmax(-1) == labels).mean()
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}, accuracy {accuracy:.2f}")
