"""Changes to how a model's MCN blocks are laid out, the same for every family."""

from dataclasses import dataclass

from mcn_keras.layers.geometry import positive_int
from mcn_keras.layers.types import Config

MAX_BLOCKS = 64


@dataclass(frozen=True)
class BlockStyle:
    """Changes to how a model's MCN blocks are laid out.

    A field that is `None` keeps the model's own choice.

    Args:
        blocks: The blocks in the head, or in each stage that has any.
        max_share: The share of a block's channels that its maximum gives; `L` gives the rest.
        taps: The maps that a block reads: 1 for `x` alone, 2 to add `skip`, 3 to add `x0`. A
            `_conv` model takes 3, and then has the taps and the size of the `_mcn` one.
        kernel_size: The kernel of `L` and `W`.
        gamma_scale: Where `alpha` and `beta` start. 0 leaves out the `exp` branch.

    Example:

    ```python
    model = mcn.create_model("mcn_small", style=mcn.BlockStyle(blocks=2, max_share=0.5))
    ```
    """

    blocks: int | None = None
    max_share: float | None = None
    taps: int | None = None
    kernel_size: int | None = None
    gamma_scale: float | None = None

    def __post_init__(self) -> None:
        for name, most in (("blocks", MAX_BLOCKS), ("taps", 3), ("kernel_size", 15)):
            if (value := getattr(self, name)) is not None and positive_int(name, value) > most:
                raise ValueError(f"`{name}` must be at most {most}. Received: {name}={value}")
        if self.max_share is not None and not 0 < self.max_share < 1:
            raise ValueError(f"`max_share` must be between 0 and 1. Received: {self.max_share}")
        if self.gamma_scale is not None and not 0 <= self.gamma_scale <= 10:
            raise ValueError(f"`gamma_scale` must be from 0 to 10. Received: {self.gamma_scale}")

    def inputs[T](self, x: T, skip: T, x0: T, usual: int = 3) -> tuple[T, ...]:
        taps = self.taps or usual
        return x, (x, skip, skip)[taps - 1], (x, skip, x0)[taps - 1]

    def options(self, usual: Config) -> Config:
        """`MCNBlock`'s arguments, given the model's own."""
        changes: Config = {}
        if self.max_share:
            filters = usual["linear_filters"] + usual["max_filters"]
            lower = min(max(round(filters * self.max_share), 1), filters - 1)
            changes |= {"linear_filters": filters - lower, "max_filters": lower}
        if self.kernel_size:
            changes["kernel_size"] = self.kernel_size
        if self.gamma_scale == 0:
            changes["gamma"] = None
        elif self.gamma_scale:
            changes |= dict.fromkeys(("alpha_initializer", "beta_initializer"), self.gamma_scale)
        return usual | changes


USUAL, ALL_TAPS = BlockStyle(), BlockStyle(taps=3)
