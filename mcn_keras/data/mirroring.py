"""Finding the classes that a mirror turns into one another, such as left and right."""

import numpy as np

from mcn_keras.data.dataset import Split
from mcn_keras.data.marks import SIDE

MAX_IMAGES, MIN_TURNED = 3000, 4


def mirror_pair(train: Split) -> tuple[np.ndarray, np.ndarray] | None:
    """Two labels, each of which is what the other's images are taken for once they are mirrored.

    Two simple classifiers judge the thumbnails: a nearest neighbour, for shapes, and a linear one,
    for a small mark beside much else.
    """
    sample = train.sample(MAX_IMAGES, 0)
    labels, classes = np.unique(sample.labels, axis=0, return_inverse=True)
    if len(sample) < 2 * MIN_TURNED or sample.marks.thumbnails is None:
        return None
    x = sample.marks.thumbnails[sample.rows].astype("float32").reshape(-1, SIDE, SIDE, 3)
    x -= x.mean(axis=(1, 2), keepdims=True)
    views = np.stack([x, x[:, :, ::-1]]).reshape(2, len(x), -1)
    answers, order = np.empty((2, 2, len(x)), int), np.argsort(classes, kind="stable")
    for known, asked in ((order[::2], order[1::2]), (order[1::2], order[::2])):
        examples, queries = views[0, known], views[:, asked]
        nearness = queries @ examples.T - np.square(examples).sum(axis=1) / 2
        answers[0][:, asked] = classes[known][nearness.argmax(axis=-1)]
        gram = examples.T @ examples
        gram += np.eye(len(gram)) * (np.trace(gram) / len(gram) / 10 + 1)
        weights = np.linalg.solve(gram, examples.T @ (classes[known, None] == range(len(labels))))
        answers[1][:, asked] = (queries @ weights).argmax(axis=-1)

    sizes = np.bincount(classes)[:, None]
    for plain, mirrored in answers:
        gained = np.zeros((len(labels),) * 2)
        np.add.at(gained, (classes, mirrored), 1)
        np.add.at(gained, (classes, plain), -1)
        turns = gained >= np.maximum(0.35 * sizes, np.maximum(1.5 * np.sqrt(sizes), MIN_TURNED))
        if len(pairs := np.argwhere(np.triu(turns & turns.T, 1))):
            return labels[pairs[0, 0]], labels[pairs[0, 1]]
    return None
