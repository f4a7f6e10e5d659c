"""Threads that work ahead of a consumer."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def map_ahead[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int, chunk: int = 1
) -> Iterator[Result]:
    """`map`, in order, on threads. Unlike `Executor.map`, it holds only a few results at once."""
    pending: deque[Future[list[Result]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for group in itertools.batched(items, chunk):
            pending.append(pool.submit(list, map(function, group)))
            if len(pending) > 2 * threads:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
