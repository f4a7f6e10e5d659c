"""Test-time views: averaging a model's answers over small changes to an image."""

from collections.abc import Callable

from keras import ops

from mcn_keras.layers.types import Tensor

VIEWS = (1, 2, 6)


def check_views(views: int) -> None:
    if views not in VIEWS:
        raise ValueError(f"views must be one of {VIEWS}, not {views!r}.")


def over_views(answer: Callable[[Tensor], Tensor], images: Tensor, views: int) -> Tensor:
    """With 2 views, the mean over an image and its mirror. With 6, as airbench scores: half of
    that, and a quarter each of the same for the image moved one pixel up-left and down-right."""
    check_views(views)
    if views == 1:
        return answer(images)

    def both_ways(x: Tensor) -> Tensor:
        return (answer(x) + answer(ops.flip(x, axis=2))) / 2

    images = ops.cast(images, "float32")
    if views == 2:
        return both_ways(images)
    padded = ops.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0)), "reflect")
    return (
        both_ways(images) / 2 + (both_ways(padded[:, :-2, :-2]) + both_ways(padded[:, 2:, 2:])) / 4
    )
