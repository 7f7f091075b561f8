"""A collection whose items can be found by any of several keys."""

import itertools
from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterable
from typing import Generic, NamedTuple, TypeVar

from otel_agent.base import native

T = TypeVar("T", bound=Hashable)


class _Entry(NamedTuple):
    """The keys and the size of one item."""

    keys: set[Hashable]
    size: int


class Indexed(Generic[T]):
    """Keeps items in their order of arrival, each under any number of keys. Threads may share it.

    No operation takes longer as it grows, so thousands of agents can run side by side.
    """

    def __init__(self) -> None:
        self.size = 0  # the sum of the sizes that were given
        self._entries: OrderedDict[T, _Entry] = OrderedDict()
        self._by_key: dict[Hashable, dict[T, None]] = {}  # each inner dict is an ordered set
        self._lock = native.RLock()

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, item: object) -> bool:
        return item in self._entries

    def add(self, item: T, keys: Iterable[Hashable] = (), size: int = 0) -> None:
        """Add an item as the newest. If it is there already, these keys replace its old ones."""
        entry = _Entry(set(keys), size)
        with self._lock:
            self.remove(item)
            self._entries[item] = entry
            self.size += size
            for key in entry.keys:
                self._by_key.setdefault(key, {})[item] = None

    def remove(self, item: T) -> bool:
        """Remove an item, and return whether it was there."""
        with self._lock:
            entry = self._entries.pop(item, None)
            if entry is None:
                return False
            self.size -= entry.size
            self._remove_from_index(item, entry.keys)
            return True

    def remove_keys(self, item: T, keys: Collection[Hashable]) -> None:
        """Remove some of an item's keys. The item keeps its place in the order."""
        with self._lock:
            self._entries[item].keys.difference_update(keys)
            self._remove_from_index(item, keys)

    def newest(self, key: Hashable, limit: int) -> list[T]:
        """Return up to `limit` of the items under this key, the newest first."""
        with self._lock:
            return list(itertools.islice(reversed(self._by_key.get(key, {})), limit))

    def keys_of(self, item: T) -> set[Hashable]:
        return self._entries[item].keys

    def oldest_beyond(self, max_items: int, max_size: int) -> T | None:
        """Return the oldest item if the items exceed either bound, and otherwise None.

        The newest item is never returned for its size alone.
        """
        with self._lock:
            is_too_large = self.size > max_size and len(self._entries) > 1
            if is_too_large or len(self._entries) > max_items:
                return next(iter(self._entries))
            return None

    def trim(self, max_items: int, max_size: int) -> int:
        """Remove the oldest items until the rest fit the bounds. Return how many were removed."""
        removed = 0
        while True:
            oldest = self.oldest_beyond(max_items, max_size)
            if oldest is None:
                return removed
            if self.remove(oldest):  # another thread may have been first
                removed += 1

    def all(self) -> list[T]:
        """Return every item, the oldest first."""
        with self._lock:
            return list(self._entries)

    def _remove_from_index(self, item: T, keys: Iterable[Hashable]) -> None:
        for key in keys:
            items = self._by_key[key]
            del items[item]
            if not items:
                del self._by_key[key]
