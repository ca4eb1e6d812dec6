"""A hint never changes the answer. One that might have is reported, so that the user learns of the dependence."""

from hybrid.analysis.dependence import carried
from hybrid.analysis.places import Place, statement_paths
from hybrid.errors import Span
from hybrid.ir.nodes import For, Program

_CLAIMS_INDEPENDENCE = ("parallel", "vectorize", "bind")


def unsafe_hints(program: Program) -> tuple[tuple[str, Span], ...]:
    found = {}
    for loop, path in statement_paths(program.body):
        if isinstance(loop, For) and loop.hint in _CLAIMS_INDEPENDENCE and loop.span and not loop.fixed:
            conflicts = [each for each in carried(Place(program, path), loop) if each.reducer is None]
            if conflicts:
                clearest = max(conflicts, key=lambda each: bool(each.iterations))
                found[loop.span] = f"the `{loop.hint}` hint was dropped: {clearest.describe(loop.numbering)}"
    return tuple((message, span) for span, message in found.items())
