"""The notes that stand beside the source: each loop's fate, each nest's work, and what to beware of."""

import re
from collections import defaultdict
from collections.abc import Callable

from hybrid.analysis.places import Path, Place, loops_on
from hybrid.errors import Span
from hybrid.explain import figures
from hybrid.explain.checks import usual_statements
from hybrid.explain.document import Listing, Note, Tone
from hybrid.explain.fates import Fates
from hybrid.explain.listings import listings
from hybrid.explain.work import Values, work_of
from hybrid.frontends.script.source import Source
from hybrid.ir import nodes as ir
from hybrid.ir.printer import show
from hybrid.ir.traversal import find, loops_in, walk


class Margin:
    def __init__(self, program: ir.Program, fates: Fates, values: Values) -> None:
        self._program, self._fates = program, fates
        self._notes: dict[tuple[str, int], dict[Note, None]] = defaultdict(dict)  # by file and line
        self._noted: dict[Span, None] = {}
        self._first_notes: dict[tuple[Span, str], list[Note]] = {}
        self.sourceless: list[str] = []  # the fates of the loops that no line stands for
        usual = usual_statements(program.body)
        loops = [(stmt, path) for stmt, path in usual if isinstance(stmt, ir.For | ir.While) and not _only_clears(stmt)]
        for loop, path in loops:
            self._note_loop(loop, path)
        for loop, path in loops:
            if not any(isinstance(frame, ir.For) or frame.condition is None for frame in path):
                self.add(loop.span, Note(figures.brief(work_of(program, (loop,), values))))

    def listings(self, source: Source | None, missing: Note, is_shown: Callable[[str], bool]) -> list[Listing]:
        """`missing` goes beside a loop that is not in the program. `is_shown` is asked about each file."""
        spans = dict.fromkeys([*self._noted, *(node.span for node in walk(self._program.body))])
        return listings(source, [span for span in spans if span and is_shown(span.file)], self._notes, missing)

    def add(self, span: Span | None, note: Note) -> None:
        if span:
            self._notes[span.file, span.line][note] = self._noted[span] = None

    def _note_loop(self, loop: ir.For | ir.While, path: Path) -> None:
        if isinstance(loop, ir.While):
            notes, label = [Note("serial: each turn of a while loop decides whether there is another", Tone.SERIAL)], ""
        else:
            notes, label = self._fates.notes(loop, Place(self._program, path)), _label(loop, path)
        if loop.span is None:
            self.sourceless += [f"{show(loop).partition(':')[0]}: {note.text}" for note in notes]
            return
        # A helper that is called twice, or a backward pass, has several loops for one line.
        first = self._first_notes.setdefault((loop.span, label), notes)
        for note in notes:
            again = "" if note in first else "again, "
            self.add(loop.span, Note(label + again + note.text, note.tone))


def _only_clears(loop: ir.For | ir.While) -> bool:
    """Whether it is one of ours, that fills a new tensor."""
    return loop.span is None and not find(loop, ir.Load)


def _label(loop: ir.For, path: Path) -> str:
    """Tells apart the nested loops that one line makes, as with `grid` or `compute`."""
    around = [other for other in loops_on(path) if _line_of(other) == _line_of(loop)]
    nest = [*around, *(inner for inner in loops_in((loop,)) if _line_of(inner) == _line_of(loop))]
    names = [re.sub(r"(_\d+)+$", "", each.name) for each in nest]
    if len(nest) == 1 or loop.span is None:
        return ""
    return f"{names[len(around)]}: " if len(set(names)) == len(nest) else f"axis {len(around)}: "


def _line_of(node: ir.Node) -> tuple[str, int] | None:
    return (node.span.file, node.span.line) if node.span else None
