"""The mesh, placing arrays on it, and several hosts."""

import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from spnet_jax.config import ClusterConfig
from spnet_jax.errors import UserError

# Batch norm covers the members of a group, and a batch is split over both axes.
GROUP, MEMBER = AXES = ("group", "member")
SPLIT, WHOLE = PartitionSpec(AXES), PartitionSpec()


def cluster_arguments(config: ClusterConfig, environment: Mapping[str, str]) -> dict[str, Any] | None:
    """For `jax.distributed.initialize`, or None on one host, where its detection would probe the cloud."""
    if config.coordinator:
        local = config.coordinator.startswith(("127.", "localhost:"))
        return {
            "coordinator_address": config.coordinator,
            "coordinator_bind_address": config.coordinator if local else None,
            "num_processes": config.processes,
            "process_id": config.process_id,
            "cluster_detection_method": "deactivate",
        }
    if not config.detect:
        return None
    if int(environment.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        # JAX gives task n of a node its GPU n. A task that is alone there, or sees one GPU, takes what it sees.
        gpus = [name for name in environment.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
        alone = environment["SLURM_STEP_NUM_TASKS"] == environment.get("SLURM_STEP_NUM_NODES")
        own = {"local_device_ids": list(range(len(gpus)))} if len(gpus) == 1 or (gpus and alone) else {}
        return {"cluster_detection_method": "slurm", **own}
    if "," in environment.get("TPU_WORKER_HOSTNAMES", "") + environment.get("TPU_PROCESS_ADDRESSES", ""):
        return {}
    return None


def join_cluster(config: ClusterConfig) -> None:
    if jax.distributed.is_initialized():
        return
    if (arguments := cluster_arguments(config, os.environ)) is not None:
        jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
        jax.distributed.initialize(heartbeat_timeout_seconds=config.timeout, **arguments)
        gather(np.zeros(1))  # see `connect`
    elif config.detect and jax.process_count() > 1:
        raise UserError(
            "This is one host of a TPU pod. Set TPU_WORKER_HOSTNAMES to its hosts, with commas between them."
        )


def is_leader() -> bool:
    """The one process that writes."""
    return jax.process_index() == 0


def make_mesh(devices: list[Any] | None = None, group_size: int | None = None) -> Mesh:
    """By default every device of every host, in one group. A host's devices are adjacent."""
    ordered = sorted(devices or jax.devices(), key=lambda device: (device.process_index, device.id))
    if group_size and len(ordered) % group_size:
        raise UserError(
            f"train.batch_norm={group_size} does not divide the {len(ordered)} devices. Choose a group size that does."
        )
    return Mesh(np.array(ordered).reshape(-1, group_size or len(ordered)), AXES)


def compiler_options(mesh: Mesh, deterministic: bool = False) -> dict[str, Any]:
    """For the step and the Predictor's model."""
    match mesh.devices.flat[0].platform:
        case "cpu":
            return {"xla_cpu_prefer_vector_width": 512}  # where the processor has them
        case "gpu":
            # XLA would join products that share a factor, and copy whole feature maps to do so.
            options = {"xla_gpu_dot_merger_threshold_mb": 0}
            return options | {"xla_gpu_deterministic_ops": True} if deterministic else options
    return {}


def connect(mesh: Mesh) -> None:
    """Opens the connections for sums over the mesh, while the hosts are still in step.

    A CPU host waits only 30 seconds for a new one, and the leader, with its cached compilations, gets further ahead.
    """
    if jax.process_count() > 1:
        sums = jax.shard_map(
            lambda x: [jax.lax.psum(x, axes) for axes in (AXES, GROUP, MEMBER)],
            mesh=mesh, in_specs=SPLIT, out_specs=SPLIT, check_vma=False,
        )  # fmt: skip
        jax.block_until_ready(jax.jit(sums)(shard(np.zeros(jax.local_device_count(), np.float32), mesh)))


def replicate[T](tree: T, mesh: Mesh) -> T:
    """Every host passes the same values."""
    return _place(tree, NamedSharding(mesh, WHOLE))


def shard[T](tree: T, mesh: Mesh) -> T:
    """Every host passes its own part of the leading axis."""
    return _place(tree, NamedSharding(mesh, SPLIT))


def local_copy[T](tree: T) -> T:
    """Replicated arrays as ordinary ones on this host's first device, without copying."""
    return jax.tree.map(lambda x: x.addressable_data(0), tree)


def gather(values: np.ndarray) -> np.ndarray:
    """Each host's array along a new first axis. It travels as bytes, so 64-bit counts stay whole."""
    if jax.process_count() == 1:
        return values[None]
    gathered = multihost_utils.process_allgather(np.ascontiguousarray(values).view(np.uint8))
    return np.ascontiguousarray(gathered).view(values.dtype)


def _place[T](tree: T, sharding: NamedSharding) -> T:
    if sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, np.asarray(x)), tree)
