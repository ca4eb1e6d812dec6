"""TVM's ways to ask about lowered programs and to change them. The options of its own passes are ignored."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, wraps
from typing import Any

from hybrid import te, tir
from hybrid.compat import modules
from hybrid.compat.modules import IRModule, Module
from hybrid.compat.names import UnsupportedName
from hybrid.compat.runtime import Scoped, Target
from hybrid.frontends.te.stage import extents_of
from hybrid.frontends.tir import functor
from hybrid.frontends.tir.simplify import simplify

Pass = Callable[[IRModule], IRModule]

_AKG_OPTIONS = ("attrs", "polyhedral", "shape_params", "tuning")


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
            for axis, extent in extents_of(stage).items():
                bounds[axis] = axis.dom or tir.Range(simplify(extent))
    return bounds


def ScheduleOps(schedule: te.Schedule, bounds: object = None, debug_keep_trivial_loop: bool = False) -> tir.Stmt:
    """The statement that `lower` gives, with the placeholders and the outputs as its arguments."""
    outputs = (tensor for op in schedule.outputs for tensor in op.outputs)
    return modules.lower(schedule, list(dict.fromkeys([*schedule.inputs(), *outputs]))).body


def _on_statements(function: Callable[..., Any]) -> Callable[..., Any]:
    """TVM 0.6's `lower(simple_mode=True)` gave a statement, so to its functions of trees a module is its body."""
    return lambda *args: function(*(arg.body if isinstance(arg, IRModule) else arg for arg in args))


Simplify = CanonicalSimplify = _on_statements(simplified)
Equal, IRTransform = _on_statements(tir.structural_equal), _on_statements(tir.ir_transform)
PostOrderVisit, Substitute = _on_statements(tir.post_order_visit), _on_statements(tir.substitute)


class PassContext(Scoped):
    def __init__(
        self, opt_level: int = 2, *ignored: object, config: Mapping[str, Any] | None = None, **_: object
    ) -> None:
        self.opt_level, self.config = opt_level, dict(config or {})

    @staticmethod
    def current() -> PassContext:
        return PassContext._innermost() or PassContext()


def build_config(add_lower_pass: Iterable[tuple[int, Callable[[tir.Stmt], tir.Stmt]]] = (), **_: object) -> PassContext:
    """TVM 0.6's context, whose passes take and give statements."""
    return PassContext(config={"tir.add_lower_pass": [(phase, _on_bodies(each)) for phase, each in add_lower_pass]})


def prim_func_pass(pass_func: Callable[..., tir.PrimFunc] | None = None, *ignored: object, **_: object) -> Any:
    """A pass that calls `pass_func(function, module, context)` for each function of a module. Also a decorator."""
    if pass_func is None:
        return prim_func_pass
    return partial(_each_function, pass_func)


def _each_function(change: Callable[..., tir.PrimFunc], module: IRModule) -> IRModule:
    return IRModule({name: change(each, module, PassContext.current()) for name, each in module.functions.items()})


def _on_bodies(change: Callable[[tir.Stmt], tir.Stmt]) -> Pass:
    return partial(_each_function, lambda function, *_: function.with_body(change(function.body)))


def simplifying() -> Pass:
    return _on_bodies(simplified)


def Sequential(passes: Sequence[Pass] = (), *ignored: object, **_: object) -> Pass:
    def run(module: IRModule) -> IRModule:
        for each in passes:
            module = each(module)
        return module

    return run


def lower(inp: Any, args: Any = None, name: str = "main", binds: Any = None, simple_mode: bool = False) -> IRModule:
    """`hybrid.lower`, and then the context's passes, in the order of their phases."""
    added = sorted(PassContext.current().config.get("tir.add_lower_pass", ()), key=lambda entry: entry[0])
    return Sequential([each for _, each in added])(modules.lower(inp, args, name, binds, simple_mode))


def build(
    inputs: Any,
    args: Any = None,
    target: Any = None,
    target_host: Any = None,
    name: str = "default_function",
    binds: Any = None,
) -> Module:
    """`hybrid.build`, for the current target if none is given, and with the context's passes."""
    lowered = lower(inputs, args, name, binds) if isinstance(inputs, te.Schedule | tir.PrimFunc) else inputs
    return modules.build(lowered, args, target or Target.current(), target_host, name, binds)


def _without_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """AKG's own options steer its scheduler, and are ignored."""

    @wraps(function)
    def call(*args: Any, **named: Any) -> Any:
        return function(*args, **{name: value for name, value in named.items() if name not in _AKG_OPTIONS})

    return call


akg_build, akg_lower = _without_options(build), _without_options(lower)
