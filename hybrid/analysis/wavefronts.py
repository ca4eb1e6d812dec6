"""Recognises a table whose elements wait only for those on their left and above, as in a dynamic programme.

Each statement of a row has a column. In a table of some slant, nothing waits for a statement whose
`slant * row + column` is greater than its own. So it can be cut into tiles along those lines, and the statements that
share a value of `(slant + 1) * row + column` are a wavefront: those of different rows are independent.
"""

from collections.abc import Collection

from hybrid.analysis.dependence import overtaken
from hybrid.analysis.places import Place, leaves, loops_on
from hybrid.analysis.regions import Site
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import is_arithmetic

_STEEPEST = 2


def skewed_columns(rows: ir.For, sweeps: Collection[str], skew: int) -> list[Site]:
    """`skew * row + column` for each of the nest's leaves. `sweeps` names the loops of its body that go along a row.

    They are lined up with the last of them. What stands before them is in the column before the first, and what
    follows them is in the column after the last.
    """
    last = [stmt for stmt in rows.body if isinstance(stmt, ir.For) and stmt.name in sweeps][-1]
    sites, beside = [], linear.sub(last.start, 1)
    for _, path in leaves((rows,)):
        sweep = next((loop for loop in loops_on(path) if loop.name in sweeps), None)
        column = linear.add(sweep.var, linear.sub(last.start, sweep.start)) if sweep else beside
        sites.append((linear.add(linear.mul(rows.var, skew), column), path))
        beside = last.stop if sweep is last else beside
    return sites


def least_slant(place: Place, rows: ir.For, sweeps: Collection[str]) -> int | None:
    """None if a row needs too much of those above it. The rows' own buffers are not considered."""
    for slant in range(_STEEPEST + 1):
        keys = [key for key, _ in skewed_columns(rows, sweeps, slant)]
        if is_arithmetic(keys) and not overtaken(place, rows, list(zip(leaves((rows,)), keys, strict=True))):
            return slant
    return None
