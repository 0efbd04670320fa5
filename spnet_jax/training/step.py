"""One training step, compiled once for all devices."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh

from spnet_jax.config import Config
from spnet_jax.data.dataset import Batch
from spnet_jax.models import DPN, normalize
from spnet_jax.models.dpn import unary_of
from spnet_jax.nn import ChannelDropout
from spnet_jax.nn.arrays import Array, sum_joined
from spnet_jax.nn.norm import averaged_parameters
from spnet_jax.parallel import AXES, GROUP, MEMBER, SPLIT, WHOLE, compiler_options
from spnet_jax.training.loss import cross_entropy_sum, pixel_weights, soft_iou_loss
from spnet_jax.training.optimizer import make_optimizer
from spnet_jax.training.plan import Phase
from spnet_jax.training.state import TrainState, trained_names
from spnet_jax.weights import Weights, bind, names_of, weights_of


def make_step(
    skeleton: nnx.Module, config: Config, phase: Phase, class_weights: np.ndarray, mesh: Mesh
) -> jax.stages.Wrapped:
    """(state, batch) → (state, metrics). The step gives its state's buffers to the next state."""
    settings, trained = config.train, trained_names(skeleton, phase)
    optimizer, skeleton = make_optimizer(settings, phase), _in_training_mode(skeleton, config, phase)
    averaged = names_of(averaged_parameters(skeleton), skeleton)

    def local_loss(params: Weights, others: Weights, batch: Batch, key: jax.Array, total: jax.Array) -> Any:
        """This device's part of the global batch's loss, so that the parts' gradients add up."""
        model = bind(skeleton, {**others, **params}, key)
        _part_foreign_dropout(model)
        weights = pixel_weights(batch.labels, class_weights)
        logits = _logits(model, batch, phase)
        main, *auxiliary = (cross_entropy_sum(x, batch.labels, weights) / total for x in logits)
        losses: dict[str, Any] = {"loss": main + settings.aux_weight * sum(auxiliary), "main_loss": main}
        losses |= {"aux_loss": sum(auxiliary)} if auxiliary else {}
        if settings.iou_weight:  # every device and micro-batch has a whole one, so each adds only its share
            share = 1 / (mesh.size * settings.accumulate)
            losses["iou_loss"] = share * soft_iou_loss(logits[0], batch.labels, weights, AXES)
            losses["loss"] += settings.iou_weight * losses["iou_loss"]
        return losses["loss"], (losses, {name: w for name, w in weights_of(model).items() if name in others})

    def step(state: TrainState, batch: Batch) -> tuple[TrainState, dict[str, jax.Array]]:
        params = {name: state.weights[name] for name in trained}
        others = {name: w for name, w in state.weights.items() if name not in params}
        total = jax.lax.psum(pixel_weights(batch.labels, class_weights).sum(), AXES)
        total = jnp.where(total > 0, total, 1)
        key = jax.random.fold_in(jax.random.key(config.seed), state.step)

        def gradients(others: Weights, batch: Batch, key: jax.Array) -> Any:
            grads, (losses, others) = jax.grad(local_loss, has_aux=True)(params, others, batch, key, total)
            return others, (grads, losses)

        others, (grads, metrics) = _accumulate(gradients, others, batch, key, settings.accumulate)
        metrics = jax.lax.psum(metrics, AXES)
        grads = _sum_over_devices(grads, averaged, mesh)
        metrics["grad_norm"] = _norm(grads)
        if mesh.shape[GROUP] > 1:  # each group has seen other batches; a weight that none changed stays exact
            others = {n: state.weights[n] + jax.lax.pmean(w - state.weights[n], GROUP) for n, w in others.items()}

        updates, optimizer_state = optimizer.update(grads, state.optimizer, params)
        weights = {**others, **optax.apply_updates(params, updates)}
        # Early on, the average forgets faster, so that it is not held back by the initial weights.
        decay = jnp.minimum(settings.average_decay or 0, (1 + state.step) / (10 + state.step))
        average = {name: old + (1 - decay) * (weights[name] - old) for name, old in state.average.items()}

        healthy = jnp.isfinite(metrics["loss"] + metrics["grad_norm"]) | (state.diverged_at > 0)
        diverged_at = jnp.where(healthy, state.diverged_at, state.step + 1)
        return TrainState(weights, average, optimizer_state, state.step + 1, diverged_at), metrics

    # With check_vma off, nothing is summed across devices but what is written above.
    mapped = jax.shard_map(step, mesh=mesh, in_specs=(WHOLE, SPLIT), out_specs=WHOLE, check_vma=False)
    return jax.jit(mapped, donate_argnums=0, compiler_options=compiler_options(mesh, config.deterministic))


