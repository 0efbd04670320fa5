"""DPN's refiner on the logits of another model. Here those are the labels under heavy noise."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import spnet_jax

labels = jax.random.randint(jax.random.key(0), (4, 3, 3), 0, 3).repeat(12, 1).repeat(12, 2)
colors = jnp.eye(3)[labels]  # RGB in [0, 1]
logits = 1.5 * jax.nn.one_hot(labels, 3) + jax.random.normal(jax.random.key(1), (*labels.shape, 3))

refiner = spnet_jax.Refiner(3, window=8, rngs=nnx.Rngs(0))
optimizer = nnx.Optimizer(refiner, optax.adam(0.05), wrt=nnx.Param)


@nnx.jit
def step(refiner, optimizer):
    def loss_of(refiner):
        refined = refiner(logits, colors)
        return optax.softmax_cross_entropy_with_integer_labels(refined, labels).mean()

    loss, grads = nnx.value_and_grad(loss_of)(refiner)
    optimizer.update(refiner, grads)
    return loss


losses = [float(step(refiner, optimizer)) for _ in range(60)]
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
