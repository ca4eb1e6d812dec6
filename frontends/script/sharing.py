"""Tensors that share memory in Python but not here, or the other way round. A write that could tell is refused."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from hybrid.errors import CompileError, Span
from hybrid.ir.nodes import Buffer


class Sharing:
    def __init__(self) -> None:
        self.writes: list[tuple[Buffer, Span | None]] = []  # the user's own, in the order of the text
        self._links: list[tuple[str, Sequence[Buffer], int]] = []
        self._reads: list[tuple[Buffer, int, int]] = []  # the arguments of each `_read`
        self._depth = 0  # of loops

    @contextmanager
    def unseen(self) -> Iterator[None]:
        """Writes in here are ours."""
        count = len(self.writes)
        yield
        del self.writes[count:]

    def perhaps_copied(self, source: Buffer) -> Callable[[], None]:
        """For a view that NumPy may have made a copy. Gives what to call whenever the view is read."""
        return partial(self._read, source, len(self.writes), self._depth)

    def _read(self, source: Buffer, first_write: int, depth: int) -> None:
        self._reads.append((source, first_write, depth))
        for buffer, span in self.writes[first_write:]:
            if buffer is source:
                problem = "this writes a tensor whose reshape is read later, and NumPy may have made that a copy"
                remedy = "Reshape it again after the write, or take a `.copy()` of the reshape."
                raise CompileError(problem, span, remedy)

    @contextmanager
    def loop(self) -> Iterator[None]:
        """What a loop reads of older views, its next iteration reads after all its writes."""
        first_read, self._depth = len(self._reads), self._depth + 1
        yield
        self._depth -= 1
        for source, first_write, depth in set(self._reads[first_read:]):
            if depth <= self._depth:
                self._read(source, first_write, depth)

    def link(self, variable: str, buffers: Sequence[Buffer], first_write: int) -> None:
        """They are one in Python, but copies here: see `carried`."""
        self._links.append((variable, buffers, first_write))

    def partners(self, buffer: Buffer) -> list[Buffer]:
        """The buffer, and those that Python might have in the same memory."""
        found = [buffer]
        for each in found:
            linked = dict.fromkeys(other for _, buffers, _ in self._links if each in buffers for other in buffers)
            found += [other for other in linked if other not in found]
        return found

    def check(self) -> None:
        for variable, buffers, first_write in self._links:
            for buffer, span in self.writes[first_write:]:
                if buffer in buffers:
                    problem = f"this writes a tensor that `{variable}` may or may not name, depending on the path taken"
                    remedy = f"Change it only in place, with `{variable}[:] = ...`, or only by assigning the name."
                    raise CompileError(problem, span, remedy)
