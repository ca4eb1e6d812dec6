"""Tensors that are one in Python but copies here, and so must not be written. `carried` says how they come about."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hybrid.errors import CompileError, Span
from hybrid.ir.nodes import Buffer


class Sharing:
    def __init__(self) -> None:
        self.writes: list[tuple[Buffer, Span | None]] = []  # the user's own, in the order of the text
        self._links: list[tuple[str, Sequence[Buffer], int]] = []

    @contextmanager
    def unseen(self) -> Iterator[None]:
        """Writes in here are ours."""
        count = len(self.writes)
        yield
        del self.writes[count:]

    def link(self, variable: str, buffers: Sequence[Buffer], first_write: int) -> None:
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
