"""A cache that is bounded by the size of its values."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

ValueT = TypeVar("ValueT")


class SizedLruCache(Generic[ValueT]):
    """Evicts the least recently used entries to stay within `max_bytes`. It is safe to use from several threads.

    Attributes:
        byte_count: The total size of the entries.
        hit_count: The number of calls of `get` that found their key.
        miss_count: The number that did not.
    """

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.byte_count = 0
        self.hit_count = 0
        self.miss_count = 0
        self._entries: OrderedDict[Hashable, tuple[ValueT, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> ValueT | None:
        """Return the value of `key`, or None if it is not cached."""
        with self._lock:
            entry = self._entries.get(key)
            if entry is None:
                self.miss_count += 1
                return None
            self.hit_count += 1
            self._entries.move_to_end(key)
            return entry[0]

    def put(self, key: Hashable, value: ValueT, byte_count: int) -> None:
        """Store `value`, unless `key` is cached already or `byte_count` alone exceeds the limit."""
        with self._lock:
            if key in self._entries or byte_count > self.max_bytes:
                return
            self._entries[key] = value, byte_count
            self.byte_count += byte_count
            while self.byte_count > self.max_bytes:
                _, (_, evicted_bytes) = self._entries.popitem(last=False)
                self.byte_count -= evicted_bytes
