"""Finds the loops that go round a ring of stages in shared memory, and gives their asynchronous stores their waits.

    for s in range(n + 2):                        for s in range(n + 2):
        if s < n: fill(tile[s % 3])                   Wait(1); Sync
        if s >= 2: use(tile[(s + 1) % 3])             if s < n: fill(tile[s % 3])
                                                      if s >= 2: use(tile[(s + 1) % 3])
                                                      Commit
                                                  Wait(0); Sync

That one Sync both shows every thread the stage that has arrived, and frees the stage that is filled next.
It runs before the other barriers are placed. Any store that no Wait covers becomes an ordinary one.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

from hybrid.codegen.cuda.barriers import Sync, is_divergent, is_matrix_nest
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.rebuilding import map_blocks
from hybrid.ir.traversal import Access, accesses, jumps, touched, written


@dataclass(frozen=True)
class Commit(ir.Barrier):
    """The asynchronous stores that the thread has started since the last Commit make a group."""


@dataclass(frozen=True)
class Wait(ir.Barrier):
    """All but the thread's `pending` latest groups have finished."""

    pending: int


def with_waits(body: ir.Block, shared: Collection[ir.Buffer], has_async_copies: bool) -> ir.Block:
    def visit(block: ir.Block, covered: frozenset[ir.Buffer], is_uniform: bool) -> ir.Block:
        return tuple(new for stmt in block for new in statement(stmt, covered, is_uniform))

    def statement(stmt: ir.Stmt, covered: frozenset[ir.Buffer], is_uniform: bool) -> ir.Block:
        if isinstance(stmt, ir.Store) and stmt.asynchronous:
            return (replace(stmt, asynchronous=stmt.buffer in covered and _is_from_afar(stmt, shared)),)
        is_uniform = is_uniform and not (is_divergent(stmt) or is_matrix_nest(stmt))
        if not (is_uniform and isinstance(stmt, ir.For) and (lags := _lags(stmt, shared))):
            return (map_blocks(stmt, lambda inner: visit(inner, covered, is_uniform)),)
        stores = (use for use in accesses(stmt) if isinstance(use, ir.Store) and use.buffer in lags)
        late = {store.buffer for store in stores if has_async_copies and _is_from_afar(store, shared)}
        stage = Sync(None), *visit(stmt.body, covered | late, is_uniform)
        if not late:
            return (replace(stmt, body=stage),)
        return replace(stmt, body=(Wait(min(map(lags.__getitem__, late)) - 1), *stage, Commit())), Wait(0), Sync(None)

    return visit(body, frozenset(), is_uniform=True)


def _is_from_afar(store: ir.Store, shared: Collection[ir.Buffer]) -> bool:
    return store.asynchronous and not any(buffer in shared for buffer in touched(store.value))


def _lags(loop: ir.For, shared: Collection[ir.Buffer]) -> dict[ir.Buffer, int]:
    """For each ring, the iterations from the filling of a stage to its next use."""
    lags = {}
    for ring in () if jumps(loop.body) else (buffer for buffer in written(loop.body) if buffer in shared):
        stages = [(isinstance(use, ir.Store), _stage(use, loop.var)) for use in accesses(loop, ring)]
        filled, used = ([stage for fills, stage in stages if fills is wanted] for wanted in (True, False))
        if None not in filled + used and len(set(filled)) == 1 and isinstance(count := ring.shape[0], ir.Const):
            gaps = [((filled[0] or 0) - (stage or 0)) % int(count.value) for stage in used]
            if min(gaps, default=0) > 0:
                lags[ring] = min(gaps)
    return lags


def _stage(use: Access, loop_var: ir.Var) -> int | None:
    """The constant in `ring[(loop_var + constant) % len(ring), ...]`."""
    match use.indices:
        case ir.Op("mod", (position, count)), *_ if count == use.buffer.shape[0]:
            ahead = linear.sub(position, loop_var)
            return int(ahead.value) if isinstance(ahead, ir.Const) else None
    return None
