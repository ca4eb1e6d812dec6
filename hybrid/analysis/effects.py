"""Symbolic execution: what a block leaves in the elements that it writes, in terms of what they held before it.

Two spellings of one computation, with other temporaries, branches or order, then have the same expression.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.rebuilding import substitute, transform
from hybrid.ir.traversal import (
    Tree,
    accesses,
    allocated,
    conflict,
    is_arithmetic,
    jumps,
    may_fault,
    node_count,
    touched,
    variables,
    written,
)

_UNKNOWN = "unknown value"  # the space keeps it apart from every name in a program
_LARGEST = 200  # nodes in a value


def is_known(tree: Tree) -> bool:
    return all(var.name != _UNKNOWN for var in variables(tree))


@dataclass
class Effects:
    """A loop that treats each element alike runs once, for an element whose index is one of `axes`."""

    fold: Callable[[ir.Expr], ir.Expr] = lambda node: node  # simplifies a node whose operands have been
    hold: Callable[[ir.Expr, str], ir.Expr] = lambda value, name: value  # may put a new value in a scalar of that name
    elements: dict[ir.Buffer, ir.Load | None] = field(default_factory=dict)  # None if it is not known which
    values: dict[ir.Buffer, ir.Expr] = field(default_factory=dict)
    axes: dict[ir.Var, ir.For] = field(default_factory=dict)

    def value(self, expr: ir.Expr) -> ir.Expr:
        def current(node: ir.Expr) -> ir.Expr:
            if isinstance(node, ir.Load) and node.buffer in self.elements:
                return self.values[node.buffer] if self.elements[node.buffer] == node else ir.Var(_UNKNOWN, node.dtype)
            return self.fold(node)

        found = transform(expr, current)
        return found if node_count(found) <= _LARGEST else ir.Var(_UNKNOWN, expr.dtype)

    def holds(self, buffer: ir.Buffer, value: ir.Expr) -> bool:
        return self.elements[buffer] is not None and self.values[buffer] == value

    def after(self, block: Sequence[ir.Stmt], depth: int = 0) -> "Effects":
        """For a block that has no jump or call. Faults are ignored."""
        now = replace(self, elements=dict(self.elements), values=dict(self.values))
        for stmt in block:
            match stmt:
                case ir.Store(buffer, indices, value):
                    now._store(buffer, indices, value)
                case ir.Update(buffer, indices, term, op):
                    now._store(buffer, indices, build.op(op, ir.Load(buffer, indices), term))
                case ir.If():
                    now = now._branch(stmt, depth)
                case ir.For(var, start, stop, body) if _is_elementwise(stmt):
                    axis = ir.Var(f"axis {depth} {start} {stop}")
                    now.axes.setdefault(axis, stmt)
                    now = now.after(substitute(body, {var: axis}), depth + 1)
                case _:
                    now.elements |= dict.fromkeys(written((stmt,)))
        return now

    def _store(self, buffer: ir.Buffer, indices: ir.Indices, value: ir.Expr) -> None:
        element = ir.Load(buffer, tuple(map(self.value, indices)))
        self.values[buffer] = self.hold(self.value(value), buffer.name)
        self.elements[buffer] = element if self.elements.get(buffer, element) == element and is_known(element) else None

    def _branch(self, branch: ir.If, depth: int) -> "Effects":
        test = self.value(branch.condition)
        if isinstance(test, ir.Const):
            return self.after(branch.then if test.value else branch.otherwise, depth)
        test, own = self.hold(test, "taken"), allocated((branch,))
        one, other = self.after(branch.then, depth), self.after(branch.otherwise, depth)
        elements = {buffer: at for buffer, at in (one.elements | other.elements).items() if buffer not in own}
        merged = replace(self, elements=elements, values={})
        for buffer, element in elements.items():
            if element is None or one.elements.get(buffer, element) != element:
                elements[buffer] = None
            else:
                a, b = (arm.values.get(buffer, element) for arm in (one, other))
                merged.values[buffer] = a if a == b else self.hold(ir.Select(test, a, b), buffer.name)
        return merged


def _is_elementwise(loop: ir.For) -> bool:
    """Whether each iteration has elements of its own in all that the loop writes."""
    places = [{use.indices for use in accesses(loop.body, each)} for each in written(loop.body) - allocated(loop.body)]
    is_apart = all(len(used) == 1 and loop.var in min(used) and is_arithmetic(min(used)) for used in places)
    return is_apart and is_arithmetic((loop.start, loop.stop)) and not jumps(loop.body)


def parted(block: ir.Block, state: Collection[ir.Buffer]) -> tuple[ir.Block, ir.Block]:
    """The statements that can go ahead of every use of the state, with all of the allocations; and the rest."""
    ahead, rest = list[ir.Stmt](), list[ir.Stmt]()
    for stmt in block:
        # An access may rely on a check before it.
        waits = may_fault(rest) or not touched(stmt).isdisjoint(state) or conflict(rest, (stmt,))
        (rest if waits and not isinstance(stmt, ir.Allocate) else ahead).append(stmt)
    return tuple(ahead), tuple(rest)
