"""Padding, strides and sizes of the block's convolutions.

Every operator pads by half its kernel at any stride, as PyTorch's `padding=k // 2` does, so a
stride `s` maps `n` positions to `ceil(n / s)` whatever the kernel size.
"""

from collections.abc import Sequence
from numbers import Integral
from typing import cast

type Shape = tuple[int | None, ...]
type Size = tuple[int, ...]
type PerAxis = int | Sequence[int]


def positive_int(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"`{name}` must be a positive integer. Received: {name}={value!r}")
    return int(value)


def positive_ints(name: str, value: PerAxis) -> PerAxis:
    if isinstance(value, Sequence):
        return tuple(positive_int(name, item) for item in value)
    return positive_int(name, value)


def per_axis(name: str, value: PerAxis, rank: int) -> tuple[int, ...]:
    if not isinstance(value, Sequence):
        return (value,) * rank
    if len(value) != rank:
        raise ValueError(
            f"`{name}` must be an integer or hold one for each of the input's {rank} spatial "
            f"axes. Received: {name}={tuple(value)}"
        )
    return tuple(value)


def strided_size[N: (int, int | None)](
    size: tuple[N, ...], strides: Sequence[int]
) -> tuple[N, ...]:
    return tuple(None if n is None else -(-n // s) for n, s in zip(size, strides, strict=True))


def half_padding(kernel_size: Sequence[int]) -> tuple[tuple[int, int], ...]:
    return tuple(((k - 1) // 2, k // 2) for k in kernel_size)


def matches_same_padding(size: Shape, kernel_size: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether Keras's `"same"`, which needs no padded copy, puts its windows where ours go."""

    def axis_matches(n: int | None, k: int, s: int) -> bool:
        # Without oneDNN, TensorFlow moves a volume's windows when they leave gaps this wide.
        if len(size) == 3 and s > k + 1:
            return False
        if s == 1 or k == 1:
            return True
        return n is not None and max(k - 1 - (n - 1) % s, 0) // 2 == (k - 1) // 2

    return all(map(axis_matches, size, kernel_size, strides))


def aligning_strides(
    name: str, shape: Shape, output_size: Shape, given: PerAxis | None
) -> tuple[int, ...]:
    """The strides that land the input `name` on `output_size`: `given`, or else the smallest."""
    size = shape[1:-1]
    if given is not None:
        strides = per_axis(f"{name}_strides", given, len(size))
    elif None in size or None in output_size:
        raise ValueError(
            f"The strides of `{name}` cannot be inferred from unknown sizes: it has shape {shape} "
            f"and the output has size {output_size}. Pass `{name}_strides`."
        )
    else:
        strides = strided_size(cast(Size, size), cast(Size, output_size))
    landed = strided_size(size, strides)
    if any(None not in (a, b) and a != b for a, b in zip(landed, output_size, strict=True)):
        attempt = "no stride maps" if given is None else f"{name}_strides={strides} does not map"
        raise ValueError(
            f"`{name}` of shape {shape} cannot be aligned with the output: {attempt} its size "
            f"{size} to {output_size}. A stride s maps n to ceil(n / s); pool or crop `{name}`."
        )
    return strides
