"""TVM's ways to ask about expressions and schedules."""

from collections.abc import Callable, Mapping
from typing import Any

from hybrid import te, tir
from hybrid.compat.modules.building import IRModule, lower
from hybrid.frontends.supplied import UnsupportedName
from hybrid.frontends.te.relations import extents_of
from hybrid.frontends.tir import functor
from hybrid.frontends.tir.simplify import simplify


class Analyzer:
    def __init__(self) -> None:
        self._ranges: dict[tir.Var, tir.Range] = {}
        self._values: dict[tir.Var, tir.PrimExpr] = {}

    def bind(self, var: tir.Var, expr: Any) -> None:
        """Confines the variable to a Range, or gives it a value."""
        if isinstance(expr, tir.Range):
            self._ranges[var] = tir.Range.from_min_extent(self.simplify(expr.min), self.simplify(expr.extent))
        else:
            self._values[var] = self.simplify(expr)

    def simplify(self, expr: object, steps: int = 2) -> tir.PrimExpr:
        return simplify(tir.substitute(tir.convert(expr), self._values), self._ranges)

    rewrite_simplify = canonical_simplify = simplify

    def can_prove(self, expr: object) -> bool:
        outcome = self.simplify(expr)
        return isinstance(outcome, tir.IntImm) and bool(outcome)

    def can_prove_equal(self, lhs: object, rhs: object) -> bool:
        return self.can_prove(tir.EQ(lhs, rhs))


def simplified(tree: Any, ranges: Mapping[tir.Var, tir.Range] | None = None) -> Any:
    """An expression, or a statement with each of its expressions simplified."""
    if isinstance(tree, tir.Stmt):
        return functor.map_children(tree, lambda child: simplified(child, ranges))
    return simplify(tree, ranges)


def assert_structural_equal(lhs: object, rhs: object, map_free_vars: bool = False) -> None:
    if not tir.structural_equal(lhs, rhs, map_free_vars):
        raise ValueError(f"these differ in structure:\n{lhs}\n{rhs}")


class _Bounds(dict[tir.IterVar, tir.Range]):
    def __missing__(self, axis: tir.IterVar) -> tir.Range:
        problem = f"hybrid does not support asking for the bounds of `{axis.var.name}`, which is not in a root stage"
        raise UnsupportedName(problem, remedy="Read the loops that `lower` gives.")


def InferBound(schedule: te.Schedule) -> dict[tir.IterVar, tir.Range]:
    """The range of each axis of the stages that compute their whole tensor."""
    bounds = _Bounds()
    for stage in schedule.stages:
        if stage.attach_stage is None and stage.group is None:
            for axis, extent in extents_of(stage.op.root_axes, stage.relations).items():
                bounds[axis] = axis.dom or tir.Range(simplify(extent))
    return bounds


def ScheduleOps(schedule: te.Schedule, bounds: object = None, debug_keep_trivial_loop: bool = False) -> tir.Stmt:
    """The statement that `lower` gives, with the placeholders and the outputs as its arguments."""
    outputs = (tensor for op in schedule.outputs for tensor in op.outputs)
    return lower(schedule, list(dict.fromkeys([*schedule.inputs(), *outputs]))).body


def _on_statements(function: Callable[..., Any]) -> Callable[..., Any]:
    """TVM 0.6's `lower(simple_mode=True)` gave a statement, so to its functions of trees a module is its body."""
    return lambda *args: function(*(arg.body if isinstance(arg, IRModule) else arg for arg in args))


Simplify = CanonicalSimplify = _on_statements(simplified)
Equal, IRTransform = _on_statements(tir.structural_equal), _on_statements(tir.ir_transform)
PostOrderVisit, Substitute = _on_statements(tir.post_order_visit), _on_statements(tir.substitute)
