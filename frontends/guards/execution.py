"""Which code really ran during a trace. What a function could have touched, but did not, does no harm."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

_HOOKS: Any = ((sys.gettrace, sys.settrace), (sys.getprofile, sys.setprofile))


class Execution:
    """Until it has watched a run, any code may have run."""

    def __init__(self) -> None:
        self.is_known = False
        self._called: set[int] = set()  # code goes by its identity, which is much quicker than its hash
        self._lines: dict[int, set[int | None]] = {}

    def ran(self, code: CodeType, line: int | None = None) -> bool:
        lines = self._lines.get(id(code))
        return not self.is_known or (id(code) in self._called and (not lines or line is None or line in lines))

    @contextmanager
    def watch(self, by_line: Iterable[int]) -> Iterator[None]:
        """A debugger, a profiler or coverage keeps its hook. The second hook sees calls, but not lines."""
        free = [(get, install) for get, install in _HOOKS if get() is None or _watcher(get())]
        if not free:
            yield
            return
        get, install = free[0]
        outer = _watcher(previous := get())
        self._lines = {code: set() for code in by_line} | (outer._lines if outer else {})
        install(hook := self._on_call)
        try:
            yield
        finally:
            if get() is hook:  # or else a debugger has taken over
                install(previous)
                self.is_known = True
            if outer:
                outer._called |= self._called

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        self._called.add(code := id(frame.f_code))
        return self._on_line if code in self._lines else None

    def _on_line(self, frame: FrameType, event: str, argument: object) -> Any:
        self._lines[id(frame.f_code)].add(frame.f_lineno)
        return self._on_line


def _watcher(hook: object) -> Execution | None:
    """Traces nest."""
    owner = getattr(hook, "__self__", None)
    return owner if isinstance(owner, Execution) else None
