"""Opening the run that a command names, with its overrides."""

from collections.abc import Sequence
from typing import Any

from spnet_jax import parallel
from spnet_jax.config import Config, override
from spnet_jax.config.loading import cluster_settings
from spnet_jax.errors import UserError
from spnet_jax.runs import Which, open_snapshot, restore_model
from spnet_jax.snapshot import Info

_CHANGEABLE = ("eval", "data", "cluster", "precision")


def open_run(
    run_dir: str, checkpoint: Which, overrides: Sequence[str] = (), *, join: bool = False
) -> tuple[Any, Config, Info]:
    """The model, its config after the overrides, and what was stored with it."""
    cluster = cluster_settings(overrides)  # never the stored ones: they are those of training's process 0
    if join:
        parallel.join_cluster(cluster)
    snapshot = open_snapshot(run_dir, checkpoint)
    stored = snapshot.info.config
    config = override(stored.model_copy(update={"cluster": cluster}), *overrides)
    if fixed := [name for name, value in config if name not in _CHANGEABLE and value != getattr(stored, name)]:
        raise UserError(f"A trained run's {fixed[0]} cannot be overridden. Only {', '.join(_CHANGEABLE)} can.")
    return restore_model(snapshot, config), config, snapshot.info
