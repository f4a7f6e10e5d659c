"""Running a model's frozen part once, so that only its head runs in each epoch."""

import math
import shutil
import tempfile
import threading
import time
from typing import IO

import keras
import numpy as np

from mcn_keras.data import Dataset, Split
from mcn_keras.data.batches import Draw, filled_up, ordered_batches
from mcn_keras.data.cache import cache_root
from mcn_keras.graph.folding import simplify
from mcn_keras.graph.frozen import Halves
from mcn_keras.graph.precision import computing_in
from mcn_keras.graph.trace import tensors_in
from mcn_keras.inference import inference_batch_size
from mcn_keras.logger import Logger
from mcn_keras.training.plan import Plan

MAX_BYTES_IN_MEMORY = 2**30


class _Rows:
    """A table of features that is written in order: in memory, or in a file that has no name."""

    def __init__(self, shape: tuple[int, ...], dtype: str, on_disk: bool) -> None:
        self.shape, self.dtype, self.filled = shape, dtype, 0
        self.file: IO[bytes] | None = tempfile.TemporaryFile(dir=cache_root()) if on_disk else None  # noqa: SIM115
        self.reading = threading.Lock()
        self.array = np.empty((0,) if on_disk else shape, dtype)

    def append(self, rows: np.ndarray) -> None:
        if self.file:
            self.file.write(rows.astype(self.dtype, copy=False).tobytes())
            self.file.flush()
        else:
            self.array[self.filled : self.filled + len(rows)] = rows
        self.filled += len(rows)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        if not self.file:
            return self.array[rows]
        result = np.empty((len(rows), *self.shape[1:]), self.dtype)
        with self.reading:
            for row, target in zip(rows, result.reshape(len(rows), -1).view("uint8"), strict=True):
                self.file.seek(int(row) * target.size)
                self.file.readinto(target)  # type: ignore[attr-defined]
        return result


class FeatureCache:
    """One backbone's taps on one dataset: for each training image, its mirror, and validation."""

    def __init__(self, dataset: Dataset, say: Logger) -> None:
        self.dataset, self.say, self.seconds = dataset, say, 0.0
        self._train: dict[str, _Rows] = {}
        self._validation: dict[str, _Rows] = {}

    def fill(self, halves: Halves, plan: Plan) -> bool:
        """Computes the taps unless they are here already. False if there is no room for them."""
        if self._train.keys() >= set(halves.tap_names):
            return True
        start, dtype = time.perf_counter(), plan.precision.removeprefix("mixed_")
        if keras.backend.backend() == "torch":
            dtype = "float32"  # Its data loader takes no bfloat16 arrays.
        shapes = [tuple(output.shape[1:]) for output in halves.frozen.outputs]
        if any(None in shape for shape in shapes):
            spec = keras.KerasTensor((1, *self.dataset.input_shape))
            shapes = [x.shape[1:] for x in tensors_in(halves.frozen.compute_output_spec(spec))]
        views = [False, True] if plan.flip else [False]
        count = len(views) * len(self.dataset.train)
        needed = count * sum(map(math.prod, shapes)) * np.dtype(dtype).itemsize
        on_disk = needed > MAX_BYTES_IN_MEMORY
        if on_disk:
            cache_root().mkdir(parents=True, exist_ok=True)
            if needed > shutil.disk_usage(cache_root()).free * 0.9:
                self.say(
                    f"No room for {needed / 1e9:.0f} GB of features: the backbone runs each epoch."
                )
                return False
        self.say(f"Running the frozen backbone once ({needed / 1e6:,.0f} MB of features).")

        # Our own layers are faster as they are; Keras's normalisation is worth folding away.
        foldable = any(type(x) is keras.layers.BatchNormalization for x in halves.frozen.layers)
        extractor = simplify(halves.frozen) if foldable else halves.frozen
        with computing_in(plan.precision, extractor):
            extractor.jit_compile = plan.jit_compile
            for store, split, mirrors in (
                (self._train, self.dataset.train, views),
                (self._validation, self.dataset.validation, [False]),
            ):
                rows = len(mirrors) * len(split)
                tables = [_Rows((rows, *shape), dtype, on_disk) for shape in shapes]
                self._extract(extractor, split, mirrors, tables)
                store.clear()
                store.update(zip(halves.tap_names, tables, strict=True))
        self.seconds += time.perf_counter() - start
        return True

    def _extract(
        self, extractor: keras.Model, split: Split, mirrors: list[bool], tables: list[_Rows]
    ) -> None:
        size = min(2 * inference_batch_size(self.dataset.input_shape), len(self.dataset.train))
        batches = (
            images[:, :, ::-1] if mirror else images
            for mirror in mirrors
            for images, _ in ordered_batches(split, size)
        )
        for images in self.say.track(batches, len(mirrors) * math.ceil(len(split) / size)):
            outputs = keras.tree.flatten(extractor.predict_on_batch(filled_up(images, size)))
            for table, output in zip(tables, outputs, strict=True):
                table.append(output[: len(images)])

    def training_inputs(self, names: list[str], draw: Draw) -> tuple[np.ndarray, ...]:
        rows = draw.positions + len(self.dataset.train) * draw.mirrored
        return tuple(self._train[name][rows] for name in names)

    def validation_inputs(self, names: list[str], positions: np.ndarray) -> tuple[np.ndarray, ...]:
        return tuple(self._validation[name][positions] for name in names)
