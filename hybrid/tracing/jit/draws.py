"""The keys that a graph's kernels draw. Each run draws its own, after the function has returned.

That is too late if the function also uses the generator, as by seeding it between two calls. So keys are drawn while it
is traced too, and the generators are then put back, unless it turns out that Python has used one in between.
"""

import pickle
from collections.abc import Callable
from typing import Any

from hybrid.dispatch import keys
from hybrid.runtime import generators
from hybrid.runtime.buffers import Array


class Draws:
    def __init__(self) -> None:
        self.is_shared = False  # with Python. The graph then serves one call, which has the keys of the trace
        self._first: dict[int, tuple[Any, object]] = {}  # each generator, with its state before its first key
        self._latest: dict[int, bytes] = {}

    def next_from(self, generator: Any) -> Callable[[], Array]:
        """What gives the key in a run."""
        if not (keys.is_global(generator) or generators.is_plain(generator)):
            return lambda: keys.drawn(generator)
        self._note_use(generator)
        self._first.setdefault(id(generator), (generator, generators.state_of(generator)))
        traced = keys.drawn(generator)
        self._latest[id(generator)] = _spelled(generator)
        return lambda: traced if self.is_shared else keys.drawn(generator)

    def finish(self) -> None:
        for generator, _ in self._first.values():
            self._note_use(generator)
        for generator, state in () if self.is_shared else self._first.values():
            generators.restore(generator, state)

    def _note_use(self, generator: Any) -> None:
        self.is_shared |= id(generator) in self._latest and self._latest[id(generator)] != _spelled(generator)


def _spelled(generator: Any) -> bytes:
    return pickle.dumps(generators.state_of(generator))
