"""Three splits that share no image: by each input's content, with its copies on its side."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from mcn_keras.data.copies import connected, copy_keys
from mcn_keras.data.dataset import Source, Split, noun_for
from mcn_keras.data.records import Record
from mcn_keras.suggest import some_of

VALIDATION_SHARE, MAX_VALIDATION_IMAGES = 0.1, 2000
TEST_SHARE, MAX_TEST_IMAGES = 0.15, 10_000
# A key is the lowest of several hashes, so large groups would come first unless it were stirred.
STIR = np.uint64(0x9E3779B97F4A7C15)


class Keyed(NamedTuple):
    """Inputs with one key stay on one side. An earlier run trained on those that are `seen`."""

    split: Split
    keys: np.ndarray
    seen: np.ndarray

    def where(self, mask: np.ndarray) -> "Keyed":
        return Keyed(self.split.subset(np.flatnonzero(mask)), self.keys[mask], self.seen[mask])


def hold_out(whole: Keyed, count: int, for_test: bool) -> tuple[Keyed, Keyed]:
    """The rest, and about `count` inputs drawn evenly from the classes, each of which keeps one.

    Each class is lined up by its keys. The test split takes from one end, and at least once; the
    validation split takes from the other. So a new input moves one or two others at most.
    """
    keys, group, sizes = np.unique(whole.keys, return_inverse=True, return_counts=True)
    _, classes, counts = np.unique(whole.split.strata, return_inverse=True, return_counts=True)
    # A group counts for the rarest class in it.
    strata = np.full(len(keys), len(counts))
    np.minimum.at(strata, group, counts.argsort(kind="stable").argsort()[classes])
    seen = np.bincount(group, whole.seen) > 0
    keys = keys * STIR if for_test else ~(keys * STIR)

    line = np.lexsort((keys, seen, strata))
    keys, seen, strata, sizes = keys[line], seen[line], strata[line], sizes[line]
    totals = np.bincount(strata, sizes)
    ahead = np.cumsum(sizes) - sizes - (np.cumsum(totals) - totals)[strata]
    place = np.where(for_test & (ahead == 0), -1, (ahead + sizes / 2) / totals[strata])
    free = np.flatnonzero(~seen & (ahead + sizes < totals[strata]))
    free = free[np.lexsort((keys[free], place[free]))]
    is_wanted = (np.cumsum(sizes[free]) - sizes[free] / 2 < count) | (place[free] < 0)
    is_wanted[:1] |= count > 0
    is_held = np.isin(group, line[free[is_wanted]])
    return whole.where(~is_held), whole.where(is_held)


@dataclass
class Splitter:
    """Makes a source's stored splits into the three that a run needs.

    Attributes:
        earlier: The record of the run whose model this one starts from.
        repeated: Afterwards, which test inputs repeat training inputs, where splits are kept.
    """

    source: Source
    earlier: Record | None = None
    notes: list[str] = field(default_factory=list)
    repeated: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))

    def split(
        self, stored: dict[str, Split], validation_share: float | None, limit: int | None
    ) -> list[Split]:
        source, parts = self.source, self._apart(self._keyed(stored))
        train, noun = parts.pop("train"), noun_for(source.input_shape)
        if not parts:
            count = min(max(round(TEST_SHARE * len(train.keys)), 1), MAX_TEST_IMAGES)
            train, parts["test"] = hold_out(train, count, for_test=True)
            if not (count := len(parts["test"].keys)):
                raise ValueError(
                    f"None of the {noun} of {source.name} is left to test on: each class has one, "
                    "or one group of copies, or only some that the model has trained on."
                )
            self.notes.append(
                f"There is no test split, so {count} {noun} were held out for testing."
            )
        elif "test" not in parts and source.judges_on_validation:
            given = parts["validation"]
            parts["validation"], parts["test"] = hold_out(given, len(given.keys) // 2, True)
            if not len(parts["test"].keys):
                raise ValueError(f"The validation split of {source.name} is too small to halve.")
            self.notes.append("There is no test split, so half of the validation split is one.")
        elif "test" not in parts:
            parts["test"] = parts.pop("validation")
            self.notes.append("There is no test split, so the validation split serves as one.")

        if "validation" not in parts:
            count = min(round(VALIDATION_SHARE * len(train.keys)), MAX_VALIDATION_IMAGES)
            count = min(count, limit or count)
            if validation_share is not None:
                count = round(validation_share * len(train.keys))
            train, parts["validation"] = hold_out(train, count, for_test=False)
        elif validation_share is not None:
            self.notes.append(
                "The data has its own validation split, so validation_share is not used."
            )
        if limit is not None:
            train = train.where(np.isin(train.split.rows, limited(train.split, limit).rows))
        self.repeated = np.isin(parts["test"].keys, train.keys) | parts["test"].seen
        return [train.split, parts["validation"].split, parts["test"].split]

    def _keyed(self, stored: dict[str, Split]) -> dict[str, Keyed]:
        splits = list(stored.values())
        if self.earlier:
            keys, seen = self.earlier.keys_and_trained(splits)
        else:
            keys, seen = copy_keys(splits), [np.zeros(len(split), bool) for split in splits]
        if self.source.task == "classification":
            self._name_conflicts(splits, np.concatenate(keys))
        if splits[0].marks.groups is not None:
            groups = np.concatenate([split.marks.groups[split.rows] for split in splits])  # type: ignore[index]
            joined = _joined(np.concatenate(keys), groups)
            keys = np.split(joined, np.cumsum([len(split) for split in splits])[:-1])
        return dict(zip(stored, map(Keyed, splits, keys, seen), strict=True))

    def _name_conflicts(self, splits: list[Split], keys: np.ndarray) -> None:
        labels = np.concatenate([split.labels for split in splits])
        _, first, group = np.unique(keys, return_index=True, return_inverse=True)
        starts = np.cumsum([0, *map(len, splits)])

        def described(place: np.intp) -> str:
            split = splits[part := np.searchsorted(starts, place, "right") - 1]
            row = split.rows[place - starts[part]]
            name = split.marks.files[row] if split.marks.files else f"{split.origin} row {row}"
            return f"{name} ({self.source.class_names[labels[place]]})"

        if len(odd := np.flatnonzero(labels != labels[first[group]])):
            pairs = (f"{described(first[group[x]])} and {described(x)}" for x in odd)
            self.notes.append(f"Copies with different labels: {some_of(pairs, len(odd), '; ')}.")

    def _apart(self, parts: dict[str, Keyed]) -> dict[str, Keyed]:
        """Leaves out what a given split shares with a later one, or with an earlier run."""
        if self.source.keep_splits:
            return parts
        later, noun = np.zeros(0, "uint64"), noun_for(self.source.input_shape)
        for name in reversed(self.source.splits):
            part = parts[name]
            shared = "repeat a held-out one" + " or share its group" * (
                part.split.marks.groups is not None
            )
            seen, repeats = part.seen & (name != "train"), np.isin(part.keys, later)
            for unwanted, cause in ((seen, "were trained on before"), (repeats & ~seen, shared)):
                if count := int(unwanted.sum()):
                    self.notes.append(f"Left out {count} {name} {noun} that {cause}.")
            parts[name] = part.where(~seen & ~repeats)
            if not len(parts[name].keys) and len(part.keys):
                raise ValueError(f"No {name} {noun} are left. {self.notes[-1]}")
            later = np.concatenate([later, parts[name].keys])
        return parts


def limited(train: Split, limit: int) -> Split:
    if limit < (classes := len(np.unique(train.strata))):
        raise ValueError(f"A limit of {limit} images cannot cover the {classes} classes.")
    return train.sample(limit, 0)


def _joined(keys: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """One key for all that copies and the user's groups tie together: a group's own, if any."""
    grouped = groups != 0
    named, of_group = np.unique(groups[grouped], return_inverse=True)
    copies, node = np.unique(keys, return_inverse=True)
    node += len(named)
    leaders = connected(len(named) + len(copies), of_group, node[grouped])
    return np.concatenate([named, copies])[leaders[node]]


def held_out_of(split: Split, source: Source, record: Record) -> tuple[Split, np.ndarray]:
    """What is left to score a run's model on, and which of it repeats what that trained on."""
    _, (seen,) = record.keys_and_trained([split := replace(split, marks=split.found_marks())])
    if source.scored_split == "train":
        seen |= np.isin(split.marks.hashes[split.rows], record.validated)
    elif source.keep_splits:
        return split, seen
    return split.subset(np.flatnonzero(~seen)), seen[~seen]
