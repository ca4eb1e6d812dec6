"""Draws a graph's groups as SVG: boxes down the page in the order that they run, and arrows for the tensors between."""

from itertools import count
from xml.etree.ElementTree import Element

from hybrid.errors import printable
from hybrid.explain.document import Arrow, Box, Picture, counted, shortened
from hybrid.explain.markup import add

_CHARACTER, _ROW = 7.3, 18  # pixels, in a monospaced font of 12
_PADDING, _GAP, _LANE, _HEAD = 10, 34, 12, 6
_MOST_CHARACTERS, _MOST_ITEMS = 40, 12
_GREEN, _GREY = "#2da44e", "#888888"


def draw(parent: Element, picture: Picture) -> None:
    """An arrow to the next box goes straight down. Any other takes a lane on the right."""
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
    svg = add(parent, "svg", "", "mono", role="img", aria_label="The groups of the graph", fill="currentColor", **size)
    for box, texts, top, bottom in zip(picture.boxes, rows, tops, bottoms, strict=True):
        colour = _GREEN if box.is_compiled else _GREY
        outline = {"x": 1, "y": top, "width": width, "height": bottom - top, "rx": 6}
        add(svg, "rect", "", "", fill=colour, fill_opacity=0.15, stroke=colour, **outline)
        for number, text in enumerate(texts):
            add(svg, "text", text, x=_PADDING, y=top + _ROW * (number + 1), font_weight=400 if number else 700)
    for arrow in picture.arrows:
        if arrow in lanes:
            leaves, arrives, edge = bottoms[arrow.start] - _PADDING, tops[arrow.end] + _PADDING, width + 1
            route = f"M{edge} {leaves}h{_LANE * (lanes[arrow] + 1) + _HEAD}V{arrives}H{edge}"
            _arrow(svg, f"{route}m{_HEAD} -4l-{_HEAD} 4l{_HEAD} 4", arrow.label)
        else:
            _arrow(svg, f"M{2 * _PADDING} {bottoms[arrow.start]}v{_GAP}m-4 -{_HEAD}l4 {_HEAD}l4 -{_HEAD}", arrow.label)
            add(svg, "text", _shortened(arrow.label), x=3 * _PADDING, y=bottoms[arrow.start] + _GAP // 2 + 4)


def _arrow(svg: Element, path: str, tooltip: str) -> None:
    add(add(svg, "path", d=path, fill="none", stroke="currentColor", stroke_width=1.2), "title", tooltip)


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
