"""Which devices train, at which precision, and how batches reach them."""

import functools
import json
import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import joblib
import keras
import numpy as np

from mcn_keras.data.parallel import map_ahead
from mcn_keras.layers.hardware import cpu_has_bfloat16
from mcn_keras.startup import silenced

INPUT_THREADS = min(max((os.cpu_count() or 1) // 2, 1), 8)

type BatchAt = Callable[[int, slice], tuple[Any, ...]]
"""Gives some rows of the global batch of a step."""
type Feed = Any
"""What `fit` takes: a `tf.data.Dataset` on TensorFlow, and a `PyDataset` elsewhere."""


@dataclass(frozen=True)
class Device:
    kind: str
    name: str
    precision: str
    jit_compile: bool


def detect_device() -> Device:
    backend = keras.backend.backend()
    kind, name, capability = {"tensorflow": _tensorflow, "jax": _jax}.get(backend, _torch)()
    if kind == "cpu":
        # Only oneDNN uses the bfloat16 instructions, and XLA would bypass it.
        native = backend == "tensorflow" and cpu_has_bfloat16()
        precision = "mixed_bfloat16" if native else "float32"
        return Device(kind, name, precision, jit_compile=backend == "jax")
    if kind == "tpu" or capability >= 8:
        precision = "mixed_bfloat16"
    else:
        precision = "mixed_float16" if capability >= 7 else "float32"
    return Device(kind, name, precision, jit_compile=backend != "torch")


def describe_hardware() -> str:
    return f"{detect_device().name} ({keras.backend.backend()})"


def _cpu() -> tuple[str, str, float]:
    cores = joblib.cpu_count()  # Those that this process may use.
    return "cpu", f"{cores} CPU core{'s' * (cores > 1)}", 0


def _tensorflow() -> tuple[str, str, float]:
    import tensorflow as tf

    if not (gpus := tf.config.get_visible_devices("GPU")):
        return _cpu()
    details = tf.config.experimental.get_device_details(gpus[0])
    return "gpu", details.get("device_name", "GPU"), details.get("compute_capability", (0,))[0]


def _jax() -> tuple[str, str, float]:
    import jax

    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return _cpu()
    capability = str(getattr(device, "compute_capability", 0))
    return device.platform, device.device_kind, float(capability) if capability[0].isdigit() else 0


def _torch() -> tuple[str, str, float]:
    import torch

    if not torch.cuda.is_available():
        return _cpu()
    return "gpu", torch.cuda.get_device_name(), torch.cuda.get_device_capability()[0]


class _Prefetched(keras.utils.PyDataset):
    """Within an epoch, `fit` gets the batches in order, whichever it asks for."""

    def __init__(self, batch_at: Callable[[int], tuple[Any, ...]], steps: range) -> None:
        super().__init__()
        self.batch_at, self.steps = batch_at, steps
        self.on_epoch_end()

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return next(self.ahead, None) or self.batch_at(self.steps[index])

    def on_epoch_begin(self) -> None:
        self.ahead = map_ahead(self.batch_at, self.steps, INPUT_THREADS)

    def on_epoch_end(self) -> None:
        self.ahead = iter(())


class Strategy:
    """One device. `replicas` counts the devices of all processes."""

    name, replicas, processes, rank = "single", 1, 1, 0
    devices: tuple[str, ...] = ()

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    def scope(self) -> AbstractContextManager[object]:
        return nullcontext()

    def feed(self, batch_at: BatchAt, steps: range, batch_size: int) -> Feed:
        """This process's rows of each step."""
        rows = share(batch_size, self.rank, self.processes)
        return _Prefetched(lambda step: batch_at(step, rows), steps)

    def gather(self, value: int) -> list[int]:
        """Every process's 32-bit `value`, once all have offered one."""
        return [value]

    def callbacks(self, variables: Iterable[keras.Variable]) -> list[keras.callbacks.Callback]:
        """Whatever keeps the replicas of these variables alike."""
        return []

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
    """Opens the devices that training will use.

    With several processes, the first call waits for them all, and must come before any model is
    built or loaded.

    Args:
        name: `"single"`, `"mirrored"`, `"multi-worker"` or `"tpu"`. `"auto"` chooses from the local
            devices and `TF_CONFIG`.

    Returns:
        The strategy, with its `name`, its `replicas` and a `scope()`.

    Example:

    ```python
    print(mcn.training.open_strategy().replicas)
    ```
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
        # Where Keras was imported before us, this is when TensorFlow logs that it has no GPU.
        with nullcontext() if cluster else silenced():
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

    def scope(self) -> AbstractContextManager[object]:
        return self.engine.scope()

    def gather(self, value: int) -> list[int]:
        from jax.experimental import multihost_utils

        return multihost_utils.process_allgather(np.int32(value)).ravel().tolist()
