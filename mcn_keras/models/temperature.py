"""A classifier's loss at each level of confidence."""

import numpy as np

FACTORS = np.geomspace(0.25, 4, 41)


def losses_by_factor(
    probabilities: np.ndarray, labels: np.ndarray, doubt: float = 0
) -> list[float]:
    """The summed cross-entropy, were the logits multiplied by each of `FACTORS`."""
    logits = np.log(np.maximum(probabilities, 1e-30), dtype=float)
    target = (1 - doubt) * logits[np.arange(len(labels)), labels] + doubt * logits.mean(axis=1)
    return [(np.log(np.exp(f * logits).sum(axis=1)) - f * target).sum() for f in FACTORS]
