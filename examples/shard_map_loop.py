"""Your own training loop over all devices, with batch statistics shared between them."""

from functools import partial

import jax
import optax
from flax import nnx
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import spnet_jax

model = spnet_jax.MixedPoolingModule(16, axis_name="batch", rngs=nnx.Rngs(0))
graph, params, statistics = nnx.split(model, nnx.Param, ...)
optimizer, mesh = optax.adam(0.02), Mesh(jax.devices(), ("batch",))


@jax.jit
@partial(jax.shard_map, mesh=mesh, in_specs=(P(), P("batch"), P("batch")), out_specs=P())
def step(state, inputs, targets):
    params, statistics, optimizer_state = state

    def loss_of(params):
        model = nnx.merge(graph, params, statistics, copy=True)
        # Average the loss and not the gradients: shard_map sums those across devices by itself.
        loss = jax.lax.pmean(optax.squared_error(model(inputs), targets).mean(), "batch")
        return loss, nnx.state(model, nnx.BatchStat)

    (loss, updated), grads = jax.value_and_grad(loss_of, has_aux=True)(params)
    updates, optimizer_state = optimizer.update(grads, optimizer_state)
    return (optax.apply_updates(params, updates), updated, optimizer_state), loss


inputs = jax.random.uniform(jax.random.key(0), (2 * mesh.size, 12, 12, 16))
targets = inputs + inputs.mean(2, keepdims=True)
state, losses = (jax.device_put((params, statistics, optimizer.init(params)), jax.NamedSharding(mesh, P())), [])
for _ in range(40):
    state, loss = step(state, inputs, targets)
    losses.append(float(loss))
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
