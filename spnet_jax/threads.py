"""Working ahead in threads. Decoding and resizing release the GIL, so no processes are needed."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")


def default_threads() -> int:
    return min(os.cpu_count() or 1, 16)


def map_ahead(function: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
    """`map` in threads and in order, never more than one item a thread ahead of the consumer."""
    threads = default_threads()
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[B]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
