"""Data-parallel training on several devices and processes.

Call ``use_devices`` or ``join`` first thing in a script, before BrainPy is imported or any array is made. Then give
the Trainer ``devices=N``; after ``join`` it uses every process's devices by default.
"""

import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .batch import TRIAL_AXIS, Batch, map_trials
from .errors import InputError, whole_number

__all__ = ["is_first", "join", "use_devices"]

HEARTBEAT_SECONDS = 20
_SLURM_STEP = ("JOB_ID", "STEP_NODELIST", "NTASKS", "PROCID", "LOCALID")  # What JAX reads.
_TOO_LATE = "must be called before BrainPy is imported and before any JAX array is made"


def use_devices(count: int) -> None:
    """Present this machine's CPU as ``count`` devices. GPUs need no such call.

    Example:
        >>> import snn_trainer as st
        >>> st.parallel.use_devices(1)
    """
    try:
        jax.config.update("jax_num_cpu_devices", whole_number("The number of devices", count))
    except RuntimeError:
        if jax.local_device_count() < count:
            raise InputError(f"st.parallel.use_devices {_TOO_LATE}.") from None


def join(
    coordinator: str | None = None, processes: int | None = None, rank: int | None = None, *, timeout: int = 300
) -> None:
    """Join the other processes of one training. Under SLURM, no argument is needed.

    Args:
        coordinator: "host:port", on which the process of rank 0 listens.
        processes, rank: how many there are, and which one this is, from 0.
        timeout: seconds to wait for the others.

    Example:
        >>> import snn_trainer as st
        >>> st.parallel.join("localhost:29500", processes=2, rank=2)
        Traceback (most recent call last):
        snn_trainer.errors.InputError: With 2 processes the rank must be from 0 to 1, not 2.
    """
    given = [value is not None for value in (coordinator, processes, rank)]
    in_slurm_step = all(f"SLURM_{name}" in os.environ for name in _SLURM_STEP)
    if not all(given) and not in_slurm_step:
        raise InputError(
            "This process is not part of a SLURM job step. Start it with srun, even inside a batch script; or give all "
            "of the coordinator's address, the processes and the rank."
        )
    if processes is not None and rank is not None and not 0 <= rank < whole_number("processes", processes):
        raise InputError(f"With {processes} processes the rank must be from 0 to {processes - 1}, not {rank}.")
    if coordinator is not None and not coordinator.rpartition(":")[2].isdigit():
        raise InputError(f"The coordinator's address must be host:port, not {coordinator!r}.")
    gpus = _share_of_gpus(os.environ) if in_slurm_step else None
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM, on which we save.
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            rank,
            local_device_ids=gpus,
            initialization_timeout=timeout,
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
        )
    except (RuntimeError, ValueError) as error:
        cause = f"st.parallel.join {_TOO_LATE}" if "must be called before" in str(error) else str(error)
        raise InputError(f"Could not join the other processes: {cause}.") from error


def _share_of_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """Which of the GPUs that a SLURM task can see are its own. JAX alone would take one, and leave the rest idle."""
    visible = environment.get("CUDA_VISIBLE_DEVICES") or environment.get("ROCR_VISIBLE_DEVICES")
    if not visible or "JAX_LOCAL_DEVICE_IDS" in environment:
        return None
    gpus = len(visible.split(","))
    tasks, uneven = divmod(int(environment["SLURM_NTASKS"]), int(environment.get("SLURM_STEP_NUM_NODES", 1)))
    is_bound = gpus == 1 and int(environment.get("SLURM_GPUS_ON_NODE", 1)) >= tasks + bool(uneven)
    if is_bound or environment.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2] == str(gpus):
        return list(range(gpus))
    if uneven or gpus % tasks:
        raise InputError(
            f"This task sees {gpus} GPU{'s' * (gpus > 1)}, which its node's tasks cannot share equally. Start one task "
            "a node (--ntasks-per-node=1), or give each task its own (--gpus-per-task)."
        )
    each = gpus // tasks
    first = int(environment["SLURM_LOCALID"]) * each
    return list(range(first, first + each))


def is_first() -> bool:
    """Whether this is the one process that should write files and print results.

    Example:
        >>> import snn_trainer as st
        >>> st.parallel.is_first()
        True
    """
    return jax.process_index() == 0


class Placement:
    """Where batches and variables live. With one device it changes nothing."""

    def __init__(self, devices: int | None) -> None:
        self.processes = jax.process_count()
        everywhere = jax.device_count()
        default = everywhere if self.processes > 1 else 1
        self.devices = default if devices is None else whole_number("devices", devices)
        if self.devices > everywhere:
            raise InputError(
                f"devices={devices}, but JAX has {everywhere}. On a CPU, start the script with "
                f"st.parallel.use_devices({devices})."
            )
        if self.processes > 1 and self.devices != everywhere:
            raise InputError(f"Joined processes train on all their {everywhere} devices, so leave devices out.")
        self.mesh = Mesh(np.array(jax.devices()[: self.devices]), (TRIAL_AXIS,)) if self.devices > 1 else None

    def share(self, size: int) -> slice:
        """This process's trials in a batch."""
        each = size // self.processes
        return slice(jax.process_index() * each, (jax.process_index() + 1) * each)

    def split(self, share: Batch) -> Batch:
        """The whole batch, spread over the devices, from this process's share."""
        return share if self.mesh is None else map_trials(self._spread, share)

    def vote(self, value: int) -> Any:
        """Among joined processes: one entry a device, holding its process's ``value``."""
        if self.processes == 1:
            return None
        return self._spread(np.full(self.devices // self.processes, value, np.int32), 0)

    def everywhere(self, values: Any) -> Any:
        """Inside a compiled step: have every device hold all of ``values``."""
        if self.mesh is None:
            return values
        return jax.lax.with_sharding_constraint(values, NamedSharding(self.mesh, PartitionSpec()))

    def replicate(self, value: Any) -> Any:
        if self.mesh is None:
            return value
        sharding = NamedSharding(self.mesh, PartitionSpec())
        if getattr(value, "sharding", None) == sharding:
            return value
        if self.processes == 1:
            return jax.device_put(value, sharding)
        copies = [jax.device_put(value, device) for device in jax.local_devices()]
        return jax.make_array_from_single_device_arrays(copies[0].shape, sharding, copies)

    def from_first(self, message: bytes) -> bytes:
        """The first process's ``message``, in every process."""
        if self.processes == 1:
            return message
        size = int(multihost_utils.broadcast_one_to_all(np.int32(len(message))))
        words = np.frombuffer(message[:size].ljust(size + 4 - size % 4, b"\0"), np.uint32)
        return np.asarray(multihost_utils.broadcast_one_to_all(words), np.uint32).tobytes()[:size]

    def _spread(self, array: np.ndarray, axis: int) -> jax.Array:
        assert self.mesh is not None
        sharding = NamedSharding(self.mesh, PartitionSpec(*[None] * axis, TRIAL_AXIS))
        return jax.make_array_from_process_local_data(sharding, array)
