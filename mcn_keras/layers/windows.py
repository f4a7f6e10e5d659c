"""A linear map for each window of a vector's entries, as one batched matrix product."""

import numpy as np
from keras import ops

from mcn_keras.layers.types import Tensor


def apply_to_windows(x: Tensor, windows: np.ndarray, kernel: Tensor) -> Tensor:
    """From `(batch, entries)` to `(places, filters, batch)`.

    `windows` is `(places, size)`, and names entries; one past the last stands for a zero. `kernel`
    is `(places, size, filters)`.
    """
    # With the batch last, gathering and its gradient move long runs of memory.
    columns = ops.transpose(x)
    if windows.max() == x.shape[-1]:
        columns = ops.pad(columns, ((0, 1), (0, 0)))
    patches = ops.take(columns, windows, axis=0)
    return ops.matmul(ops.transpose(kernel, (0, 2, 1)), patches)
