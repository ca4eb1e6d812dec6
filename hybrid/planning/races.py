"""Warns of the races in loops that the user said were independent: by a hint, or by binding them to GPU threads.

Neither changes the answer, since such a loop runs in order. Right GPU programs are full of accesses that analysis
cannot follow, such as `sums[thread + stride]`, so in a thread loop only collisions that are proved count.
"""

from hybrid.analysis.dependence import Dependence, carried
from hybrid.analysis.places import Place, statement_paths
from hybrid.errors import Span
from hybrid.ir import nodes as ir
from hybrid.ir.rebuilding import transform
from hybrid.ir.traversal import find, operands, touched, variables, written
from hybrid.transforms.passes.barriers.launch import SPLIT, counts_threads

_CLAIMS_INDEPENDENCE = ("parallel", "vectorize", "bind")


def race_warnings(program: ir.Program) -> tuple[tuple[str, Span], ...]:
    """For a program that has been split at its barriers."""
    found = {}
    for loop, path in statement_paths(program.body):
        if not (isinstance(loop, ir.For) and loop.span):
            continue
        if loop.hint in _CLAIMS_INDEPENDENCE and not loop.fixed:
            if conflicts := [each for each in carried(Place(program, path), loop) if each.reducer is None]:
                clearest = max(conflicts, key=lambda each: bool(each.iterations))
                found[loop.span] = f"the `{loop.hint}` hint was dropped: {clearest.describe(loop.numbering)}"
        elif loop.hint == SPLIT:
            for race in _certain_races(Place(program, path), loop):
                remedy = " Is a barrier missing?" if counts_threads(loop) else ""
                found[loop.span] = f"{loop.thread} has a race, so it runs in order: {race.describe()}.{remedy}"
    return tuple((message, span) for span, message in found.items())


def _certain_races(place: Place, loop: ir.For) -> list[Dependence]:
    changing, read = written(loop.body), {load.buffer for load in find(loop.body, ir.Load)}

    def is_harmless(node: ir.Expr | ir.Stmt) -> bool:
        """Whether every thread that gets here stores the same to the same element, which none of them looks at."""
        is_unread = isinstance(node, ir.Store) and node.buffer not in read
        return is_unread and loop.var not in variables(node) and not touched(operands(node)) & changing

    rest = transform(loop, lambda node: () if is_harmless(node) else node)
    return [race for race in carried(place, rest) if not race.reducer and race.iterations]
