"""What a report is made of. Every string in it is plain text, which only the renderers quote."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum


class Tone(Enum):
    """What a note is about, which decides its colour."""

    FAST = "fast"
    SERIAL = "serial"
    CAUTION = "caution"
    FACT = "fact"


@dataclass(frozen=True)
class Note:
    text: str
    tone: Tone = Tone.FACT


@dataclass(frozen=True)
class Line:
    number: int
    code: str
    notes: tuple[Note, ...] = ()


@dataclass(frozen=True)
class Listing:
    """Lines of one file, in order. There may be gaps."""

    file: str
    lines: tuple[Line, ...]


@dataclass(frozen=True)
class Box:
    title: str
    items: tuple[str, ...]
    is_compiled: bool


@dataclass(frozen=True)
class Arrow:
    """From an earlier box to a later one, by their positions."""

    start: int
    end: int
    label: str


@dataclass(frozen=True)
class Picture:
    """It repeats what the sections say, so text leaves it out."""

    boxes: tuple[Box, ...]
    arrows: tuple[Arrow, ...]


Part = str | Listing | Picture


@dataclass(frozen=True)
class Section:
    title: str
    parts: tuple[Part, ...]
    is_detail: bool = False  # it starts folded, where it can be


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def listed(items: Sequence[object]) -> str:
    *first, last = map(str, items)
    return f"{', '.join(first)} and {last}" if first else last
