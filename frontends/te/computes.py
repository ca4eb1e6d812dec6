"""A `compute` as statements: a loop for each axis, around its reductions and its stores."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from hybrid.errors import Span
from hybrid.frontends.te.intrinsic import TensorComputeOp, TensorIntrin, scalars_of
from hybrid.frontends.te.tensor import ComputeOp, outermost_reductions
from hybrid.frontends.tir import expr as tir
from hybrid.frontends.tir import functor
from hybrid.frontends.tir.buffer import Buffer, BufferLoad, BufferStore, ProducerLoad
from hybrid.frontends.tir.expr import IterVar, PrimExpr, Var, cast, const
from hybrid.frontends.tir.node import Array, Node, Stmt
from hybrid.frontends.tir.reducers import CommReducer, Reduce
from hybrid.frontends.tir.stmt import Allocate, For, ForKind, IfThenElse, LetStmt, MatchBuffer, as_stmt, stmt_seq

_Element = Callable[[int], BufferLoad]  # where each of a reduction's values is kept

_HALVES = ("float16", "bfloat16")


@dataclass
class Loops:
    """The induction variables of a stage's loops, by which its schedule finds them again."""

    nest: Var  # a loop of one iteration around the whole stage
    axes: dict[IterVar, Var] = field(default_factory=dict)
    start: Var | None = None  # a loop of one iteration around the stores that start its reduction
    call: Var | None = None  # and one around the intrinsic that is its body

    def around(self, body: Stmt, span: Span | None) -> Stmt:
        return once(self.nest, body, span)

    def over(self, axes: Sequence[IterVar], body: Stmt, span: Span | None) -> Stmt:
        """Axes may be shared between stages, so each loop gets an induction variable of its own."""
        for axis in reversed(axes):
            induction_var = self.axes[axis] = Var(axis.var.name, axis.var.dtype)
            body = functor.substitute(body, {axis.var: induction_var})
            body = For(induction_var, axis.dom.min, axis.dom.extent, ForKind.SERIAL, body, span=span)
        return body


def once(induction_var: Var, body: Stmt, span: Span | None) -> Stmt:
    return For(induction_var, 0, 1, ForKind.SERIAL, body, span=span)


def _when(condition: PrimExpr, body: Stmt) -> Stmt:
    return body if tir.is_true(condition) else IfThenElse(condition, body)


def _store(element: BufferLoad, value: PrimExpr) -> Stmt:
    return BufferStore(element.buffer, value, element.indices, element.span)


def start_of(reduction: Reduce, element: _Element) -> Stmt:
    first = reduction.init or reduction.combiner.identity_element
    return _with_values(first, lambda values: stmt_seq(*(_store(element(at), each) for at, each in enumerate(values))))


def step_of(reduction: Reduce, element: _Element) -> Stmt:
    """Folds in one term. Several values are all worked out before any is stored."""
    combiner = reduction.combiner

    def fold(terms: list[PrimExpr]) -> Stmt:
        operands: dict[Var, PrimExpr] = {var: element(index) for index, var in enumerate(combiner.lhs)}
        results = substituted(combiner.result, operands | dict(zip(combiner.rhs, terms, strict=True)))
        if len(results) == 1:
            return _store(element(0), results[0])
        names = [Var("next", result.dtype) for result in results]
        body = stmt_seq(*(_store(element(index), name) for index, name in enumerate(names)))
        for name, result in zip(names[::-1], results[::-1], strict=True):
            body = LetStmt(name, result, body)
        return body

    return _with_values([reduction.condition], lambda tests: _when(tests[0], _with_values(reduction.source, fold)))


def compute_nest(
    op: ComputeOp, outputs: Sequence[Buffer], loops: Loops, wanted: PrimExpr, strict: bool, in_place: bool
) -> Stmt:
    """Stores the elements that are `wanted`. `in_place` accumulates in the output, even if that has only 16 bits."""
    position = [axis.var for axis in op.axis]

    def element(index: int) -> BufferLoad:
        return BufferLoad(outputs[index], position, op.span)

    def stores(values: list[PrimExpr]) -> Stmt:
        return stmt_seq(*(_when(wanted, _store(element(index), value)) for index, value in enumerate(values)))

    whole = plain_reduction(op)
    if whole is not None and tir.is_true(wanted) and (in_place or strict or widened(whole) is whole):
        body = _reduction(whole, element, loops)
    else:
        body = _with_values(op.body, stores, loops if op.reduce_axis else None, strict)
    return loops.around(loops.over(op.axis, body, op.span), op.span)


