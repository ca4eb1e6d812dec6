"""Says when a kernel would leave most of a GPU idle, and which of its loops are the reason."""

from collections.abc import Iterator

from hybrid.analysis.dependence import carried
from hybrid.analysis.frequencies import Frequencies, Values
from hybrid.analysis.places import Place, loops_on, statement_paths
from hybrid.errors import Span
from hybrid.explain.lineage import Lineage
from hybrid.explain.listings import is_ours
from hybrid.explain.remarks import why_in_order
from hybrid.explain.report import counted
from hybrid.ir import nodes as ir
from hybrid.ir.nodes import LoopKind
from hybrid.ir.traversal import find, loops_in
from hybrid.planning.costs import UNKNOWN_TRIPS
from hybrid.planning.gpu.widths import FEWEST_THREADS, narrow, widths

_FEWEST_STEPS = 100_000  # one after another. Fewer take about as long as a few launches, on however few threads
_MOST_LOOPS = 3


def slowness(unscheduled: ir.Program, scheduled: ir.Program, lineage: Lineage, values: Values) -> list[str]:
    """Nothing for a kernel that fills the device, or that is too small for that to matter."""
    few = narrow(widths(scheduled, values))
    if sum(each.steps for each in few) < _FEWEST_STEPS:
        return []
    share, threads = sum(each.share for each in few), max(each.threads for each in few if each.work >= few[0].work / 4)
    verdict = f"this kernel will be slow: {share:.0%} of its work runs on at most {counted(threads, 'thread')}"
    reasons = dict.fromkeys(_reasons(unscheduled, scheduled, few[0].launch, lineage, values))
    return [
        f"{verdict}, and a large GPU needs {FEWEST_THREADS:,} or more",
        *(
            [*reasons][:_MOST_LOOPS]
            or ["no dependence forces that, but the planner found no more independent iterations"]
        ),
    ]


def _reasons(
    unscheduled: ir.Program, scheduled: ir.Program, launch: ir.For, lineage: Lineage, values: Values
) -> Iterator[str]:
    """For the user's loops that run in order, in the launch or around it, the longest first."""
    for turns in find(launch, ir.While):
        yield f"{_named(turns.span)} runs in order: each turn decides whether there is another"
    around = next(loops_on(path) for stmt, path in statement_paths(scheduled.body) if stmt is launch)
    parts = (part for part in (*around, *loops_in(launch.body)) if part.kind in (LoopKind.SERIAL, LoopKind.UNROLL))
    names = {name for part in parts for name in lineage.origins.get(part.name, ())}
    counts = Frequencies(unscheduled.body, values, open_trips=UNKNOWN_TRIPS)
    loops = [(stmt, path) for stmt, path in statement_paths(unscheduled.body) if isinstance(stmt, ir.For)]
    for loop, path in sorted(loops, key=lambda each: -counts.trips(each[0])):
        if loop.name in names and loop.span:
            ordered = [each for each in carried(Place(unscheduled, path), loop) if not each.reducer]
            if (ordered or find(loop, ir.Break)) and (reason := why_in_order(unscheduled, loop, ordered)):
                yield f"{_named(loop.span)} runs in order: {reason}"


def _named(span: Span | None) -> str:
    if span is None or is_ours(span.file):
        return "a loop of one of the library's functions"
    return f"line {span.line}: `{span.text.strip().removesuffix(':')}`"
