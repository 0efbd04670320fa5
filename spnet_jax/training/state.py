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
        parts = jax.device_get([self.weights, self.average, _by_name(self.optimizer)])
        return Snapshot(info, *jax.tree.map(lambda x: x if x.flags.owndata else np.array(x), parts))


def restore_optimizer(fresh: Any, stored: Weights) -> Any:
    return jax.tree.unflatten(jax.tree.structure(fresh), [stored[name] for name in _by_name(fresh)])


def _by_name(optimizer: Any) -> dict[str, Any]:
    """Such as `mu.head.reduce.conv.kernel`. Places in optax's chains stay out of the stored names."""
    return {
        jax.tree_util.keystr(
            tuple(key for key in path if not isinstance(key, jax.tree_util.SequenceKey)),
            simple=True,
            separator=".",
        ): leaf
        for path, leaf in jax.tree.leaves_with_path(optimizer)
    }