def with_ranges_outside(nest: Stmt, op: ComputeOp, loops: Loops) -> Stmt:
    """Reads a reduction's range, as that of a sparse row, outside the loops that it does not depend on.

    Those loops can then be moved inside the reduction.
    """
    outer = [loops.nest, *(loops.axes[axis] for axis in op.axis)]
    inner = {loops.axes[axis] for axis in op.reduce_axis}
    lets: dict[Var, list[tuple[Var, PrimExpr]]] = {induction_var: [] for induction_var in outer}

    def named(name: str, bound: PrimExpr) -> PrimExpr:
        used = set(functor.find(bound, Var))
        if not functor.find(bound, ProducerLoad) or used & inner:
            return bound
        innermost = next((induction_var for induction_var in reversed(outer) if induction_var in used), loops.nest)
        lets[innermost].append((var := Var(name, bound.dtype), bound))
        return var

    def change(node: Node) -> Node | None:
        if not isinstance(node, For):
            return None
        if node.loop_var in inner:
            return node.replace(min=named("start", node.min), extent=named("extent", node.extent))
        for var, bound in lets.get(node.loop_var, ()):
            node = node.replace(body=LetStmt(var, bound, node.body))
        return node

    return as_stmt(functor.rewrite(nest, change))


def plain_reduction(op: ComputeOp) -> Reduce | None:
    """The reduction, if the outputs are just its values, in order."""
    groups = outermost_reductions(op.body)
    if len(groups) != 1 or len(groups[0][0].source) != len(op.body):
        return None
    is_plain = all(isinstance(value, Reduce) and value.value_index == index for index, value in enumerate(op.body))
    return groups[0][0] if is_plain else None


def _reduction(reduction: Reduce, element: _Element, loops: Loops | None) -> Stmt:
    loops = loops or Loops(Var("unused"))
    loops.start = Var("init")
    start = once(loops.start, start_of(reduction, element), reduction.span)
    return stmt_seq(start, loops.over(reduction.axis, step_of(reduction, element), reduction.span))


def _with_values(
    values: Sequence[PrimExpr], use: Callable[[list[PrimExpr]], Stmt], loops: Loops | None = None, strict: bool = False
) -> Stmt:
    """The statement that uses the values, after those that do their reductions, each into scalars of its own."""
    groups = outermost_reductions(values)
    results: dict[int, PrimExpr] = {}
    scalars: list[Buffer] = []
    work: list[Stmt] = []
    for group in groups:
        reduction = group[0] if strict else widened(group[0])
        own = [Buffer((), term.dtype, "total", span=reduction.span) for term in reduction.source]
        reduction = reduction.replace(condition=tir.logical_and(_reached(values, group, results), reduction.condition))
        work.append(_reduction(reduction, lambda index: BufferLoad(own[index], (), reduction.span), loops))  # noqa: B023
        scalars += own
        for member in group:
            results[id(member)] = BufferLoad(own[member.value_index], (), member.span)
    body = stmt_seq(*work, use([functor.rewrite(value, done=dict(results)) for value in values]))
    for scalar in reversed(scalars):
        body = Allocate.of(scalar, body, zeroed=False)
    return body


def _reached(values: Sequence[Node], group: list[Reduce], results: dict[int, PrimExpr]) -> PrimExpr:
    """Whether evaluating the values needs this reduction. One in an arm that is not taken must not read anything."""
    reached = {id(member): const(True) for member in group}
    for node in (node for node in functor.walk(*values) if id(node) not in reached):
        needs = [] if isinstance(node, Reduce) else [reached[id(part)] for part in functor.children(node)]
        is_behind_test = bool(needs) and tir.equals(needs[0], 0) and not all(tir.equals(need, 0) for need in needs)
        if is_behind_test and (test := _test_of(node)) is not None:
            taken = functor.rewrite(test, done=dict(results))
            needs = [tir.logical_and(taken, needs[1]), tir.logical_and(tir.logical_not(taken), needs[2])]
        reached[id(node)] = reduce(tir.logical_or, needs, const(False))
    return reduce(tir.logical_or, (reached[id(value)] for value in values))


def _test_of(node: Node) -> PrimExpr | None:
    if isinstance(node, tir.Call) and node.name == "if_then_else":
        return tir.as_expr(node.args[0])
    return node.condition if isinstance(node, tir.Select) else None


