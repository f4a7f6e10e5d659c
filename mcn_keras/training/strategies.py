"""Which devices train, and how batches reach them. The engines are the frameworks' own."""

import functools
import json
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import keras
import numpy as np

from mcn_keras.data.parallel import map_ahead

INPUT_THREADS = min(max((os.cpu_count() or 1) // 2, 1), 8)

type BatchAt = Callable[[int, slice], Any]
"""Gives some rows of the global batch of a step."""


class Strategy:
    """One device. `replicas` counts the devices of all processes."""

    name, replicas, processes, rank = "single", 1, 1, 0
    devices: tuple[str, ...] = ()

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    def scope(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def feed(self, batch_at: BatchAt, steps: range, batch_size: int) -> Any:
        """What `fit` takes, for this process's rows of each step."""
        rows = share(batch_size, self.rank, self.processes)
        return map_ahead(lambda step: batch_at(step, rows), steps, INPUT_THREADS)

    def gather(self, value: int) -> list[int]:
        """Every process's 32-bit `value`, once all have offered one."""
        return [value]

    def from_chief(self, values: np.ndarray) -> np.ndarray:
        """The first process's values. Only TensorFlow's processes can come to differ."""
        return values

    def describe(self) -> list[str]:
        if self.name == "single":
            return []
        place = f", as process {self.rank + 1} of {self.processes}" if self.processes > 1 else ""
        return [
            f"Strategy {self.name}: {self.replicas} replicas{place}, on {', '.join(self.devices)}."
        ]


def share(batch_size: int, part: int, parts: int) -> slice:
    return slice(part * batch_size // parts, (part + 1) * batch_size // parts)


class Cluster(NamedTuple):
    addresses: list[str]
    rank: int


def cluster_from_environment() -> Cluster | None:
    """The processes that `TF_CONFIG` names, if there are several. JAX reads it too."""
    if not (text := os.environ.get("TF_CONFIG", "").strip()):
        return None
    try:
        config = json.loads(text)
        jobs, task = config.get("cluster", {}), config.get("task", {})
        if sum(map(len, jobs.values())) < 2:
            return None
        if others := sorted(jobs.keys() - {"chief", "worker"}):
            raise ValueError(f"only chief and worker jobs are supported, not {others}")
        addresses = [*jobs.get("chief", []), *jobs.get("worker", [])]
        return Cluster(addresses, addresses.index(jobs[task["type"]][int(task["index"])]))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(
            f"TF_CONFIG is not usable ({type(error).__name__}: {error}). It should look like "
            '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'
        ) from None


def open_strategy(name: str = "auto") -> Strategy:
    """`auto` reads only the local devices and the environment.

    With several processes, the first call waits for them all, and must come before any model is
    built or loaded.
    """
    cluster, backend = cluster_from_environment(), keras.backend.backend()
    if name == "multi-worker" and not cluster:
        raise ValueError("The multi-worker strategy needs TF_CONFIG to name two or more workers.")
    if cluster and name in ("auto", "multi-worker"):
        name = "multi-worker"
    if backend not in ("tensorflow", "jax"):
        if name not in ("auto", "single"):
            raise ValueError(f"The {name} strategy needs TensorFlow or JAX, not {backend}.")
        return Strategy()
    try:
        return _open(name)
    except RuntimeError as error:
        raise ValueError(
            f"The {name} strategy could not start. If a model was built or loaded first, call "
            f"mcn.training.open_strategy({name!r}) before that. The cause: {error}"
        ) from error


@functools.cache
def _open(name: str) -> Strategy:
    if keras.backend.backend() == "tensorflow":
        from mcn_keras.training import tf_strategies

        return tf_strategies.open_strategy(name)
    import jax

    if name == "multi-worker" and (cluster := cluster_from_environment()):
        if not jax.distributed.is_initialized():
            # Cluster detection would ask cloud metadata servers.
            jax.distributed.initialize(
                cluster.addresses[0],
                len(cluster.addresses),
                cluster.rank,
                cluster_detection_method="deactivate",
            )
        return _DataParallel(name)
    on_tpu = jax.default_backend() == "tpu"
    name = local_choice(name, on_tpu, [str(device) for device in jax.local_devices()])
    return Strategy() if name == "single" else _DataParallel(name)


def local_choice(name: str, has_tpu: bool, devices: list[str]) -> str:
    """Settles `auto` on one machine, and refuses a strategy whose devices are absent."""
    if name == "auto":
        return "tpu" if has_tpu else "mirrored" if len(devices) > 1 else "single"
    if (name == "tpu" and not has_tpu) or (name == "mirrored" and len(devices) < 2):
        needed = "a TPU" if name == "tpu" else "two or more devices"
        raise ValueError(
            f"The {name} strategy needs {needed}, but {keras.backend.backend()} sees only "
            f"{', '.join(devices)}."
        )
    return name


class _DataParallel(Strategy):
    def __init__(self, name: str) -> None:
        import jax

        self.name, self.replicas = name, jax.device_count()
        self.processes, self.rank = jax.process_count(), jax.process_index()
        self.devices = tuple(map(str, jax.local_devices()))
        self.engine = keras.distribution.DataParallel(auto_shard_dataset=False)

    def scope(self) -> AbstractContextManager[Any]:
        return self.engine.scope()

    def gather(self, value: int) -> list[int]:
        from jax.experimental import multihost_utils

        return multihost_utils.process_allgather(np.int32(value)).ravel().tolist()
