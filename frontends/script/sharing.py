"""Tensors that share memory in Python but not here, or the other way round. A write that could tell is refused."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from hybrid.errors import CompileError, Span
from hybrid.frontends.script.storage import Storage, Way
from hybrid.ir.nodes import Buffer


class Sharing:
    def __init__(self, tensors: Sequence[Buffer]) -> None:
        """`tensors` grows by each that the kernel makes."""
        self._tensors = tensors
        self.writes: list[tuple[Buffer, Span | None]] = []  # the user's own, in the order of the text
        self.unboxed: dict[Buffer, set[int]] = {}  # tensors made of a number, and the calls whose arrays they are
        self._links: list[tuple[tuple[Hashable, str] | None, Sequence[Buffer], int]] = []
        self._reads: list[tuple[Buffer, int, int]] = []  # the arguments of each `_read`
        self._loops: list[tuple[int, int]] = []  # around this point, each with the writes and tensors before it

    @contextmanager
    def unseen(self) -> Iterator[None]:
        """Writes in here are ours."""
        count = len(self.writes)
        yield
        del self.writes[count:]

    def perhaps_copied(self, source: Buffer) -> Callable[[], None]:
        """For a view that NumPy may have made a copy. Gives what to call whenever the view is read."""
        return partial(self._read, source, len(self.writes), len(self._loops))

    def _read(self, source: Buffer, first_write: int, depth: int) -> None:
        self._reads.append((source, first_write, depth))
        for buffer, span in self.writes[first_write:]:
            if buffer is source:
                problem = "this writes a tensor whose reshape or other view is read later, and that may be a copy"
                remedy = "Take the view again after the write, or take a `.copy()` of it."
                raise CompileError(problem, span, remedy)

    @contextmanager
    def loop(self) -> Iterator[None]:
        """What a loop reads of older views, its next iteration reads after all its writes."""
        first_read = len(self._reads)
        self._loops.append((len(self.writes), len(self._tensors)))
        try:
            yield
        finally:
            self._loops.pop()
        for source, first_write, depth in set(self._reads[first_read:]):
            if depth <= len(self._loops):
                self._read(source, first_write, depth)

    def link(self, variable: tuple[Hashable, str], buffers: Sequence[Buffer], first_write: int) -> None:
        """They are one in Python, but copies here: see `carried`."""
        self._links.append((variable, buffers, first_write))

    def copied_for_good(self, buffer: Buffer) -> None:
        """Python has kept a reference to it, and we a copy. So nothing may write it from now on, in any iteration."""
        age = self._tensors.index(buffer) if buffer in self._tensors else -1
        first_write = min((writes for writes, older in self._loops if age < older), default=len(self.writes))
        self._links.append((None, [buffer], first_write))

    def moved(self, source: Buffer, home: Buffer, first_write: int) -> None:
        """A variable's tensor is copied to its home. If a list has the one, Python's would have the other."""
        if any(variable is None and source in buffers for variable, buffers, _ in self._links):
            self._links.append((None, [home], first_write))

    def partners(self, buffer: Buffer) -> list[Buffer]:
        """The buffer, and those that Python might have in the same memory."""
        found = [buffer]
        for each in found:
            linked = dict.fromkeys(other for _, buffers, _ in self._links if each in buffers for other in buffers)
            found += [other for other in linked if other not in found]
        return found

    def check(self, storage: Storage) -> None:
        for variable, buffers, first_write in self._links:
            for span in (span for buffer, span in self.writes[first_write:] if buffer in buffers):
                if variable is None:
                    problem = (
                        "this writes a tensor that has been put in a list or a variable, which would change with it"
                    )
                    raise CompileError(problem, span, "Put a `.copy()` of it there.")
                storage.require(variable, Way.BY_REFERENCE)
                storage.require(variable, Way.PEELED)
                problem = f"this writes a tensor that `{variable[1]}` may or may not name, depending on the path taken"
                remedy = f"Change it only in place, with `{variable[1]}[:] = ...`, or only by assigning the name."
                raise CompileError(problem, span, remedy)