def substituted(trees: Sequence[PrimExpr], values: Mapping[Var, PrimExpr]) -> list[PrimExpr]:
    """With variables replaced, also in a reduction's ranges and combiner. What the trees share stays shared."""
    done: dict[int, Any] = {}

    def visit(tree: Node) -> Any:
        return functor.rewrite(tree, change, done)

    def axis(old: IterVar) -> Any:
        dom = functor.map_children(old.dom, visit)
        return done.setdefault(id(old), old if dom is old.dom else old.replace(dom=dom))

    def change(node: Node) -> Node | None:
        if isinstance(node, Reduce):
            return node.replace(axis=Array(map(axis, node.axis)), combiner=visit(node.combiner))
        return values.get(node) if isinstance(node, Var) else None

    return [visit(tree) for tree in trees]


def accumulator_type(dtype: str) -> str:
    return "float32" if dtype in _HALVES else dtype


def widened(reduction: Reduce) -> Reduce:
    """The same reduction, with its 16-bit floats carried as float32."""
    if not any(term.dtype in _HALVES for term in reduction.source):
        return reduction

    def wide(values: Iterable[PrimExpr]) -> Array[PrimExpr]:
        return Array(cast(value, accumulator_type(value.dtype)) for value in values)

    old = reduction.combiner
    operands = {var: Var(var.name, accumulator_type(var.dtype)) for var in (*old.lhs, *old.rhs)}

    def retyped(node: Node) -> Node | None:
        if isinstance(node, Var):
            return operands.get(node)
        if isinstance(node, PrimExpr) and functor.children(node) and not isinstance(node, tir.Cast):
            return node.replace(dtype=accumulator_type(node.dtype))
        return None

    results = wide(functor.rewrite(result, retyped) for result in old.result)
    lhs, rhs = ([operands[var] for var in side] for side in (old.lhs, old.rhs))
    combiner = CommReducer(lhs, rhs, results, wide(old.identity_element))
    dtype = accumulator_type(reduction.dtype)
    return reduction.replace(dtype=dtype, combiner=combiner, source=wide(reduction.source), init=wide(reduction.init))


def declared_nest(intrin: TensorIntrin, starts: bool = False) -> Stmt:
    """The perfect nest that does the intrinsic's work, or that starts its reduction."""
    op, reduction = intrin.op, plain_reduction(intrin.op)
    buffers = dict(zip([*intrin.inputs, *op.outputs], intrin.buffers, strict=True))

    def element(index: int) -> BufferLoad:
        return BufferLoad(buffers[op.outputs[index]], op.axis, op.span)

    def load(node: Node) -> Node | None:
        return BufferLoad(buffers[node.producer], node.indices, node.span) if isinstance(node, ProducerLoad) else None

    if reduction is None:
        body = stmt_seq(*(BufferStore(element(index).buffer, value, op.axis) for index, value in enumerate(op.body)))
    else:
        body = start_of(reduction, element) if starts else step_of(reduction, element)
    nest = Loops(Var("pattern")).over(op.axis if starts else op.root_axes, body, op.span)
    return stmt_seq(functor.rewrite(nest, load))


def intrinsic_nest(op: TensorComputeOp, sources: Sequence[Buffer], loops: Loops, declared: bool) -> Stmt:
    """With `declared` it has the intrinsic's own loops, which can be analysed, and the code replaces them later."""
    intrin, indexed = op.intrin, op.axis[: op.schedulable_ndim]
    corner = [*(axis.var for axis in indexed), *[0] * (len(op.axis) - len(indexed))]
    scalars = dict(zip(scalars_of(intrin), op.scalar_inputs, strict=True))
    boxes = list(zip(intrin.buffers, sources, [*op.starts, *[corner] * op.num_outputs], strict=True))

    def on_boxes(induction_var: Var, code: Stmt | None, starts: bool) -> Stmt:
        code = declared_nest(intrin, starts) if declared or code is None else code
        for own, source, first in boxes[len(op.inputs) :] if starts else boxes:
            code = MatchBuffer(own, source, first, code, op.span)
        return once(induction_var, functor.substitute(code, scalars), op.span)

    loops.call = Var("intrinsic")
    work = on_boxes(loops.call, intrin.reduce_update if op.reduce_axis else intrin.body, starts=False)
    body = loops.over(op.reduce_axis, work, op.span)
    if op.reduce_axis or (declared and intrin.op.reduce_axis):
        loops.start = Var("init")
        body = stmt_seq(on_boxes(loops.start, intrin.reduce_init, starts=True), body)
    return loops.around(loops.over(indexed, body, op.span), op.span)
