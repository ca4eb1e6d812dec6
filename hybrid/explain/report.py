"""What `explain` returns: what a report is made of, and its text and HTML.

Every string in a part is plain text, which only the renderers quote. The HTML takes its ink and paper from a notebook's
theme.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import count, groupby
from xml.etree.ElementTree import Element, SubElement, tostring

from hybrid.errors import printable

_WIDEST_CODE = 64  # the notes of a longer line go below it
_STYLE = """
.hybrid-report { container-type: inline-size; width: 100%; font: 13px/1.5 system-ui, sans-serif; text-align: left }
.hybrid-report .title { font-weight: 600; margin: 12px 0 4px; overflow-wrap: anywhere }
.hybrid-report summary { cursor: pointer; display: list-item }
.hybrid-report .mono { font: 12px/1.6 ui-monospace, Menlo, Consolas, "DejaVu Sans Mono", monospace }
.hybrid-report .item { white-space: pre-wrap; overflow-wrap: anywhere; padding-left: 2em; text-indent: -1em }
.hybrid-report details .items { overflow-x: auto }
.hybrid-report details .item { white-space: pre }
.hybrid-report .listing { display: grid; grid-template-columns: auto fit-content(60%) 1fr; margin: 6px 0;
  border: 1px solid #8885; border-radius: 6px; padding-bottom: 4px }
.hybrid-report .file { grid-column: 1 / -1; background: #8882; padding: 2px 8px; margin-bottom: 4px;
  overflow-wrap: anywhere }
.hybrid-report .gap { grid-column: 1 / -1; border-top: 1px dashed #8885; margin: 6px 0 }
.hybrid-report .number { grid-column: 1; opacity: .6; padding: 0 12px 0 8px; text-align: right; user-select: none }
.hybrid-report .code { display: flex; white-space: pre-wrap; overflow-wrap: anywhere; padding-right: 16px }
.hybrid-report .indent { flex: none; white-space: pre; max-width: 50%; overflow: hidden }
.hybrid-report .notes { display: flex; flex-wrap: wrap; align-content: start; gap: 0 4px; padding-right: 8px }
.hybrid-report .note { margin-bottom: 1px; padding: 0 6px; border-left: 3px solid transparent;
  font-size: 12px; overflow-wrap: anywhere }
.hybrid-report .fast { background: #2da44e28; border-color: #2da44e }
.hybrid-report .serial { background: #8882; border-color: #888 }
.hybrid-report .caution { background: #d9822b30; border-color: #d9822b }
.hybrid-report .fact { opacity: .75 }
.hybrid-report .picture { overflow-x: auto; margin: 8px 0 }
.hybrid-report .picture svg { max-width: none }
@container (max-width: 640px) {
  .hybrid-report .listing { grid-template-columns: auto 1fr }
  .hybrid-report .notes { grid-column: 2 }
}
"""
_NO_FORMULAS = "tex2jax_ignore mathjax_ignore"  # or a notebook would typeset whatever stands between two dollar signs

_CHARACTER, _ROW = 7.3, 18  # pixels, in a monospaced font of 12
_PADDING, _GAP, _LANE, _HEAD = 10, 34, 12, 6
_MOST_CHARACTERS, _MOST_ITEMS = 40, 12
_GREEN, _GREY = "#2da44e", "#888888"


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
    subject: str = ""  # which loops its notes are about, if not all

    @property
    def heading(self) -> str:
        return f"{self.file}: {self.subject}" if self.subject else self.file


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


class Report(str):
    """A report as text. A notebook shows its HTML instead."""

    html: str  # a fragment that needs nothing else: no script, font or stylesheet
    ir: str  # the scheduled loops, which are too long for the text

    @staticmethod
    def of(sections: Sequence[Section], ir: str = "") -> "Report":
        report = Report("\n\n".join(map(_section, sections)))
        loops = [Section("Scheduled program", tuple(ir.split("\n")), is_detail=True)] if ir else []
        report.html, report.ir = _as_html([*sections, *loops]), ir
        return report

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.html


def _section(section: Section) -> str:
    lines = [line for part in section.parts for line in _part(part)]
    return "\n".join([printable(section.title), *(f"  {line}".rstrip() for line in lines)])


def _part(part: Part) -> Iterator[str]:
    if isinstance(part, str):
        yield printable(part)
    elif isinstance(part, Listing):
        yield from _listing(part)


def _listing(listing: Listing) -> Iterator[str]:
    digits = len(str(listing.lines[-1].number))
    rows = [f"{line.number:>{digits}}  {printable(line.code)}" for line in listing.lines]
    noted = (len(row) for row, line in zip(rows, listing.lines, strict=True) if line.notes)
    column = max((length for length in noted if length <= _WIDEST_CODE), default=digits + 8)
    yield printable(listing.heading)
    previous = listing.lines[0].number
    for row, line in zip(rows, listing.lines, strict=True):
        if line.number > previous + 1:
            yield ""
        previous = line.number
        if len(row) > column or not line.notes:
            yield row
            row = ""
        for note in line.notes:
            yield f"{row:<{column}}  # {printable(note.text)}"
            row = ""


def _as_html(sections: Sequence[Section]) -> str:
    root = Element("div", {"class": f"hybrid-report {_NO_FORMULAS}"})
    SubElement(root, "style").text = _STYLE
    for section in sections:
        _add_section(root, section)
    return tostring(root, "unicode", method="html").encode("ascii", "xmlcharrefreplace").decode()


def _add(parent: Element, tag: str, text: str = "", style: str = "", **attributes: object) -> Element:
    """The one way that text gets into HTML or SVG: as the text of an element, which the serialiser quotes.

    `style` is a class of the report's stylesheet. An underscore in an attribute's name stands for a hyphen.
    """
    named = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
    element = SubElement(parent, tag, named | ({"class": style} if style else {}))
    element.text = printable(text)
    return element


def _add_section(root: Element, section: Section) -> None:
    body = _add(root, "details" if section.is_detail else "div")
    _add(body, "summary" if section.is_detail else "div", section.title, "title")
    for is_text, parts in groupby(section.parts, lambda part: isinstance(part, str)):
        holder = _add(body, "div", style="items mono" if section.is_detail else "items") if is_text else body
        for part in parts:
            if isinstance(part, Listing):
                _add_listing(holder, part)
            elif isinstance(part, Picture):
                _draw(_add(holder, "div", style="picture"), part)
            else:
                _add(holder, "div", part or " ", "item")


def _add_listing(parent: Element, listing: Listing) -> None:
    grid = _add(parent, "div", style="listing")
    _add(grid, "div", listing.heading, "file mono")
    previous = listing.lines[0].number
    for line in listing.lines:
        if line.number > previous + 1:
            _add(grid, "div", style="gap")
        previous = line.number
        _add(grid, "div", str(line.number), "number mono")
        code, statement = _add(grid, "div", style="code mono"), line.code.lstrip(" ")
        _add(code, "span", line.code.removesuffix(statement), "indent")  # apart, so that a line that wraps keeps it
        _add(code, "span", statement)
        notes = _add(grid, "div", style="notes")
        for note in line.notes:
            _add(notes, "div", note.text, f"note {note.tone.value}")


def _draw(parent: Element, picture: Picture) -> None:
    """A graph's groups as SVG: boxes down the page in the order that they run, and arrows for the tensors between.

    An arrow to the next box goes straight down. Any other takes a lane on the right.
    """
    rows = [_rows(box) for box in picture.boxes]
    labels = [" " * 4 + _shortened(arrow.label) for arrow in picture.arrows]
    width = round(_CHARACTER * max(map(len, [*labels, *(row for each in rows for row in each)]))) + 2 * _PADDING
    tops, bottoms = [], [1 - _GAP]
    for each in rows:
        tops.append(bottoms[-1] + _GAP)
        bottoms.append(tops[-1] + _ROW * len(each) + _PADDING)
    del bottoms[0]
    lanes = _lanes([arrow for arrow in picture.arrows if arrow.end > arrow.start + 1])
    size = {"width": width + _LANE * (max(lanes.values(), default=0) + 2), "height": bottoms[-1] + 2}
    svg = _add(parent, "svg", "", "mono", role="img", aria_label="The groups of the graph", fill="currentColor", **size)
    for box, texts, top, bottom in zip(picture.boxes, rows, tops, bottoms, strict=True):
        colour = _GREEN if box.is_compiled else _GREY
        outline = {"x": 1, "y": top, "width": width, "height": bottom - top, "rx": 6}
        _add(svg, "rect", "", "", fill=colour, fill_opacity=0.15, stroke=colour, **outline)
        for number, text in enumerate(texts):
            _add(svg, "text", text, x=_PADDING, y=top + _ROW * (number + 1), font_weight=400 if number else 700)
    for arrow in picture.arrows:
        if arrow in lanes:
            leaves, arrives, edge = bottoms[arrow.start] - _PADDING, tops[arrow.end] + _PADDING, width + 1
            route = f"M{edge} {leaves}h{_LANE * (lanes[arrow] + 1) + _HEAD}V{arrives}H{edge}"
            _arrow(svg, f"{route}m{_HEAD} -4l-{_HEAD} 4l{_HEAD} 4", arrow.label)
        else:
            _arrow(svg, f"M{2 * _PADDING} {bottoms[arrow.start]}v{_GAP}m-4 -{_HEAD}l4 {_HEAD}l4 -{_HEAD}", arrow.label)
            _add(svg, "text", _shortened(arrow.label), x=3 * _PADDING, y=bottoms[arrow.start] + _GAP // 2 + 4)


def _arrow(svg: Element, path: str, tooltip: str) -> None:
    _add(_add(svg, "path", d=path, fill="none", stroke="currentColor", stroke_width=1.2), "title", tooltip)


def _rows(box: Box) -> list[str]:
    shown = box.items if len(box.items) <= _MOST_ITEMS else box.items[: _MOST_ITEMS - 1]
    rest = [f"and {counted(len(box.items) - len(shown), 'other')}"] if shown != box.items else []
    return [_shortened(text) for text in (box.title, *shown, *rest)]


def _shortened(text: str) -> str:
    return shortened(printable(text), _MOST_CHARACTERS)


def _lanes(arrows: list[Arrow]) -> dict[Arrow, int]:
    """Short arrows take the inner lanes, so that few cross."""
    lanes: dict[Arrow, int] = {}
    for arrow in sorted(arrows, key=lambda each: each.end - each.start):
        taken = {lane for other, lane in lanes.items() if other.start < arrow.end and arrow.start < other.end}
        lanes[arrow] = next(lane for lane in count() if lane not in taken)
    return lanes
