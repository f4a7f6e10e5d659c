"""TensorFlow's strategies, made to work under Keras 3. Importing this imports TensorFlow."""

import functools
import os
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mcn_keras.training.devices import INPUT_THREADS, BatchAt, Feed, Strategy, local_choice, share


def open_strategy(name: str) -> Strategy:
    if name == "multi-worker":
        return _Distributed(name, _for_keras(tf.distribute.MultiWorkerMirroredStrategy)())
    if name == "single":
        return _Single()
    # Given no name, the resolver would ask a cloud metadata server.
    tpu = os.environ.get("TPU_NAME") or ("local" if tf.config.list_physical_devices("TPU") else "")
    # Listing logical devices starts the runtime, which a TPU must be connected before.
    use_tpu = bool(tpu) and name != "mirrored"
    listed = tf.config.list_logical_devices
    devices = [] if use_tpu else [device.name for device in listed("GPU") or listed("CPU")]
    name = local_choice(name, use_tpu, devices)
    if name == "tpu":
        try:
            resolver = tf.distribute.cluster_resolver.TPUClusterResolver.connect(tpu)
            return _Distributed(name, _for_keras(tf.distribute.TPUStrategy)(resolver))
        except tf.errors.OpError as error:
            raise ValueError(f"The TPU {tpu!r} cannot be used: {error.message}") from None
    if name == "mirrored":
        return _mirrored(tuple(devices))
    return _Single()


@functools.cache
def _mirrored(devices: tuple[str, ...]) -> Strategy:
    """One for each process, since a second would reuse the first one's collective keys."""
    return _Distributed("mirrored", _for_keras(tf.distribute.MirroredStrategy)(list(devices)))


def _for_keras(engine: Any) -> type:
    """Keras reduces whole batches, to learn their shapes, and scalars along an axis."""

    class ForKeras(engine):
        def reduce(self, reduce_op: Any, value: Any, axis: Any) -> Any:
            def reduce_one(part: Any) -> Any:
                local = self.experimental_local_results(part)[0]
                if reduce_op == "MEAN" and local.shape.rank and axis is None:
                    return local
                return engine.reduce(self, reduce_op, part, axis if local.shape.rank else None)

            return tf.nest.map_structure(reduce_one, value)

    return ForKeras


def _dataset(batch_at: BatchAt, steps: range, parts: list[slice]) -> tf.data.Dataset:
    """Each part of each step, with static shapes where it can: XLA and the fast paths need them."""
    example = batch_at(steps[0], parts[0])
    arrays, last = keras.tree.flatten(example), keras.tree.flatten(batch_at(steps[-1], parts[0]))
    size = len(last[0]) if len(last[0]) == len(arrays[0]) else None

    def read(index: int) -> list[np.ndarray]:
        step, part = divmod(int(index), len(parts))
        return keras.tree.flatten(batch_at(steps[step], parts[part]))

    # `from_generator` would also retune the process's allocator, and slow every step.
    @tf.autograph.experimental.do_not_convert
    def take(index: tf.Tensor) -> Any:
        tensors = tf.numpy_function(read, [index], [array.dtype for array in arrays])
        shaped = map(tf.ensure_shape, tensors, ((size, *array.shape[1:]) for array in arrays))
        return keras.tree.pack_sequence_as(example, list(shaped))

    # Closing a pipeline waits for its autotuner, which sleeps for as long as it has already run.
    options = tf.data.Options()
    options.autotune.enabled = False
    batches = tf.data.Dataset.range(len(steps) * len(parts)).map(take, INPUT_THREADS)
    return batches.prefetch(2 * len(parts)).with_options(options)


class _Single(Strategy):
    def feed(self, batch_at: BatchAt, steps: range, batch_size: int) -> Feed:
        return _dataset(batch_at, steps, [slice(None)])


class _Distributed(Strategy):
    def __init__(self, name: str, engine: Any) -> None:
        self.name, self.engine, self.replicas = name, engine, engine.num_replicas_in_sync
        self.devices = tuple(engine.extended.worker_devices)
        self.processes = self.replicas // len(self.devices)
        first = engine.run(_replica_number) if self.processes > 1 else 0
        self.rank = int(engine.experimental_local_results(first)[0]) // len(self.devices)

    def scope(self) -> AbstractContextManager[object]:
        return self.engine.scope()

    def feed(self, batch_at: BatchAt, steps: range, batch_size: int) -> Feed:
        def pipeline(context: tf.distribute.InputContext) -> tf.data.Dataset:
            count = self.replicas // context.num_input_pipelines
            numbers = range(
                context.input_pipeline_id * count, (context.input_pipeline_id + 1) * count
            )
            parts = [share(batch_size, number, self.replicas) for number in numbers]
            # TensorFlow keeps the batch size static only where the data cannot run out.
            return _dataset(batch_at, steps, parts).repeat()

        return self.engine.distribute_datasets_from_function(pipeline)

    def gather(self, value: int) -> list[int]:
        return self._of_each_process(np.array(value, "int64")).tolist()

    def callbacks(self, variables: Iterable[keras.Variable]) -> list[keras.callbacks.Callback]:
        """Each replica keeps its own moving statistics. The first one's are the model's."""
        moving = [variable for variable in variables if variable.name.startswith("moving_")]

        def share_statistics(*_: object) -> None:
            local = [variable.numpy() for variable in moving]
            ends = np.cumsum([len(part) for part in local])[:-1]
            shared = np.split(self._of_each_process(np.concatenate(local))[0], ends)
            for variable, value in zip(moving, shared, strict=True):
                variable.assign(value)

        hooks = {"on_test_begin": share_statistics, "on_epoch_end": share_statistics}
        return [keras.callbacks.LambdaCallback(**hooks)] if moving else []

    def _of_each_process(self, array: np.ndarray) -> np.ndarray:
        if self.processes == 1:
            return array[None]
        local = tf.constant(array[None])
        values = self.engine.experimental_distribute_values_from_function(lambda _: local)
        return self.engine.gather(values, axis=0).numpy()[:: len(self.devices)]


def _replica_number() -> tf.Tensor:
    return tf.distribute.get_replica_context().replica_id_in_sync_group
