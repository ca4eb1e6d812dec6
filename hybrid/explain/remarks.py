"""Optimisation remarks: how each loop runs, or why it stayed serial."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hybrid.analysis.dependence import Dependence, carried, sole_reducer
from hybrid.analysis.frequencies import most_trips
from hybrid.analysis.places import Place
from hybrid.analysis.ranges import Ranges
from hybrid.analysis.scans import scans_of
from hybrid.explain.lineage import Lineage, Route
from hybrid.explain.listings import short_name
from hybrid.explain.report import Note, Tone, listed
from hybrid.explain.work import data_operators
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.operators import OPERATORS
from hybrid.ir.traversal import Access, accesses, loops_in
from hybrid.transforms.results import AdjointSpan
from hybrid.transforms.rewrites.kinds import control_obstacle, obstacle


@dataclass(frozen=True)
class Term:
    wording: str
    meaning: str
    placeholder: str = "N"

    def __str__(self) -> str:
        return f"{self.wording.format(self.placeholder)}: {self.meaning}"


_KINDS = {
    LoopKind.PARALLEL: Term("threads", "the iterations are shared among the CPU's cores"),
    LoopKind.VECTOR: Term("vectors of {}", "N iterations run at once, in the lanes of SIMD instructions"),
    LoopKind.JAM: Term("register tiles of {}", "N iterations run side by side, and share what they load"),
    LoopKind.UNROLL: Term("unrolled by {}", "N iterations are written out, one after another"),
    LoopKind.BLOCK: Term("blocks", "the iterations are shared among the blocks of a launch"),
    LoopKind.THREAD: Term("{} threads a block", "the iterations are shared among the threads of each block"),
    LoopKind.MATRIX: Term("tensor cores", "small matrix products run on the GPU's matrix units"),
}
_SERIAL = Term("serial", "the iterations run in order, which costs little if other loops of the nest are spread out")
_TILES = Term("in tiles of {}", "the loop is cut into runs of at most N iterations")
_PARTIAL = Term("partial results", "a reduction's terms are gathered in parts, so floats may round differently")
_SCAN = Term("a scan", "what each iteration leaves for the next is regrouped, so floats may round differently")
_FLATTENED = Term("one loop with {}", "nested loops are counted through as a single one", "line N")
_FUSED = Term("fused with {}", "the loops run together, while the data that they share is still in cache", "line N")
_SHARING = (LoopKind.PARALLEL, LoopKind.BLOCK, LoopKind.THREAD)
_CONCURRENT = (*_SHARING, LoopKind.VECTOR, LoopKind.JAM, LoopKind.MATRIX)
_NO_GAIN = "the planner expects no gain from a second thread"
_GUESSED_TRIPS = 32
_WORTH_MENTIONING = 0.25  # of the work of the part of a loop that does most


class Remarks:
    def __init__(self, program: ir.Program, lineage: Lineage) -> None:
        self._program, self._lineage = program, lineage
        self.ways: dict[str, None] = {}  # in which the loops so far run at once
        self.terms: dict[Term, None] = {}  # those that the notes have used

    def notes(self, loop: ir.For, place: Place) -> list[Note]:
        """A loop's statements may have gone different ways. The way that does most of the work comes first."""
        ways: dict[tuple[object, ...], list[Route]] = defaultdict(list)
        for route in self._lineage.routes:
            if any(each is loop for each in route.before) and (parts := self._parts(loop, route)):
                ways[tuple((part.kind, part.width) for part in parts if part.kind in _CONCURRENT)].append(route)
        if not ways:
            ending = self._lineage.endings.get(loop.name)
            return [Note(f"no loop is left, after the step: {ending.describe()}" if ending else "no loop is left")]
        heaviest = sorted((max(routes, key=self._weight) for routes in ways.values()), key=self._weight, reverse=True)
        least = _WORTH_MENTIONING * self._weight(heaviest[0])
        dependences = carried(place, loop)
        notes = [self._note(loop, route, dependences) for route in heaviest if self._weight(route) >= least]
        first, *others = dict.fromkeys(notes)
        return [first, *(replace(note, text=f"in part, {note.text}") for note in others)]

    def _parts(self, loop: ir.For, route: Route) -> list[ir.For]:
        return [part for part in route.after if loop.name in self._lineage.origins[part.name]]

    def _trips(self, route: Route) -> dict[str, int | None]:
        """The most iterations of each loop, for the sizes that were planned for. None if data or a scalar decides."""
        ranges = Ranges.typical(self._program).within(*route.after)
        return {loop.name: most_trips(loop, ranges) for loop in route.after}

    def _weight(self, route: Route) -> int:
        cost = 1 + sum(OPERATORS[name].cost for name in data_operators(route.statement))
        return cost * math.prod(trips or _GUESSED_TRIPS for trips in self._trips(route).values())

    def _is_shared(self, route: Route) -> bool:
        trips = self._trips(route)
        return any(part.kind in _SHARING and trips[part.name] != 1 for part in route.after)

    def _note(self, loop: ir.For, route: Route, dependences: Sequence[Dependence]) -> Note:
        trips = self._trips(route)
        parts = [part for part in self._parts(loop, route) if trips[part.name] != 1]
        kinds = [_kind(part, route) for part in parts]
        widths: dict[LoopKind, int] = {}
        for part, kind in zip(parts, kinds, strict=True):
            widths[kind] = part.width * (widths.get(kind, 1) if kind in (LoopKind.UNROLL, LoopKind.JAM) else 1)
        words = [self._say(_KINDS[kind], width) for kind, width in widths.items() if kind in _KINDS]
        sharers = {name for part in parts for name in self._lineage.origins[part.name]}
        flattened = [other for other in route.before if other.name in sharers and other is not loop]
        if LoopKind.SERIAL in kinds[1:] and not flattened and (tile := self._tile(loop, route, parts)):
            words.insert(kinds[0] in _KINDS, self._say(_TILES, tile))
        is_reduction = bool(dependences) and all(each.reducer for each in dependences)
        if is_reduction and widths.keys() & {*_SHARING, LoopKind.VECTOR}:
            words.append(self._say(_PARTIAL))
        if LoopKind.VECTOR in widths and self._is_scan(loop):
            words.append(self._say(_SCAN))
        for term, others in ((_FLATTENED, flattened), (_FUSED, self._fused_with(loop, route))):
            if lines := _lines(others, loop):
                words.append(self._say(term, lines))
        if widths.keys() & _CONCURRENT:
            self.ways |= {_KINDS[kind].wording.format(widths[kind]): None for kind in _CONCURRENT if kind in widths}
            if loop is route.before[0] and not self._is_shared(route):
                reason = None if is_reduction else why_in_order(self._program, loop, dependences)
                words[-1] += f"; on one thread: {reason or _NO_GAIN}"
            return Note(", ".join(words), Tone.FAST)
        reason = why_in_order(self._program, loop, dependences) or self._choice(loop, route)
        return Note("; ".join([f"{self._say(_SERIAL)}: {reason}", *words]), Tone.SERIAL)

    def _is_scan(self, loop: ir.For) -> bool:
        parts = (part for route in self._lineage.routes for part in self._parts(loop, route))
        vectors = {part.name: part for part in parts if part.kind is LoopKind.VECTOR}.values()
        return any(scan.link for part in vectors for scan in scans_of(self._program, part) or ())

    def _tile(self, loop: ir.For, route: Route, parts: Sequence[ir.For]) -> int | None:
        """The length of the runs that the first part counts, unless the parts go over the loop more than once."""
        trips = self._trips(route)
        count, *lengths = (trips[part.name] or 0 for part in parts)
        whole = most_trips(loop, Ranges.typical(self._program).within(*route.before))
        return math.prod(lengths) if whole and count * math.prod(lengths) <= 2 * whole else None

    def _say(self, term: Term, detail: int | str = 0) -> str:
        self.terms[term] = None
        return term.wording.format(f"{detail:,}" if isinstance(detail, int) else detail)

    def _fused_with(self, loop: ir.For, route: Route) -> list[ir.For]:
        """The loops of other nests that it shares a loop with, or that it is now directly inside."""
        own = {each.name for each in route.before}
        met: set[str] = set()
        around: set[str] = set()
        for part in route.after:
            origins = self._lineage.origins[part.name]
            if loop.name in origins:
                met |= around | (origins - own)
            around = set() if origins & own else around | origins
        return [other for other in loops_in(self._program.body) if other.name in met]

    def _choice(self, loop: ir.For, route: Route) -> str:
        """Why a loop stayed serial although its iterations are independent."""
        last = self._parts(loop, route)[-1]
        if self._trips(route)[last.name] == 1 and len(self._parts(loop, route)) == 1:
            return "it has one iteration"
        is_in_lanes = any(part.kind is LoopKind.VECTOR for part in route.after[: route.after.index(last)])
        if is_in_lanes or self._is_shared(route):
            return "independent, but other loops share out the work"
        return f"independent, but {_NO_GAIN}"


