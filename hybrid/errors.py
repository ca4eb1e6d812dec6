"""The errors that users see, and the place in their source that each one points to."""

import linecache
import os
import sys
from dataclasses import dataclass
from itertools import islice
from types import FrameType


@dataclass(frozen=True, slots=True)
class Span:
    """Part of one source line. It carries the text, so a message never has to reread the file."""

    file: str
    line: int
    start: int
    end: int
    text: str

    def excerpt(self) -> str:
        indent = len(self.text) - len(self.text.lstrip())
        caret = " " * (self.start - indent) + "^" * max(1, self.end - self.start)
        return f'  File "{self.file}", line {self.line}\n    {self.text.strip()}\n    {caret}'


def user_span() -> Span | None:
    """The expression that is running in the innermost frame outside this package."""
    frame: FrameType | None = sys._getframe(1)
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in ("hybrid", "contextlib"):
        frame = frame.f_back
    if frame is None:
        return None
    file = frame.f_code.co_filename
    first, last, start, end = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    line = first or frame.f_lineno
    text = linecache.getline(file, line, frame.f_globals).rstrip()

    def column(offset: int | None) -> int:
        return len(text.encode()[:offset].decode(errors="ignore"))

    return Span(file, line, column(start or 0), column(end if last == first else None), text)


def unless_ours(span: Span | None) -> Span | None:
    """A line of one of our own kernels would tell the user nothing."""
    return None if span and span.file.startswith(os.path.dirname(__file__) + os.sep) else span


def printable(text: str) -> str:
    """A user's text on one line, with escapes for whatever a terminal would obey or hide."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def describe(problem: str, span: Span | None = None, remedy: str = "") -> str:
    """The layout of every message: what is wrong, where, and what to do about it."""
    return "\n".join(part for part in (problem, span.excerpt() if span else "", remedy) if part)


class HybridError(RuntimeError):
    """Base of every error that hybrid raises about a program. TVM's programs catch it as `TVMError`."""

    def __init__(self, problem: str, span: Span | None = None, remedy: str = "") -> None:
        super().__init__(problem, span, remedy)
        self.problem, self.span, self.remedy = problem, span, remedy

    def __str__(self) -> str:
        return describe(self.problem, self.span, self.remedy)


class CompileError(HybridError, ValueError):
    """The function cannot be compiled for these arguments."""


class ShapeError(HybridError, ValueError):
    """A shape or dtype is impossible, or contradicts what the kernel makes."""


class ScheduleError(HybridError):
    """A loop rewrite does not apply, or would change the answer."""


class DeviceError(HybridError):
    """The device that was asked for cannot run the kernel."""


class InternalError(HybridError):
    """A bug in hybrid, not in the user's program."""


class OutOfRoom(Exception):
    """A tensor whose length depends on data has outgrown its capacity. The kernel is run again, with a larger one."""

    def __init__(self, capacity: str, needed: int) -> None:
        self.capacity, self.needed = capacity, needed
