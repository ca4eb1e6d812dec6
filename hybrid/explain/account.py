"""The account of one compiled program. A kernel's report is one account, and a graph's has one for each group."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import astuple, replace
from typing import Any

from hybrid.analysis.frequencies import known
from hybrid.analysis.places import Path, Place, loops_on, nested_blocks, operand_paths
from hybrid.driver.cache import AnyBuild
from hybrid.errors import Span
from hybrid.explain.lineage import trace
from hybrid.explain.listings import Notes, is_ours, listings
from hybrid.explain.remarks import Remarks
from hybrid.explain.report import Listing, Note, Report, Section, Tone, counted
from hybrid.explain.slowness import slowness
from hybrid.explain.work import brief, byte_count, size_in_bytes, totals, work_of
from hybrid.frontends.script.source import Source
from hybrid.frontends.signature import Translation
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import Number
from hybrid.ir.printer import show
from hybrid.ir.traversal import allocated, find, loops_in, statements, walk
from hybrid.runtime.builds import Build
from hybrid.transforms.results import AdjointSpan, RecomputedSpan

_HOISTED = "one test ahead of the loop stands for its checks; if that fails, a slower, checked copy runs"
GONE = Note("no loop is left: it was unrolled while compiling, or had nothing to do")
# For the class of a backward pass's spans: its listing's subject, and the note on a loop that has no such span.
_ROLES: dict[type[Span], tuple[str, Note]] = {
    RecomputedSpan: ("recomputed forward loops", Note("no recomputed loop of its own")),
    AdjointSpan: ("adjoint loops", Note("no adjoint loop of its own")),
}
_WITHIN_ADJOINT = Note("within each iteration of its adjoint loop")


class Account:
    def __init__(self, build: AnyBuild, sizes: Sequence[int], scalars: Sequence[Number]) -> None:
        """The sizes and scalars are those of one call: the code may serve many."""
        self.build, self._program = build, build.unscheduled
        parameters = (*(size for size, _ in self._program.sizes), *self._program.scalars)
        self._values = {var.name: value for var, value in zip(parameters, (*sizes, *scalars), strict=True)}
        self._lineage = trace(build.unscheduled, build.steps)
        self._remarks = Remarks(build.unscheduled, self._lineage)
        self._checks = _remaining_checks(build.unscheduled, build.scheduled)
        # The margin: each loop's remark, each nest's work, and what to beware of.
        self._notes: list[tuple[Span, Note]] = []
        self._first_notes: dict[tuple[Span, str], list[Note]] = {}
        self.sourceless: list[str] = []  # the remarks on the loops that no line stands for
        usual = _usual_statements(self._program.body)
        loops = [(stmt, path) for stmt, path in usual if isinstance(stmt, ir.For | ir.While) and not _only_clears(stmt)]
        for loop, path in loops:
            self._note_loop(loop, path)
        self._notes += [(around, _WITHIN_ADJOINT) for around in _around_recomputed(loops)]
        for loop, path in loops:
            if not any(isinstance(frame, ir.For) or frame.condition is None for frame in path):
                self._add(loop.span, Note(brief(work_of(self._program, (loop,), self._values))))
        for span, caution in (*self._checks, *((span, message) for message, span in build.warnings)):
            self._add(span, Note(caution, Tone.CAUTION))

    def terms(self) -> list[str]:
        return list(map(str, self._remarks.terms))

    def ways(self) -> list[str]:
        """How the loops run, without saying which is which."""
        return list(self._remarks.ways)

    def title(self) -> str:
        def typed(buffer: ir.Buffer) -> str:
            return f"{buffer.name}: {buffer.dtype}{[known(extent, self._values) for extent in buffer.shape]}"

        program = self._program
        scalars = [f"{var.name}={self._values[var.name]}" for var in program.scalars]
        results = f" -> {', '.join(map(typed, program.outputs))}" if program.outputs else ""
        device = "the CPU" if isinstance(self.build, Build) else "a GPU"
        return f"{program.name}({', '.join([*map(typed, program.inputs), *scalars])}){results}, on {device}"

    def work(self, names_tensors: bool = True) -> list[str]:
        program = self._program
        lines = list(totals(work_of(program, program.body, self._values), program, names_tensors))
        scratch = sorted((each for each in allocated(self.build.scheduled.body) if each.shape), key=lambda b: b.name)
        if scratch and names_tensors:
            sizes = (f"{each.name} ({byte_count(size_in_bytes(each, self._values))})" for each in scratch)
            lines.append(f"scratch: {', '.join(sizes)}")
        return lines

    def checks(self) -> list[str]:
        return [f"line {span.line}: {check}" if span else check for span, check in self._checks]

    def launches(self) -> list[str]:
        if isinstance(self.build, Build):
            return []
        module, lines = self.build.module, []
        for kernel in module.kernels:
            blocks = known(kernel.blocks, self._values)
            grid = f"{show(kernel.blocks)} blocks" if blocks is None else counted(blocks, "block")
            memory = f"{kernel.shared_bytes:,} bytes of shared memory"
            lines.append(f"{kernel.function.name}: {grid} of {counted(kernel.threads, 'thread')}, {memory}")
        waiting = "the call waits for the GPU, to hear of a fault" if module.may_fault else "the call does not wait"
        return [*lines, waiting, *slowness(self._program, self.build.scheduled, self._lineage, self._values)]

    def steps(self) -> list[str]:
        """Each after the lines of the loops that it concerns."""
        lines = {loop.name: loop.span.line for loop in loops_in(self._program.body) if loop.span}
        places = [sorted({lines[name] for name in names if name in lines}) for names in self._lineage.subjects]
        labels = [f"line{'s' * (len(each) > 1)} {', '.join(map(str, each[:3]))}" if each else "" for each in places]
        width = max(map(len, labels), default=0)
        return [f"{label:<{width}}  {step.describe()}" for label, step in zip(labels, self.build.steps, strict=True)]

    def listings(self, source: Source | None, missing: Note, is_shown: Callable[[str], bool]) -> list[Listing]:
        """`missing` goes beside a loop that is not in the program. `is_shown` is asked about each file."""
        noted = [span for span, _ in self._notes if is_shown(span.file)]
        loops = (stmt for stmt in statements(self._program.body) if isinstance(stmt, ir.For | ir.While))
        present = {type(loop.span) for loop in loops if loop.span and is_shown(loop.span.file)}
        if not present & _ROLES.keys():
            spans = [node.span for node in walk(self._program.body) if node.span and is_shown(node.span.file)]
            return listings(source, dict.fromkeys([*noted, *spans]), self._margin(noted), missing)
        found: list[Listing] = []
        for role, (subject, note) in [(Span, ("forward loops", missing)), *_ROLES.items()]:
            spans = [span for span in noted if type(span) is role and role in present]
            found += [replace(each, subject=subject) for each in listings(None, spans, self._margin(spans), note)]
        return found

    def _margin(self, spans: Collection[Span]) -> Notes:
        margin: dict[tuple[str, int], dict[Note, None]] = defaultdict(dict)
        for span, note in self._notes:
            if span in spans:
                margin[span.file, span.line][note] = None
        return margin

    def _add(self, span: Span | None, note: Note) -> None:
        if span:
            self._notes.append((span, note))

    def _note_loop(self, loop: ir.For | ir.While, path: Path) -> None:
        if isinstance(loop, ir.While):
            notes, label = [Note("serial: each turn of a while loop decides whether there is another", Tone.SERIAL)], ""
        else:
            notes, label = self._remarks.notes(loop, Place(self._program, path)), _label(loop, path)
        if loop.span is None:
            self.sourceless += [f"{show(loop).partition(':')[0]}: {note.text}" for note in notes]
            return
        # A helper that is called twice, or a loop with several gradients, has several loops for one line.
        first = self._first_notes.setdefault((loop.span, label), notes)
        for note in notes:
            again = "" if note in first else "again, "
            self._add(loop.span, Note(label + again + note.text, note.tone))


def _around_recomputed(loops: Sequence[tuple[ir.For | ir.While, Path]]) -> list[Span]:
    """The adjoint loops that hold recomputed ones, as places in the listing of those."""
    around = (outer.span for loop, path in loops if type(loop.span) is RecomputedSpan for outer in loops_on(path))
    return [RecomputedSpan(*astuple(span)) for span in around if type(span) is AdjointSpan]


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


def _remaining_checks(unscheduled: ir.Program, scheduled: ir.Program) -> list[tuple[Span | None, str]]:
    """The checks that are left to run time, in words, in the order of their lines."""
    steps = [stmt for stmt, _ in _usual_statements(scheduled.body)]
    usual = (node for stmt in steps for node in (stmt, *(operand for operand, _ in operand_paths(stmt))))
    found = {(_users(node.span), _check(node)): None for node in usual if isinstance(node, ir.Check | ir.Assert)}
    found |= {(_users(stmt.span), _HOISTED): None for stmt in statements(unscheduled.body) if _is_hoisted_test(stmt)}
    return sorted(found, key=lambda each: each[0].line if each[0] else 0)


def _users(span: Span | None) -> Span | None:
    """A line of one of our own operators would mean nothing to the reader."""
    return None if span is None or is_ours(span.file) else span


def _is_hoisted_test(stmt: ir.Stmt) -> bool:
    """It takes the span of the nest that it chooses a copy of."""
    if not isinstance(stmt, ir.If) or stmt.span is None:
        return False
    return any(each.span == stmt.span and isinstance(each, ir.For | ir.While) for each in statements(stmt.otherwise))


def _usual_statements(block: ir.Block, path: Path = ()) -> Iterator[tuple[ir.Stmt, Path]]:
    """All but those of the checked copies of nests."""
    for stmt in block:
        yield stmt, path
        for inner, frame in nested_blocks(stmt)[: 1 if _is_hoisted_test(stmt) else None]:
            yield from _usual_statements(inner, (*path, frame))


def _check(node: ir.Check | ir.Assert) -> str:
    span = _users(node.span)
    subject = f"`{span.text[span.start : span.end]}`" if span else "an operator" if node.span else "generated code"
    return f"{subject} is checked as it runs, and may raise {node.fault.error.__name__}"


def account_of(build: AnyBuild, translation: Translation, sizes: Sequence[int], leaves: Sequence[Any]) -> Account:
    return Account(build, sizes, [*(leaves[at] for at in translation.scalar_positions), *translation.constants])


def explain(
    source: Source, build: AnyBuild, translation: Translation, sizes: Sequence[int], leaves: Sequence[Any]
) -> Report:
    account = account_of(build, translation, sizes, leaves)
    general = ["Some extents are left to run time, so this code serves other shapes too."] if sizes else []
    sections = [
        Section(account.title(), (*general, *account.listings(source, GONE, lambda _: True))),
        Section("Loops with no line of their own", tuple(account.sourceless)),
        Section("Tuned by measuring", tuple(f"{question} = {answer}" for question, answer in build.answers)),
        Section("Key", tuple(account.terms())),
        Section("Work", tuple(account.work())),
        Section("Checks left to run time", tuple(account.checks() or ["none"])),
        Section("Launches", tuple(account.launches())),
        Section("Schedule", tuple(account.steps() or ["the loops run as they are written"]), is_detail=True),
    ]
    return Report.of([section for section in sections if section.parts], show(build.scheduled))
