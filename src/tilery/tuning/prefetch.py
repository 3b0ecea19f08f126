"""Producing items in a background thread while the caller consumes them."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor

#: Items that arrive within this interval are in the same batch.
_BATCH_INTERVAL_SECONDS = 0.01


def prefetch_batches[Item](items: Iterator[Item]) -> Generator[list[Item], None, None]:
    """Yield `items` in batches of all that are ready."""
    ready: queue.SimpleQueue[Item | None] = queue.SimpleQueue()
    stop = threading.Event()

    def produce_items() -> None:
        try:
            for item in items:
                ready.put(item)
                if stop.is_set():
                    return
        finally:
            ready.put(None)

    with ThreadPoolExecutor(1) as executor:
        producer, batch = executor.submit(produce_items), list[Item]()
        try:
            while (item := ready.get()) is not None:
                batch.append(item)
                if ready.empty():
                    time.sleep(_BATCH_INTERVAL_SECONDS)
                if ready.empty():
                    yield batch
                    batch = []
            producer.result()
            yield batch
        finally:
            stop.set()
