"""The string that `explain` returns, and how its text is laid out."""

from collections.abc import Iterator, Sequence

from hybrid.errors import printable
from hybrid.explain.document import Listing, Part, Section
from hybrid.explain.html import as_html

_WIDEST_CODE = 64  # the notes of a longer line go below it


class Report(str):
    """A report as text. A notebook shows its HTML instead."""

    html: str  # a fragment that needs nothing else: no script, font or stylesheet
    ir: str  # the scheduled loops, which are too long for the text

    @staticmethod
    def of(sections: Sequence[Section], ir: str = "") -> "Report":
        report = Report("\n\n".join(map(_section, sections)))
        loops = [Section("Scheduled program", tuple(ir.split("\n")), is_detail=True)] if ir else []
        report.html, report.ir = as_html([*sections, *loops]), ir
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
    yield printable(listing.file)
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
