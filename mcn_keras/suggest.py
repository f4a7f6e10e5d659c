"""Spelling help for error messages."""

import difflib
import itertools
from collections.abc import Iterable


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest choice; empty if none is near."""
    nearest = difflib.get_close_matches(word.lower(), list(choices), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def some_of(
    items: Iterable[str], count: int | None = None, separator: str = ", ", most: int = 5
) -> str:
    """The first few, and how many more there are. With `count`, only those few are made."""
    items = list(items) if count is None else items
    more = (len(items) if count is None else count) - most  # type: ignore[arg-type]
    return separator.join(itertools.islice(items, most)) + (f" and {more:,} more" * (more > 0))
