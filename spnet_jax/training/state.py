"""Everything that changes in a step, on the devices and in a checkpoint."""

from typing import Any, NamedTuple

import jax
import numpy as np

from spnet_jax.snapshot import Info, Snapshot
from spnet_jax.weights import Weights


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


def restore_optimizer(fresh: Any, stored: Weights) -> Any:
    return jax.tree.map_with_path(lambda path, _: stored[_name(path)], fresh)


def _name(path: tuple[Any, ...]) -> str:
    """Such as `mu.head.reduce.conv.kernel`, or `count`, on which all of optax's counters agree.

    Places in optax's chains stay out of the stored names.
    """
    named = tuple(key for key in path if not isinstance(key, jax.tree_util.SequenceKey))
    return jax.tree_util.keystr(named, simple=True, separator=".")
