"""The splits of a format 1 run, which drew them by position and did not record them."""

from dataclasses import replace

import numpy as np

from mcn_keras.data.dataset import Dataset, InputShape, Source, Split
from mcn_keras.data.load import as_dataset, read_all
from mcn_keras.data.splitting import limited


def format1_dataset(
    source: Source, shape: InputShape, limit: int | None, validation_share: float | None
) -> Dataset:
    source = replace(source, pixel_range=None)
    stored = read_all(source, shape := source.filled(shape))
    if not source.named and source.class_names[0] == "1":  # Such labels added a class 0.
        source = replace(source, class_names=("0", *source.class_names))
        stored = {name: replace(split, labels=split.labels + 1) for name, split in stored.items()}
    train, test = stored["train"], stored.pop(source.scored_split)
    if source.scored_split == "train":
        train, test = _hold_out(train, min(max(round(0.15 * len(train)), 1), 10_000))
    count = min(round(0.1 * len(train)), 2000, limit or 2000)
    if (validation := stored.get("validation")) is None:
        wanted = count if validation_share is None else round(validation_share * len(train))
        train, validation = _hold_out(train, wanted)
    train = train if limit is None else limited(train, limit)
    return as_dataset(source, shape, [train, validation, test], source.notes)


def _hold_out(split: Split, count: int) -> tuple[Split, Split]:
    order, cut = split.stratified_order(0), max(len(split) - count, len(np.unique(split.strata)))
    return split.subset(np.sort(order[:cut])), split.subset(np.sort(order[cut:]))
