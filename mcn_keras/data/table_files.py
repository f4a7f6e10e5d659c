"""A table as people save it, read into a frame of text whose index is the line numbers."""

import csv
import itertools
import re
from collections import Counter
from pathlib import Path

import pandas as pd

from mcn_keras.data.image_files import has_image_suffix

MAX_BYTES = 512 * 2**20
HEAD_LINES = 100
SPACES = r"\s+"
TOTAL = re.compile(r"((grand|sub) ?)?(totals?|sum|average|mean):?", re.IGNORECASE)
SEPARATORS = ("\t", ";", ",", "|", SPACES)


class OneColumn(ValueError):
    """Such as a list of files with no labels."""


def read_table(path: Path) -> pd.DataFrame:
    """The cells, stripped, without empty rows and columns, a title or a total."""
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(
            f"{path} is past the limit of {MAX_BYTES // 2**20} MiB for a table. Keep that many "
            "numbers as an .npz file."
        )
    try:
        with path.open(encoding="utf-8-sig") as file:
            head = [x for x in itertools.islice(file, HEAD_LINES) if x.strip()]
        skipped = int(bool(head) and head[0].lower().startswith("sep="))  # A hint for Excel.
        separator, width = _layout(head[skipped:])
        if separator == SPACES and any(has_image_suffix(word) for word in head[-1].split()):
            cells = _listed_files(path)
        else:
            cells = pd.read_csv(
                path,
                sep=separator,
                names=range(width),
                skiprows=skipped,
                dtype=str,
                encoding="utf-8-sig",
                keep_default_na=False,
                skipinitialspace=True,
                skip_blank_lines=False,
            )
    except UnicodeDecodeError:
        raise ValueError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from None
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path} cannot be read as a table: {str(error).strip()}") from None
    cells = cells.set_axis(range(1 + skipped, 1 + skipped + len(cells)))
    cells = cells.fillna("").apply(lambda column: column.str.strip())
    if separator != ",":
        cells = cells.apply(_with_decimal_points)
    return _without_margins(cells, path)


def _layout(lines: list[str]) -> tuple[str, int]:
    """The separator that gives most lines the same number of cells, and the most cells it gives."""

    def counts(separator: str) -> list[int]:
        rows = (
            map(str.split, lines) if separator == SPACES else csv.reader(lines, delimiter=separator)
        )
        return list(map(len, rows))

    def evenness(separator: str) -> float:
        several = Counter(count for count in counts(separator) if count > 1)
        # Spaces also lie inside cells, so they count only where little else does.
        return max(several.values(), default=0) / (2 if separator == SPACES else 1)

    if not lines:
        raise ValueError("it is empty.")
    separator = max(SEPARATORS, key=evenness)
    return separator, max(counts(separator))


def _listed_files(path: Path) -> pd.DataFrame:
    """A list that is split by spaces, though its file names may hold spaces too."""
    rows = []
    for line in path.read_text(encoding="utf-8-sig").split("\n"):
        words = [word.strip('"') for word in line.split()]
        last = next((n for n, word in enumerate(words) if has_image_suffix(word)), 0)
        is_first = last < len(words) - 1  # Otherwise the label comes before the file.
        rows.append([" ".join(words[: last + 1]), *words[last + 1 :]] if is_first else words)
    return pd.DataFrame(itertools.zip_longest(*rows, fillvalue=""), dtype=str).T


def _with_decimal_points(column: pd.Series) -> pd.Series:
    """A comma marks decimals, unless it could as well mark thousands in every cell."""
    commas = column[column.str.contains(",", regex=False)]
    numbers = commas[commas.str.fullmatch(r"[-+]?\d+,\d+([eE][-+]?\d+)?")]
    if numbers.str.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}").all():
        return column
    return column.mask(column.index.isin(numbers.index), numbers.str.replace(",", "."))


def _without_margins(cells: pd.DataFrame, path: Path) -> pd.DataFrame:
    filled = (cells != "").sum(axis=1)
    first = cells.iloc[:, 0]
    is_content = ((filled > 1) | first.map(has_image_suffix)) & ~first.str.startswith("# ")
    cells = cells[(filled > 0) & is_content.cummax()]
    cells = cells.iloc[:-1] if len(cells) and TOTAL.fullmatch(cells.iat[-1, 0]) else cells
    cells = cells.loc[:, (cells != "").any()]
    if cells.shape[1] < 2:
        raise OneColumn(f"{path} is not a table with two columns or more.")
    return cells


def as_cells(frame: pd.DataFrame) -> pd.DataFrame:
    """A DataFrame as `read_table` would give it, but with its own column names."""
    cells = frame.astype(object).where(frame.notna(), "").map(lambda x: str(x).strip())
    return cells.set_axis(range(len(cells))).set_axis(list(map(str, frame.columns)), axis=1)


def numbers_in(column: pd.Series) -> pd.Series:
    """NaN where a cell holds no number."""
    numbers = pd.to_numeric(column, errors="coerce").astype(float)
    truths = column[numbers.isna()].str.lower().map({"true": 1.0, "false": 0.0})
    return numbers.fillna(truths)


def with_header(cells: pd.DataFrame, is_first_a_file: bool = False) -> tuple[pd.DataFrame, bool]:
    """Names the columns by the first row if it is a header, and otherwise by number from 1."""
    first, rest = cells.iloc[0], cells.iloc[1:]
    rest = rest[(rest != first).any(axis=1)]  # Files that were joined repeat their header.
    sample = rest.iloc[:1000]
    is_word = numbers_in(first).isna() & (first != "")
    over_numbers = is_word & (sample.apply(numbers_in).notna().mean() > 0.9)
    all_new = (is_word | (first == "")).all() and not (sample == first)[is_word.index[is_word]].any(
        axis=None
    )
    counts = [x for x in first if x] == list(map(str, range((first != "").sum()))) and len(
        first
    ) > 2
    names_a_file = is_first_a_file or any(map(has_image_suffix, first))
    if names_a_file or not (over_numbers.any() or all_new or counts):
        return cells.set_axis([str(n + 1) for n in range(cells.shape[1])], axis=1), False
    names = [re.sub(r"\s+", " ", name) or f"Unnamed: {n}" for n, name in enumerate(first)]
    return rest.set_axis(names, axis=1), True
