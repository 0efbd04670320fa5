"""All that a trainer writes in its run's folder. Only the leading host has a Recorder."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from spnet_jax.checkpoints import Checkpoints
from spnet_jax.config import Config, to_yaml
from spnet_jax.errors import UserError
from spnet_jax.files import absolute, write_whole
from spnet_jax.history import FILE_NAME, best_step
from spnet_jax.snapshot import Snapshot
from spnet_jax.training.log import MetricsLog

_HEADER = b"# The resolved config of this run, written by spnet-jax.\n"


def write_config(config: Config) -> None:
    path = absolute(config.run_dir) / "config.yaml"
    if path.exists() and not path.read_bytes().startswith(_HEADER):
        raise UserError(f"{path} was not written by a run, and would be overwritten. Choose another run_dir.")
    run_dir = path.parent
    if not path.exists() and any((run_dir / name).exists() for name in ("checkpoints", FILE_NAME)):
        raise UserError(
            f"{run_dir} has checkpoints or metrics but no config.yaml, so they may be another tool's. "
            "Choose another run_dir."
        )
    write_whole(path, _HEADER + to_yaml(config).encode())


def diverged(step: int) -> UserError:
    return UserError(
        f"Training diverged at step {step}: the loss, a gradient or a weight is not finite. No checkpoint holds it. "
        "Start a new run_dir with a lower train.learning_rate or more train.warmup_steps; "
        "model.init_from can start it from this run's last checkpoint."
    )


class Recorder:
    def __init__(self, config: Config, step: int, confirm_ownership: Callable[[], None]) -> None:
        write_config(config)
        self._checkpoints, self._confirm = Checkpoints(config.run_dir), confirm_ownership
        self._checkpoints.set_aside_after(step)
        self.log = MetricsLog(absolute(config.run_dir), step)
        self._thread = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None

    def save(self, snapshot: Snapshot) -> None:
        """Writes in the background, once the save before has ended and the log is stored."""
        self.wait()
        self._confirm()
        self.log.publish()
        self._saving = self._thread.submit(self._write, snapshot, dict(self.log.scores))

    def poll(self) -> None:
        """Raises if a save has failed."""
        if self._saving and self._saving.done():
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def close(self) -> None:
        try:
            self.wait()
            self._confirm()
            self.log.publish()
        finally:
            self._thread.shutdown()
            self.log.close()

    def _write(self, snapshot: Snapshot, scores: dict[int, float]) -> None:
        if not all(np.isfinite(array).all() for array in snapshot.weights.values()):
            raise diverged(snapshot.info.step)
        self._checkpoints.save(snapshot)
        best = best_step(scores, self._checkpoints.steps())
        self._checkpoints.prune(keep=[] if best is None else [best])
