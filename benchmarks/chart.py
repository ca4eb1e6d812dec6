"""The rows' ratios as an SVG: a panel for each set, with bars that start from the best peer's speed."""

import math
from collections.abc import Iterator, Mapping
from html import escape

from benchmarks.results import Results

PANEL, MARGIN, GUTTER = 410, 20, 32  # widths
NAMES, PEERS = 110, 70  # the columns of text on either side of the bars
LABEL = 36  # the room for a ratio beyond the longest bar
TOP, ROW, BAR, BOTTOM = 108, 20, 12, 52  # heights
# The card is opaque, so it can be read even where the page's theme is not the system's.
STYLE = """
svg { font: 12px -apple-system, "Segoe UI", Helvetica, Arial, sans-serif }
text { fill: #1f2328 } .title { font-size: 16px; font-weight: 600 } .set { font-size: 13px; font-weight: 600 }
.card { fill: #ffffff; stroke: #d1d9e0 } .note { fill: #59636e; font-size: 11px }
.grid { stroke: #e6eaee } .par { stroke: #59636e } .win { fill: #2a78d6 } .loss { fill: #d9591e }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc } .card { fill: #0d1117; stroke: #3d444d } .note { fill: #9198a1 }
  .grid { stroke: #262c36 } .par { stroke: #9198a1 } .win { fill: #4493f8 } .loss { fill: #f0883e }
}
"""


def draw(sets: Mapping[str, Results], caption: str) -> str:
    """Every row must have a ratio."""
    ratios = [results.ratio(row) for results in sets.values() for row in results.rows]
    octaves = math.log2(min(*ratios, 0.5)), math.log2(max(*ratios, 2))
    width = 2 * MARGIN + max(2, len(sets)) * (PANEL + GUTTER) - GUTTER
    height = TOP + ROW * max(len(results.rows) for results in sets.values()) + BOTTOM
    title = "Plain Python loops under hybrid, against the fastest library on each"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}">',
        f"<title>{title}</title><style>{STYLE}</style>",
        f'<rect class="card" x="0.5" y="0.5" width="{width - 1}" height="{height - 1}" rx="6"/>',
        _text(MARGIN, 32, title, "title"),
        _text(MARGIN, 51, "The best peer's time over hybrid's, on a log scale. Left of 1x, hybrid is slower.", "note"),
        _text(MARGIN, height - 14, caption, "note"),
    ]
    for number, (name, results) in enumerate(sets.items()):
        parts += [f'<g transform="translate({MARGIN + number * (PANEL + GUTTER)} {TOP})">']
        parts += [*_panel(name, results, *octaves), "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def _panel(name: str, results: Results, lowest: float, highest: float) -> Iterator[str]:
    left, right, bottom = NAMES + LABEL, PANEL - PEERS - LABEL, ROW * len(results.rows)

    def x(ratio: float) -> float:
        return round(left + (right - left) * (math.log2(ratio) - lowest) / (highest - lowest), 1)

    yield _text(0, -22, f"{name}: geometric mean {results.mean_ratio(results.rows):.2f}x", "set")
    yield _text(PANEL, -4, "best peer", "note", "end")
    for octave in range(math.ceil(lowest), math.floor(highest) + 1):
        at = x(2**octave)
        yield f'<line class="{"grid" if octave else "par"}" x1="{at}" x2="{at}" y1="0" y2="{bottom}"/>'
        yield _text(at, bottom + 14, f"{2**octave}x" if octave >= 0 else f"1/{2**-octave}", "note", "middle")
    for number, row in enumerate(sorted(results.rows, key=results.ratio, reverse=True)):
        ratio, top = results.ratio(row), number * ROW + (ROW - BAR) // 2
        (start, end), wins, baseline = sorted([x(1), x(ratio)]), round(ratio, 2) >= 1, top + BAR - 2
        size = f'x="{start}" y="{top}" width="{max(1, end - start):.1f}" height="{BAR}"'
        yield f'<rect class="{"win" if wins else "loss"}" {size}/>'
        yield _text(0, baseline, row)
        yield _text(end + 4 if wins else start - 4, baseline, f"{ratio:.2f}", anchor="start" if wins else "end")
        yield _text(PANEL, baseline, results.best_peer(row), "note", "end")


def _text(x: float, y: float, words: str, style: str = "label", anchor: str = "start") -> str:
    return f'<text class="{style}" x="{x:g}" y="{y:g}" text-anchor="{anchor}">{escape(words, quote=False)}</text>'
