"""Which values need a cotangent: those that depend on something wanted, and that something seeded depends on.

Two conditions let one forward program say both how to get its values and how gradients flow through it.
`if REVERSING: a else: b` has two blocks with the same effect. Only `a` is differentiated, and only `b` is run.
`a if SAVED else b` has two equal values. The backward pass reads `a`, and the gradient flows through `b`.

Neither is left in a backward program.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeGuard, TypeVar

from hybrid.analysis.places import Guard
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL
from hybrid.ir.rebuilding import T, transform
from hybrid.transforms.autodiff.layout import Layout, Site

REVERSING, SAVED = ir.Var("reversing?", BOOL), ir.Var("saved?", BOOL)
BEATS = {"min": "lt", "lesser": "lt", "max": "gt", "greater": "gt"}
Source = ir.Buffer | ir.Var
S = TypeVar("S")


def value_only(*block: ir.Stmt) -> ir.If:
    return ir.If(REVERSING, (), block)


def gradient_only(*block: ir.Stmt) -> ir.If:
    return ir.If(REVERSING, block)


def is_arm(frame: ir.For | Guard, reversing: bool) -> bool:
    return isinstance(frame, Guard) and frame.condition == REVERSING and frame.holds == reversing


def saved(copy: ir.Load, original: ir.Expr) -> ir.Select:
    return ir.Select(SAVED, copy, original)


def is_saved(node: ir.Expr | ir.Stmt) -> TypeGuard[ir.Select]:
    return isinstance(node, ir.Select) and node.condition == SAVED


def resolved(tree: T, being_filled: Collection[ir.Buffer] = ()) -> T:
    """The code to run. It reads each saved copy, except those that it is itself making."""

    def change(node: ir.Expr | ir.Stmt) -> ir.Expr | ir.Stmt | ir.Block:
        match node:
            case ir.Select(condition, ir.Load(buffer) as copy, original) if condition == SAVED:
                return original if buffer in being_filled else copy
            case ir.If(condition, _, otherwise) if condition == REVERSING:
                return otherwise
        return node

    return transform(tree, change)


@dataclass(frozen=True)
class Activity:
    active: set[Source]
    masked: set[Source]  # a branch, a min or a max may leave its cotangent at zero, whatever its value

    def flows_through(self, expr: ir.Expr) -> bool:
        return any(source in self.active for source, _ in sources(expr))


def activity_of(layout: Layout, wanted: Iterable[Source], seeded: Iterable[Source]) -> Activity:
    feeds: defaultdict[Source, list[Source]] = defaultdict(list)
    fed_by: defaultdict[Source, list[Source]] = defaultdict(list)
    masked = []
    for write in (write for buffer in layout.writes for write in differentiated_writes(layout, buffer)):
        for source, is_chosen in sources(write.value):
            feeds[source].append(write.access.buffer)
            fed_by[write.access.buffer].append(source)
            if is_chosen or (isinstance(source, ir.Buffer) and _is_conditional(layout, write, source)):
                masked.append(source)
    # In `t = x * w` and then `if c: t = 0`, the first value is that of the branch not taken.
    for buffer in layout.writes:
        writes = differentiated_writes(layout, buffer)
        stores = (w for w in writes if isinstance(w.access, ir.Store) and _is_conditional(layout, w, buffer))
        active = [write for write in writes if any(sources(write.value))]
        if any(write is not store and layout.may_precede(write, store) for store in stores for write in active):
            masked.append(buffer)
    return Activity(reached(wanted, feeds) & reached(seeded, fed_by), reached(masked, fed_by))


def _is_conditional(layout: Layout, write: Site, buffer: ir.Buffer) -> bool:
    """Whether a branch within the buffer's life decides if the statement runs."""
    frames = write.path[layout.depth(buffer) :]
    return any(isinstance(frame, Guard) and frame.condition != REVERSING for frame in frames)


def differentiated_writes(layout: Layout, buffer: ir.Buffer) -> list[Site]:
    return [write for write in layout.writes[buffer] if not any(is_arm(frame, False) for frame in write.path)]


def differentiable_operands(expr: ir.Expr) -> tuple[ir.Expr, ...]:
    match expr:
        case ir.Select(condition, then, otherwise):
            return (otherwise,) if condition == SAVED else (then, otherwise)
        case ir.Op(name, args):
            return () if name == "stop_gradient" else args
        case ir.Cast(value) | ir.Check(value):
            return (value,)
    return ()


def sources(expr: ir.Expr, is_chosen: bool = False) -> Iterator[tuple[Source, bool]]:
    """What a float varies with, each with whether it takes part only when it is chosen."""
    match expr:
        case _ if not expr.dtype.is_float:
            return
        case ir.Load(buffer):
            yield buffer, is_chosen
        case ir.Var():
            yield expr, is_chosen
        case ir.Select(condition):
            is_chosen |= condition != SAVED
        case ir.Op(name):
            is_chosen |= name in BEATS
    for operand in differentiable_operands(expr):
        yield from sources(operand, is_chosen)


def reached(starts: Iterable[S], edges: defaultdict[S, list[S]]) -> set[S]:
    found, pending = set(), list(starts)
    while pending:
        if (source := pending.pop()) not in found:
            found.add(source)
            pending += edges[source]
    return found
