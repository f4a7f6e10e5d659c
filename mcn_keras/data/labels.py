"""Arrays of labels in any usual form, and the task that they imply."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mcn_keras.suggest import some_of

# More distinct whole numbers than this, with gaps between them, are quantities.
MAX_SCATTERED_CLASSES = 20


class Labels(NamedTuple):
    """`arrays` holds class numbers, or for the other tasks a column for each of `names`."""

    task: str
    names: tuple[str, ...]
    arrays: dict[str, np.ndarray]
    named: bool
    notes: list[str]
    one_hot: bool = False


def read_labels(
    given: dict[str, np.ndarray], names: ArrayLike | None, task: str | None, of_images: bool
) -> Labels:
    arrays = {key: _checked(value, key) for key, value in given.items()}
    (first_key, first), *_ = arrays.items()
    is_text = any(y.dtype.kind == "U" for y in arrays.values())
    if not task:
        keep_classes = of_images or names is not None
        task = "classification" if is_text else implied_task(first, first_key, keep_classes)
    if task == "classification":
        classes = {key: _as_classes(y, key) for key, y in arrays.items()}
        notes: list[str] = []
        titles, numbered = _number_classes(classes, names, notes)
        named = names is not None or (is_text and not all(map(str.isdecimal, titles)))
        return Labels(task, titles, numbered, named, notes, first.ndim == 2)
    columns = {key: y.reshape(len(y), -1) for key, y in arrays.items()}
    count = columns[first_key].shape[1]
    if is_text or (task == "multilabel" and count == 1):
        wanted = "a column of 0 and 1 for each label" if task == "multilabel" else "numbers"
        raise ValueError(f"For the task {task}, {first_key} must hold {wanted}.")
    for key, y in columns.items():
        if y.shape[1] != count:
            raise ValueError(f"{key} has {y.shape[1]} columns, but {first_key} has {count}.")
        if task == "multilabel":
            check_rows(np.isin(y, (0, 1)), y, key, "but each label must be 0 or 1")
    titles = tuple(map(str, range(count) if names is None else _as_text(np.ravel(names))))
    if len(titles) != count or len(set(titles)) < count:
        raise ValueError(f"class_names must name each of the {count} columns of {first_key} once.")
    return Labels(task, titles, columns, names is not None, [])


def same_spelling(names: Iterable[str], notes: list[str]) -> list[str]:
    """Each name as it is most often written, where some differ only in spaces or letter case.

    Single letters keep their case, since a data set of characters has both.
    """
    # macOS writes "é" as two characters, other systems as one.
    names = [unicodedata.normalize("NFC", name) for name in names]
    usual: dict[str, str] = {}
    spelling = {}
    for name, _ in Counter(names).most_common():
        tidy = " ".join(name.split()) or name
        spelling[name] = usual.setdefault(tidy.casefold() if len(tidy) > 1 else tidy, tidy)
    if merged := [f"{x!r} as {to!r}" for x, to in spelling.items() if x.strip() != to]:
        notes.append(f"Spellings of one class were joined: {some_of(merged)}.")
    return [spelling[name] for name in names]


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    names = sorted(names)
    is_numbered = all(re.fullmatch(r"-?\d+", name) for name in names)
    return tuple(sorted(names, key=int) if is_numbered else names)


def check_rows(valid: np.ndarray, values: np.ndarray, key: str, complaint: str) -> None:
    if not valid.all():
        place = np.unravel_index(valid.argmin(), valid.shape)
        index = ", ".join(map(str, place))
        raise ValueError(f"{key}[{index}] is {values[place]}, {complaint} (row {place[0]}).")


def check_finite(values: np.ndarray, key: str) -> None:
    valid = np.abs(values) <= np.finfo("float32").max
    check_rows(valid, values, key, "but must be a finite number")


def _checked(labels: np.ndarray, key: str) -> np.ndarray:
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.dtype.kind == "O":
        # As pandas gives them: text, or numbers, with None or NaN where one is missing.
        missing = np.vectorize(
            lambda x: str(x) in ("None", "nan", "<NA>") and not isinstance(x, str)
        )
        check_rows(~missing(labels), labels, key, "but every row needs a label")
        labels = np.array(labels.tolist())
    is_number = labels.dtype.kind in "buif"
    if labels.ndim not in ((1, 2) if is_number else (1,)):
        raise ValueError(
            f"{key} must hold a label, or a row of numbers, for each input. It has shape "
            f"{labels.shape}."
        )
    if not is_number:
        return _as_text(labels)
    check_finite(labels, key)
    return labels


def implied_task(labels: np.ndarray, key: str, keep_classes: bool) -> str:
    if labels.ndim == 2 and np.isin(labels, (0, 1)).all():
        return "classification" if (labels.sum(axis=1) == 1).all() else "multilabel"
    if labels.ndim == 2:
        if (labels >= 0).all() and np.allclose(labels.sum(axis=1), 1, atol=1e-3):
            raise ValueError(
                f"The rows of {key} sum to 1 but are not one-hot. Give each input one class, or "
                "set the task to regression."
            )
        return "regression"
    values = np.unique(labels.astype(float))
    if (values % 1 != 0).mean() > 0.5:
        return "regression"
    is_scattered = values[0] < 0 or len(values) < 0.9 * values[-1]
    is_quantity = len(values) > MAX_SCATTERED_CLASSES and is_scattered and not keep_classes
    return "regression" if is_quantity else "classification"


def _as_classes(labels: np.ndarray, key: str) -> np.ndarray:
    if labels.dtype.kind == "U":
        return labels
    if labels.ndim == 2:
        one_hot = ((labels == 1).sum(axis=1) == 1) & ((labels != 0).sum(axis=1) == 1)
        if not one_hot.all():
            raise ValueError(
                f"{key} has shape {labels.shape}, but its row {one_hot.argmin()} is not one-hot."
            )
        return labels.argmax(axis=1)
    valid = (labels >= 0) & (labels < 2**31) & (labels % 1 == 0)
    check_rows(
        valid,
        labels,
        key,
        "out of range: unless the task is regression, labels are whole numbers from 0",
    )
    return labels.astype("int64")


def _as_text(values: np.ndarray) -> np.ndarray:
    return np.char.decode(values, "utf-8") if values.dtype.kind == "S" else values.astype(str)


def _number_classes(
    labels: dict[str, np.ndarray], given_names: ArrayLike | None, notes: list[str]
) -> tuple[tuple[str, ...], dict[str, np.ndarray]]:
    """The class names, and the labels as positions among them."""
    is_text = {values.dtype.kind == "U" for values in labels.values()}
    if len(is_text) > 1:
        raise ValueError(f"{' and '.join(labels)} must all be numbers or all be names.")
    if is_text == {True} and given_names is None:
        spelt = same_spelling(np.concatenate(list(labels.values())).tolist(), notes)
        parts = np.split(np.array(spelt), np.cumsum([len(x) for x in labels.values()])[:-1])
        labels = dict(zip(labels, parts, strict=True))
    first_key, first = next(iter(labels.items()))
    starts_at_one = is_text == {False} and int(min(x.min() for x in labels.values())) == 1
    if given_names is not None:
        names, origin = _as_text(np.ravel(given_names)).tolist(), "class_names"
        if len(set(names)) < len(names):
            raise ValueError(f"class_names repeats {max(names, key=names.count)!r}.")
        starts_at_one = starts_at_one and int(first.max()) == len(names)
    elif is_text == {True}:
        names, origin = list(in_order(set(first.tolist()))), first_key
    else:
        count, used = int(first.max()) + 1, len(np.unique(first))
        if first_key == "y_train" and count > 2 * used:
            raise ValueError(
                f"y_train has {used} different labels, yet they reach {count - 1}, which is out of "
                "range. Number the classes from 0, add class_names, or set the task to regression."
            )
        names, origin = (
            [str(number) for number in range(starts_at_one, min(count, 2**20))],
            first_key,
        )
    position = {name: index for index, name in enumerate(names)}
    numbered = {}
    for key, values in labels.items():
        numbers = (
            np.array([position.get(v, len(names)) for v in values])
            if True in is_text
            else values - starts_at_one
        )
        if numbers.max() >= len(names):
            row = int((numbers >= len(names)).argmax())
            raise ValueError(
                f"{key}[{row}] is {values[row].item()!r}, out of range for the {len(names)} "
                f"classes of {origin} ({some_of(names)})."
            )
        numbered[key] = numbers
    return tuple(names), numbered
