"""What differs from one iteration of a loop to the next, when several run in lock-step."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from hybrid.analysis.dependence import Dependence, backward, carried
from hybrid.analysis.places import Guard, Place, statement_paths
from hybrid.ir import linear
from hybrid.ir.linear import Linear
from hybrid.ir.nodes import Allocate, Block, Break, Buffer, Const, Expr, For, Load, Op, Store, Update, Var, While
from hybrid.ir.traversal import (
    Tree,
    allocated,
    jumps,
    loops_in,
    may_fault,
    results_of,
    statements,
    variables,
    walk,
    written,
)

SHUFFLED_STRIDE = 4  # up to this stride, an access is whole vectors and a shuffle; past it, one element at a time


@dataclass(frozen=True)
class Varying:
    """The loop variable, and the loop's own scalars that depend on it. All else is the same in every iteration."""

    var: Var
    scalars: frozenset[Buffer]

    def affects(self, tree: Tree) -> bool:
        return any(
            node == self.var if isinstance(node, Var) else isinstance(node, Load) and node.buffer in self.scalars
            for node in walk(tree)
        )

    def affects_by_data(self, tree: Tree) -> bool:
        return any(isinstance(node, Load) and node.buffer in self.scalars for node in walk(tree))


def dependences_in_lanes(place: Place, loop: For) -> list[Dependence]:
    """Those that would matter if each statement ran for several iterations before the next.

    Where the loads all come before the stores, it does no harm that later iterations overwrite what was loaded.
    """
    found, body = carried(place, loop), loop.body
    at = next((at for at, stmt in enumerate(body) if any(each.shape for each in written((stmt,)))), 0)
    shares_scalars = any(not each.shape for each in results_of(body[at:]) if each not in allocated(body))
    if not (found and at) or loops_in(body) or has_exits(body) or may_fault(loop) or shares_scalars:
        return found
    stores = replace(loop, body=(*map(Allocate, allocated(body[:at])), *body[at:]))
    if carried(place, stores) or backward(place, stores, body[:at], stores.body):
        return found
    return [each for each in found if each.buffer not in written(body[at:])]


def has_exits(block: Block) -> bool:
    """Whether it holds a loop that the iterations around it may leave at different times."""
    return any(isinstance(stmt, While | Break) for stmt in statements(block))


def varying_in(loop: For, scanned: Iterable[Buffer] = ()) -> Varying:
    """`scanned` are the scalars that it carries."""
    private = allocated(loop.body)
    paths = statement_paths(loop.body)
    writes = [(s, path) for s, path in paths if isinstance(s, Store | Update) and s.buffer in private]
    varying = Varying(loop.var, frozenset(scanned))

    def diverges(frame: For | Guard) -> bool:
        if isinstance(frame, For):
            return varying.affects((frame.start, frame.stop)) or bool(jumps(frame.body))
        return frame.condition is None or varying.affects(frame.condition)

    while True:
        before = varying.scalars
        for stmt, path in writes:
            if stmt.buffer not in varying.scalars and (varying.affects(stmt) or any(map(diverges, path))):
                varying = Varying(loop.var, varying.scalars | {stmt.buffer})
        if varying.scalars == before:
            return varying


def packed_run(offset: Expr, lane: Var, width: int) -> tuple[Expr, int] | None:
    """For an offset that is `first + lane // sharers` in each of `width` lanes, as for packed weights: those two."""
    match [term for term in Linear.of(offset).terms if lane in variables(term)]:
        case [Op("floordiv", (value, Const(int(sharers)))) as term] if 1 < sharers < width and width % sharers == 0:
            start, rest = Linear.of(linear.sub(value, lane)), linear.sub(offset, term)
            is_even = all(factor % sharers == 0 for factor in (start.constant, *start.terms.values()))
            if is_even and lane not in variables((start.expr(), rest)):
                quotient = Linear({part: k // sharers for part, k in start.terms.items()}, start.constant // sharers)
                return linear.add(rest, quotient.expr()), sharers
    return None
