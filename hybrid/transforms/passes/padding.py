"""Array padding: a cache line more for each row of a temporary whose columns would all fall in one set of the cache."""

from dataclasses import replace

from hybrid.analysis.places import Path, access_paths, loops_on
from hybrid.ir import nodes as ir
from hybrid.ir.rebuilding import renamed, replace_each
from hybrid.ir.traversal import Access, allocated, find, variables

_LINE = 64  # bytes
_CLASHING = 1024  # bytes. Rows that are a multiple of this apart share at most four of L1's sets


def pad_rows(program: ir.Program) -> ir.Program:
    uses: dict[ir.Buffer, list[tuple[Access, Path]]] = {b: [] for b in allocated(program.body) if _may_clash(b)}
    for access, path in access_paths(program.body) if uses else ():
        uses.get(access.buffer, []).append((access, path))
    padded = {
        buffer: replace(buffer, shape=(*buffer.shape[:-1], ir.Const(_row_length(buffer) + _LINE // buffer.dtype.size)))
        for buffer, sites in uses.items()
        if not any(_needs_dense_rows(use) for use, _ in sites) and any(_walks_a_column(*site) for site in sites)
    }
    lengths = {old.name: (_row_length(old), _row_length(new)) for old, new in padded.items()}

    def prefetching(loop: ir.For) -> ir.For:
        spans = ((name, distance, *lengths.get(name, (1, 1))) for name, distance in loop.ahead)
        return replace(loop, ahead=tuple((name, far // old * new + far % old) for name, far, old, new in spans))

    return (
        replace(program, body=replace_each(renamed(program.body, padded), ir.For, prefetching)) if padded else program
    )


def _row_length(buffer: ir.Buffer) -> int:
    return int(length.value) if len(buffer.shape) > 1 and isinstance(length := buffer.shape[-1], ir.Const) else 0


def _may_clash(buffer: ir.Buffer) -> bool:
    size = _row_length(buffer) * buffer.dtype.size
    return size > 0 and size % _CLASHING == 0 and not buffer.strides


def _walks_a_column(access: Access, path: Path) -> bool:
    """Whether a loop over rows runs in lock-step, or inside a loop over columns."""
    columns, is_inside = variables(access.indices[-1]), False
    for loop in loops_on(path):
        is_lock_step = loop.kind in (ir.LoopKind.VECTOR, ir.LoopKind.JAM)
        if loop.var in variables(access.indices[:-1]) and (is_inside or is_lock_step):
            return True
        is_inside |= loop.var in columns
    return False


def _needs_dense_rows(access: Access) -> bool:
    """A loop that was collapsed runs on from one row into the next, and would lose its vectors to a gap."""
    return isinstance(access, ir.Window) or any(op.name == "mod" for op in find(access.indices[-1], ir.Op))
