"""Finding the images that are copies or near-copies of one another."""

import hashlib
import zipfile
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from mcn_keras.data.cache import cache_root
from mcn_keras.data.dataset import Split
from mcn_keras.files import replacing

# Two thumbnails are near-copies if their distance is under both of these shares: of the distance
# within which a tenth of the other images lie, and of their own contrast.
OF_SPREAD, OF_CONTRAST = 0.2, 0.3
ANCHORS, DIMENSIONS, NEIGHBOURS, CHUNK = 256, 10, 6, 4096
# A larger set, or one that fills most of a class, is taken for images that merely look alike.
MAX_BURST, MIN_LOOKALIKES = 40, 6
MIN_TO_CACHE = 5000


def copy_keys(splits: Sequence[Split]) -> list[np.ndarray]:
    """For each input, the lowest hash among it and its copies in all these splits."""
    hashes = np.concatenate([split.marks.hashes[split.rows] for split in splits])
    keys, first, node = np.unique(hashes, return_index=True, return_inverse=True)
    if all(split.marks.thumbnails is not None for split in splits):
        keys = keys[_cached_leaders(splits, keys, first)]
    return np.split(keys[node], np.cumsum([len(split) for split in splits])[:-1])


def _cached_leaders(splits: Sequence[Split], keys: np.ndarray, first: np.ndarray) -> np.ndarray:
    strata = np.concatenate([split.strata for split in splits])[first]
    facts = [keys, strata, splits[0].marks.thumbnails[:16], np.array([OF_SPREAD, OF_CONTRAST])]  # type: ignore[index]
    path = (
        cache_root() / "copies" / hashlib.sha256(b"".join(x.tobytes() for x in facts)).hexdigest()
    )
    with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), np.load(path) as stored:
        return stored["leaders"]
    thumbnails = np.concatenate([split.marks.thumbnails[split.rows] for split in splits])  # type: ignore[index]
    leaders = _leaders(thumbnails, first, strata, np.bincount(strata + 1)[strata + 1])
    if len(keys) >= MIN_TO_CACHE:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as file:
                np.savez(file, leaders=leaders)
    return leaders


def _leaders(
    thumbnails: np.ndarray, rows: np.ndarray, strata: np.ndarray, class_sizes: np.ndarray
) -> np.ndarray:
    """For each of these rows, the position of the first one that it is a near-copy of."""
    leaders = connected(len(rows), *_near_pairs(thumbnails, rows))
    sizes, by_leader = np.bincount(leaders), np.argsort(leaders, kind="stable")
    ends = np.cumsum(sizes)
    is_wide = (sizes > MAX_BURST) | (2 * sizes > class_sizes[: len(sizes)])
    for leader in np.flatnonzero(is_wide & (sizes >= MIN_LOOKALIKES) & (sizes < len(rows))):
        # Measured against one another, look-alikes come apart, and their own copies do not.
        own = by_leader[ends[leader] - sizes[leader] : ends[leader]]
        leaders[own] = own[_leaders(thumbnails, rows[own], strata[own], class_sizes[own])]
    return leaders


def connected(count: int, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """For each of `count` nodes, the lowest one that these edges join it to."""
    from scipy import sparse

    edges = sparse.coo_array((np.ones(len(starts), bool), (starts, ends)), (count, count))
    parts = sparse.csgraph.connected_components(edges, directed=False)[1]
    return np.unique(parts, return_index=True)[1][parts]


def _near_pairs(thumbnails: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A tree over a few principal components proposes pairs, and whole thumbnails decide."""
    from scipy.spatial import KDTree

    # The rows are in the order of their hashes, so these are a sample that seldom changes.
    anchors = thumbnails[rows[:ANCHORS]].astype(float)
    basis = np.linalg.svd(anchors - anchors.mean(axis=0), full_matrices=False)[2][:DIMENSIONS].T
    rank = min(max(len(anchors) // 10, MIN_LOOKALIKES), len(anchors) - 1)
    points, radii = np.empty((len(rows), basis.shape[1])), np.empty(len(rows))
    for start in range(0, len(rows), CHUNK):
        x = thumbnails[rows[part := np.arange(start, min(start + CHUNK, len(rows)))]].astype(float)
        squares = np.square(x).sum(axis=1)
        to_anchors = np.square(anchors).sum(axis=1) - 2 * x @ anchors.T
        spread = np.sqrt(squares + np.partition(to_anchors, rank, axis=1)[:, rank])
        sums = np.stack([x[:, channel::3].sum(axis=1) for channel in range(3)])
        contrast = np.sqrt(squares - np.square(sums).sum(axis=0) / (x.shape[1] // 3))
        points[part], radii[part] = (
            x @ basis,
            np.minimum(OF_SPREAD * spread, OF_CONTRAST * contrast),
        )

    tree, pairs = KDTree(points), []
    for part in np.array_split(np.argsort(radii), 1 + len(rows) // CHUNK):
        options = {"eps": 1.0, "distance_upper_bound": 2 * radii[part].max(), "workers": -1}
        distances, found = tree.query(points[part], NEIGHBOURS, **options)
        places, ranks = np.nonzero((distances < radii[part, None]) & (found != part[:, None]))
        a, b = part[places], found[places, ranks]
        gaps = np.linalg.norm(thumbnails[rows[a]].astype(float) - thumbnails[rows[b]], axis=1)
        pairs.append(np.stack([a, b])[:, gaps < np.minimum(radii[a], radii[b])])
    starts, ends = np.concatenate(pairs, axis=1)
    return starts, ends
