"""Everything that changes in a step, on the devices and in a checkpoint."""

from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from spnet_jax.config import Config
from spnet_jax.snapshot import Info, Snapshot
from spnet_jax.training.optimizer import make_optimizer
from spnet_jax.training.plan import Phase
from spnet_jax.weights import Weights, variables_of, weights_of


class TrainState(NamedTuple):
    weights: dict[str, Any]
    average: dict[str, Any]  # empty unless the run keeps averaged weights
    optimizer: Any
    step: Any  # steps done
    diverged_at: Any  # the first step whose loss or gradient was not finite, or 0

    def to_snapshot(self, info: Info) -> Snapshot:
        """A copy on the host, since the next step reuses the devices' buffers."""
        optimizer = {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(self.optimizer)}
        parts = jax.device_get([self.weights, self.average, optimizer])
        return Snapshot(info, *jax.tree.map(lambda x: x if x.flags.owndata else np.array(x), parts))


def trained_names(skeleton: nnx.Module, phase: Phase) -> list[str]:
    return [name for name, v in variables_of(skeleton).items() if isinstance(v, nnx.Param) and phase.trains(name)]


def fresh_optimizer(skeleton: nnx.Module, config: Config, phase: Phase) -> Any:
    """The optimiser's state at the start of a phase: zeros, on the host."""
    weights = weights_of(skeleton)
    params = {name: weights[name] for name in trained_names(skeleton, phase)}
    shapes = jax.eval_shape(make_optimizer(config.train, phase).init, params)
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)


def first_state(skeleton: nnx.Module, config: Config, phase: Phase, weights: Weights) -> TrainState:
    """With copies of the weights, because the step takes over its state's buffers."""
    average = dict(weights) if config.train.average_decay else {}
    own, own_average = jax.tree.map(lambda x: x.copy(), (dict(weights), average))
    return TrainState(own, own_average, fresh_optimizer(skeleton, config, phase), np.int32(0), np.int32(0))


def restore_optimizer(fresh: Any, stored: Weights) -> Any:
    return jax.tree.map_with_path(lambda path, _: stored[_name(path)], fresh)


def _name(path: tuple[Any, ...]) -> str:
    """Such as `mu.head.reduce.conv.kernel`, or `count`, on which all of optax's counters agree.

    Places in optax's chains stay out of the stored names.
    """
    named = tuple(key for key in path if not isinstance(key, jax.tree_util.SequenceKey))
    return jax.tree_util.keystr(named, simple=True, separator=".")