def _in_training_mode(skeleton: nnx.Module, config: Config, phase: Phase) -> nnx.Module:
    model = nnx.clone(skeleton)
    model.train()
    model.set_attributes(custom_gradients=True, remat=config.train.remat, raise_if_not_found=False)
    model.set_attributes(ChannelDropout, axis_name=AXES, raise_if_not_found=False)
    frozen = config.train.batch_norm == "frozen"
    model.set_attributes(nnx.BatchNorm, axis_name=MEMBER, use_running_average=frozen, raise_if_not_found=False)
    if not phase.trains("unary."):
        unary_of(model).eval()
    return model


def _part_foreign_dropout(model: nnx.Module) -> None:
    """Ours draws for each example. Flax's, in a user's model, would repeat its mask on every device."""
    for _, module in nnx.iter_modules(model):
        if type(module) is nnx.Dropout and module.rngs is not None:
            module.rngs.key[...] = jax.random.fold_in(module.rngs.key[...], jax.lax.axis_index(AXES))


def _logits(model: Any, batch: Batch, phase: Phase) -> list[Array]:
    images = normalize(batch.images)
    if isinstance(model, DPN):
        return model.training_logits(images, batch.flow, phase.stage)
    return model.training_logits(images) if hasattr(model, "training_logits") else [model(images)]


def _accumulate(function: Callable[..., Any], carry: Any, batch: Batch, key: jax.Array, count: int) -> Any:
    """Threads `carry` through `count` micro-batches and adds up the results."""
    if count == 1:
        return function(carry, batch, key)

    def add(running: Any, inputs: Any) -> Any:
        carry, result = function(running[0], *inputs)
        return (carry, optax.tree.add(running[1], result)), None

    # Micro-batch k is every count-th example, which is the same set on any number of devices.
    micro = jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), batch)
    shapes = jax.eval_shape(function, carry, jax.tree.map(lambda x: x[0], micro), key)[1]
    return jax.lax.scan(add, (carry, optax.tree.zeros_like(shapes)), (micro, jax.random.split(key, count)))[0]


def _sum_over_devices(grads: Weights, averaged: set[str], mesh: Mesh) -> Weights:
    """In a few long vectors: one for each shape of kernel, and one for all the small parameters.

    The `averaged` gradients are already the same on all members of a group.
    """
    summed = {}
    vectors: dict[Any, dict[str, jax.Array]] = defaultdict(dict)
    for name, grad in grads.items():
        axes: tuple[str, ...] = AXES
        if name in averaged:
            grad, axes = grad * mesh.shape[MEMBER], (GROUP,)
        if all(mesh.shape[axis] == 1 for axis in axes):
            summed[name] = grad
        else:
            vectors[axes, grad.shape if grad.ndim > 1 else None][name] = grad
    for (axes, _), parts in vectors.items():
        summed |= sum_joined(parts, axes)
    return summed


def _norm(grads: Weights) -> jax.Array:
    """By way of each row's sum, which the optimiser's kernels make in passing. A whole sum would add one for each."""
    rows = [jnp.square(grad).sum(-1 if grad.ndim else None).ravel() for grad in grads.values()]
    return jnp.sqrt(jax.lax.optimization_barrier(jnp.concatenate(rows)).sum())