def _lines(loops: Sequence[ir.For], seen_from: ir.For) -> str:
    """Where the loops are, for a reader who is looking at another. Those on its own line are left out."""
    here = (seen_from.span.file, seen_from.span.line) if seen_from.span else ("", 0)
    places = sorted({(loop.span.file, loop.span.line) for loop in loops if loop.span} - {here})
    numbers = [str(line) if file == here[0] else f"{line} of {short_name(file)}" for file, line in places]
    return f"line{'s' * (len(numbers) > 1)} {listed(numbers)}" if numbers else ""


def _kind(part: ir.For, route: Route) -> LoopKind:
    """The loops inside a product that the tensor cores take have no kind of their own."""
    around = route.after[: route.after.index(part)]
    return LoopKind.MATRIX if any(each.kind is LoopKind.MATRIX for each in around) else part.kind


def why_in_order(program: ir.Program, loop: ir.For, dependences: Sequence[Dependence]) -> str | None:
    """Why the iterations cannot run at once, in the user's own names. None if nothing stands in the way."""
    if (reason := control_obstacle(loop, LoopKind.PARALLEL)) or not dependences:
        return reason or obstacle(program, loop, LoopKind.PARALLEL, [])
    # A true dependence says more than a reduction, whose order is free.
    dependence = min(dependences, key=lambda each: (each.reducer is not None, not each.iterations))
    uses = accesses(loop.body, dependence.buffer)
    name = dependence.buffer.name
    if isinstance(loop.span, AdjointSpan) and (of := re.fullmatch(r"d_(.+)|(.+)_gradient(?:_\d+)*", name)):
        name = f"the gradient of {_as_written(of[1] or of[2], accesses(loop.body))}"
    else:
        name = _as_written(name, uses)
    buffer = replace(dependence.buffer, name=name)
    element = f"the same element of {buffer.name}" if buffer.shape else buffer.name
    if program.strict and buffer.dtype.is_float and sole_reducer(uses):
        return f"strict=True keeps the order in which it accumulates into {element}"
    if dependence.reducer:
        return f"its iterations {'' if dependence.iterations else 'may '}accumulate into {element}"
    return replace(dependence, buffer=buffer).describe(loop.numbering)


def _as_written(name: str, uses: Sequence[Access]) -> str:
    """The user's `total`, where a pass has made a `total_2` or a `total_wide` of it."""
    words = {word for use in uses if use.span for word in re.findall(r"\w+", use.span.text)}
    return max((word for word in words if f"{name}_".startswith(f"{word}_")), key=len, default=name)
