"""The twins of pointers. A 16-bit float is held as its bits, as it is in compiled code."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from hybrid.codegen.cuda.abi import MOST_THREADS
from hybrid.ir.dtypes import DType


class Undefined(Exception):
    """The kernel did something that has no meaning on a GPU."""


class Clock:
    """Which thread is running, and which of the things that happened earlier it is sure to see.

    A moment is a number that grows each time a thread takes its turn, and that says which thread it was.
    """

    __slots__ = ("barrier", "block", "block_began", "copies", "memos", "now", "team_syncs", "thread", "ticks")

    def __init__(self) -> None:
        self.block = self.thread = self.ticks = self.now = 0
        self.block_began = self.barrier = 0
        self.team_syncs: dict[tuple[int, int], int] = {}  # by a team's lanes and number
        self.memos: list[dict[Any, Any]] = []  # what holds only until the next barrier
        self.copies: dict[int, list[list[Callable[[], None]]]] = {}  # each thread's unfinished groups; the last is open

    def begin_block(self, block: int) -> None:
        self.block = block
        self.copies.clear()
        self.sync_block()
        self.block_began = self.barrier

    def run(self, thread: int) -> None:
        self.ticks += MOST_THREADS
        self.thread, self.now = thread, self.ticks + thread

    def sync_block(self) -> None:
        self.barrier = self.ticks + MOST_THREADS
        self.team_syncs.clear()
        for memo in self.memos:
            memo.clear()

    def sync_team(self, lanes: int, team: int) -> None:
        self.team_syncs[lanes, team] = self.ticks + MOST_THREADS

    def commit_copies(self) -> None:
        self.copies.setdefault(self.thread, [[]]).append([])

    def wait_for_copies(self, pending: int) -> None:
        groups = self.copies.get(self.thread, [])
        while len(groups) > pending + 1:
            for finish in groups.pop(0):
                finish()

    def sees(self, moment: int) -> bool:
        """Whether what was done then is certainly done, for the thread that is running."""
        if moment < self.barrier:
            return moment >= self.block_began
        other = moment % MOST_THREADS
        return other == self.thread or any(
            moment < met and other // lanes == self.thread // lanes == team
            for (lanes, team), met in self.team_syncs.items()
        )


def _elements(address: int, count: int, dtype: DType) -> Any:
    code: Any = "H" if dtype.is_half else dtype.numpy.char
    return memoryview((ctypes.c_char * (count * dtype.size)).from_address(address)).cast("B").cast(code)


class History:
    """Who last used each address of one memory."""

    def __init__(self) -> None:
        self.writes: dict[int, int] = {}
        self.atomics: dict[int, int] = {}
        self.first_reads: dict[int, int] = {}  # the earliest that a later writer might not see
        self.last_reads: dict[int, int] = {}  # by any other thread
        self.owners: dict[int, object] = {}  # in shared memory, the buffer whose value is there

    def clear(self) -> None:
        for table in vars(self).values():
            table.clear()


class Input:
    """Memory that the kernel only reads. Offsets run from `low` up to `high`, from the element at `address`."""

    def __init__(self, address: int, dtype: DType, low: int, high: int) -> None:
        self.address, self.dtype, self.size, self.low, self.high = address, dtype, dtype.size, low, high
        self.elements: Any = _elements(address + low * dtype.size, high - low, dtype) if high > low else ()
        if self.elements and address % dtype.size:
            raise Undefined(f"a {dtype} buffer is misaligned")

    def _stray(self, at: int) -> Undefined:
        return Undefined(f"offset {at} is out of range for a {self.dtype} buffer of {self.high - self.low} elements")

    def _check_wide(self, at: int, count: int) -> None:
        if at < self.low or at + count > self.high:
            raise self._stray(at if at < self.low else at + count - 1)
        if (self.address + at * self.size) % (count * self.size):
            raise Undefined(f"an access of {count * self.size} bytes at offset {at} is misaligned")

    def load(self, at: int) -> Any:
        if self.low <= at < self.high:
            return self.elements[at - self.low]
        raise self._stray(at)

    def load_wide(self, count: int, at: int) -> Sequence[Any]:
        self._check_wide(at, count)
        values: list[Any] = self.elements[at - self.low : at - self.low + count].tolist()
        return values


class Watched(Input):
    """Memory that the kernel writes, where two threads may race."""

    def __init__(self, clock: Clock, history: History, address: int, dtype: DType, low: int, high: int) -> None:
        super().__init__(address, dtype, low, high)
        self.clock, self.history = clock, history

    def _race(self, verb: str, at: int, moment: int, done: str) -> Undefined:
        who = f"thread {moment % MOST_THREADS}" if moment >= self.clock.block_began else "another block"
        return Undefined(f"a race: it {verb} offset {at}, which {who} {done} with no barrier between")

    def _note_reads(self, at: int, count: int) -> None:
        clock, history, size = self.clock, self.history, self.size
        now, began, barrier, first_reads = clock.now, clock.block_began, clock.barrier, history.first_reads
        start = self.address + at * size
        for key in range(start, start + count * size, size):
            moment = history.writes.get(key)
            if moment is not None and not began <= moment < barrier and not clock.sees(moment):
                raise self._race("reads", at, moment, "wrote")
            if history.atomics and (moment := history.atomics.get(key)) and not clock.sees(moment):
                raise self._race("reads", at, moment, "updated")
            first = first_reads.get(key)
            if first is None or began <= first < barrier or (clock.team_syncs and clock.sees(first)):
                first_reads[key] = now
            elif first % MOST_THREADS != clock.thread:
                history.last_reads[key] = now

    def _note_change(self, at: int, atomic: bool) -> None:
        if not self.low <= at < self.high:
            raise self._stray(at)
        clock, history, key = self.clock, self.history, self.address + at * self.size
        for table, done in (history.writes, "wrote"), (history.first_reads, "read"), (history.last_reads, "read"):
            if key in table and not clock.sees(table[key]):
                raise self._race("writes", at, table[key], done)
        earlier = history.atomics.get(key)
        if earlier is None or clock.sees(earlier):
            (history.atomics if atomic else history.writes)[key] = clock.now
        elif not atomic:
            raise self._race("writes", at, earlier, "updated")

    def load(self, at: int) -> Any:
        if not self.low <= at < self.high:
            raise self._stray(at)
        self._note_reads(at, 1)
        return self.elements[at - self.low]

    def load_wide(self, count: int, at: int) -> Sequence[Any]:
        values = super().load_wide(count, at)
        self._note_reads(at, count)
        return values

    def store(self, at: int, value: Any) -> None:
        self._note_change(at, atomic=False)
        self.elements[at - self.low] = value

    def store_wide(self, count: int, at: int, *values: Any) -> None:
        self._check_wide(at, count)
        for lane, value in enumerate(values):
            self.store(at + lane, value)

    def atomic(self, combine: Callable[[Any, Any], Any], at: int, value: Any) -> None:
        self._note_change(at, atomic=True)
        self.elements[at - self.low] = combine(self.elements[at - self.low], value)


class Shared(Watched):
    """One buffer in a block's shared memory. Whatever was not written through this very buffer is rubbish."""

    def __init__(self, clock: Clock, history: History, address: int, dtype: DType, count: int) -> None:
        super().__init__(clock, history, address, dtype, 0, count)
        # Once two threads have read an element, any write is a race already, so further reads need not be noted.
        self._well_read: dict[int | tuple[int, int], Any] = {}
        clock.memos.append(self._well_read)

    def load(self, at: int) -> Any:
        if (value := self._well_read.get(at)) is None:
            value = super().load(at)
            if self._has_other_reader(at, 1):
                self._well_read[at] = value
        return value

    def load_wide(self, count: int, at: int) -> Sequence[Any]:
        if (values := self._well_read.get((at, count))) is None:
            values = super().load_wide(count, at)
            if self._has_other_reader(at, count):
                self._well_read[at, count] = values
        return values

    def copy_async(self, count: int, at: int, source: Input, offset: int, mask: bool = True) -> None:
        """The elements are rubbish from now until the thread waits for them, and count as written at both ends."""
        values = source.load_wide(count, offset) if mask else [0] * count
        self.store_wide(count, at, *values)
        for lane in range(at, at + count):
            del self.history.owners[self.address + lane * self.size]
        self.clock.copies.setdefault(self.clock.thread, [[]])[-1].append(partial(self.store_wide, count, at, *values))

    def _has_other_reader(self, at: int, count: int) -> bool:
        start, first_reads = self.address + at * self.size, self.history.first_reads
        keys = range(start, start + count * self.size, self.size)
        return not self.clock.team_syncs and not any(self.clock.sees(first_reads[key]) for key in keys)

    def _check_defined(self, at: int) -> None:
        if self.history.owners.get(self.address + at * self.size) is not self:
            raise Undefined(f"it reads offset {at} of shared memory, which is uninitialised: is a barrier missing?")

    def _note_reads(self, at: int, count: int) -> None:
        super()._note_reads(at, count)
        for lane in range(at, at + count):
            self._check_defined(lane)

    def _note_change(self, at: int, atomic: bool) -> None:
        super()._note_change(at, atomic)
        self._well_read.clear()
        if atomic:
            self._check_defined(at)
        self.history.owners[self.address + at * self.size] = self


class Local:
    """A thread's own array."""

    def __init__(self, dtype: DType, count: int) -> None:
        self.dtype, self._elements = dtype, dict.fromkeys(range(count))

    def load(self, at: int) -> Any:
        if (value := self._elements.get(at)) is None:
            state = "uninitialised" if at in self._elements else "out of range"
            raise Undefined(f"offset {at} of a local array is {state}")
        return value

    def store(self, at: int, value: Any) -> None:
        if at not in self._elements:
            raise Undefined(f"offset {at} of a local array is out of range")
        self._elements[at] = value
