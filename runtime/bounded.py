"""The one kind of cache in memory."""

from contextlib import suppress
from typing import Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class BoundedCache(dict[K, V]):
    """A dict of at most `most` items, in which a new one pushes out the oldest. Reading costs what a dict's does.

    Any thread may add an item, by assignment or with `setdefault`. It has no lock that a fork could leave held.
    """

    __slots__ = ("most",)

    def __init__(self, most: int) -> None:
        self.most = most

    def __setitem__(self, key: K, value: V) -> None:
        super().__setitem__(key, value)
        self._evict()

    def setdefault(self, key: K, value: V, /) -> V:
        """Threads that race to add one key all get the first one's value."""
        kept = super().setdefault(key, value)
        self._evict()
        return kept

    def _evict(self) -> None:
        while len(self) > self.most:
            with suppress(KeyError, RuntimeError, StopIteration):  # another thread changed it in between
                del self[next(iter(self))]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle starts empty."""
        return type(self), (self.most,)
