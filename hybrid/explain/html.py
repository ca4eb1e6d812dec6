"""A report as HTML. It takes its ink and paper from the page, so it suits any notebook's theme."""

from collections.abc import Sequence
from itertools import groupby
from xml.etree.ElementTree import Element, SubElement, tostring

from hybrid.explain.document import Listing, Picture, Section
from hybrid.explain.markup import add
from hybrid.explain.picture import draw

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


def as_html(sections: Sequence[Section]) -> str:
    root = Element("div", {"class": f"hybrid-report {_NO_FORMULAS}"})
    SubElement(root, "style").text = _STYLE
    for section in sections:
        _section(root, section)
    return tostring(root, "unicode", method="html").encode("ascii", "xmlcharrefreplace").decode()


def _section(root: Element, section: Section) -> None:
    body = add(root, "details" if section.is_detail else "div")
    add(body, "summary" if section.is_detail else "div", section.title, "title")
    for is_text, parts in groupby(section.parts, lambda part: isinstance(part, str)):
        holder = add(body, "div", style="items mono" if section.is_detail else "items") if is_text else body
        for part in parts:
            if isinstance(part, Listing):
                _listing(holder, part)
            elif isinstance(part, Picture):
                draw(add(holder, "div", style="picture"), part)
            else:
                add(holder, "div", part or " ", "item")


def _listing(parent: Element, listing: Listing) -> None:
    grid = add(parent, "div", style="listing")
    add(grid, "div", listing.file, "file mono")
    previous = listing.lines[0].number
    for line in listing.lines:
        if line.number > previous + 1:
            add(grid, "div", style="gap")
        previous = line.number
        add(grid, "div", str(line.number), "number mono")
        code, statement = add(grid, "div", style="code mono"), line.code.lstrip(" ")
        add(code, "span", line.code.removesuffix(statement), "indent")  # apart, so that a line that wraps keeps it
        add(code, "span", statement)
        notes = add(grid, "div", style="notes")
        for note in line.notes:
            add(notes, "div", note.text, f"note {note.tone.value}")
