"""`hybrid.profile`: what was compiled and run."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from hybrid.errors import printable

_HEADINGS = ("kernel", "device", "calls", "total", "mean", "fastest", "share")
_WORD_COLUMNS = 2  # the others are numbers, and line up on the right


@dataclass(frozen=True)
class Launch:
    name: str
    device: str
    seconds: float


@dataclass(eq=False, repr=False)
class Profile:
    """It prints as a table, with a row for each kernel and the slowest first."""

    launches: list[Launch] = field(default_factory=list)
    compiles: int = 0  # cache hits do not count

    def __repr__(self) -> str:
        times: dict[tuple[str, str], list[float]] = defaultdict(list)
        for launch in tuple(self.launches):
            times[printable(launch.name), launch.device].append(launch.seconds)
        count, total = sum(map(len, times.values())), sum(map(sum, times.values()))
        rows: list[tuple[str, ...]] = [_HEADINGS]
        for key, each in sorted(times.items(), key=lambda item: -sum(item[1])):
            durations = map(_duration, (sum(each), sum(each) / len(each), min(each)))
            rows.append((*key, f"{len(each):,}", *durations, f"{sum(each) / total if total else 0:.0%}"))
        launches = f"{count:,} launch{'es' * (count != 1)}" + (f" in {_duration(total)}" if count else "")
        summary = f"{launches}; {self.compiles:,} compile{'s' * (self.compiles != 1)}"
        return "\n".join([*(_aligned(rows) if count else ()), summary])


def _duration(seconds: float) -> str:
    unit, scale = next((each for each in (("s", 1), ("ms", 1e3)) if seconds * each[1] >= 1), ("us", 1e6))
    return f"{seconds * scale:,.2f} {unit}"


def _aligned(rows: list[tuple[str, ...]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join((str.ljust if at < _WORD_COLUMNS else str.rjust)(row[at], n) for at, n in enumerate(widths))


ACTIVE: list[Profile] = []


def wall_seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def record(launch: Launch) -> None:
    for each in tuple(ACTIVE):
        each.launches.append(launch)


@contextmanager
def profile() -> Iterator[Profile]:
    """Records the kernels that any thread compiles or runs, until the block ends."""
    record = Profile()
    ACTIVE.append(record)
    try:
        yield record
    finally:
        ACTIVE.remove(record)
