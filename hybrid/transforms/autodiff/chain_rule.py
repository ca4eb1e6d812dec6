"""Sends a cotangent back through one expression, to the elements and scalars that the expression reads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from hybrid.analysis.places import operand_paths
from hybrid.errors import CompileError
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, FLOAT32, DType
from hybrid.ir.operators import OPERATORS
from hybrid.ir.rebuilding import Names, map_operands
from hybrid.ir.traversal import find, touched
from hybrid.transforms.autodiff.activity import BEATS, Activity, Source, differentiable_operands, is_saved, resolved
from hybrid.transforms.autodiff.layout import Site

_SINGULAR_COST = 8  # an operator this dear may have an infinite derivative, and a test for that is cheap beside it


def cotangent_dtype(dtype: DType) -> DType:
    return FLOAT32 if dtype.is_half else dtype


class Code:
    """A block that is being written. It computes each value once, so what the values read must not change in it."""

    def __init__(self, names: Names, known: Mapping[ir.Expr, ir.Expr] | None = None) -> None:
        self.stmts: list[ir.Stmt] = []
        self._names, self._known = names, dict(known or {})

    def branch(self) -> Code:
        return Code(self._names, self._known)

    def variable(self, name: str, value: ir.Expr) -> ir.Load:
        buffer = ir.Buffer(self._names.fresh(name), value.dtype)
        self.stmts += ir.Allocate(buffer), ir.Store(buffer, (), value)
        return ir.Load(buffer)

    def shared(self, value: ir.Expr) -> ir.Expr:
        if isinstance(value, ir.Const | ir.Var | ir.Load) or value.dtype.is_integer:
            return value
        if value not in self._known:
            if isinstance(value, ir.Select):  # its arms are evaluated only if they are chosen
                condition = self.shared(value.condition)
                then, otherwise = (self._known.get(arm, arm) for arm in (value.then, value.otherwise))
                flat: ir.Expr = replace(value, condition=condition, then=then, otherwise=otherwise)
            else:
                flat = map_operands(value, self.shared)
            self._known[value] = self._known.get(flat) or self._known.setdefault(flat, self.variable("t", flat))
        return self._known[value]


class ChainRule:
    """For one statement. `cotangents` has a buffer for each active source."""

    def __init__(self, activity: Activity, cotangents: Mapping[Source, ir.Buffer], write: Site) -> None:
        assert not isinstance(write.access, ir.Load)
        self._activity, self._cotangents, self._stmt = activity, cotangents, write.access
        self._sums: dict[ir.Expr, ir.Load] = {}

    def pull_back(self, code: Code, cotangent: ir.Expr) -> None:
        value = self._stmt.value
        # An element that is read whichever arm is chosen is updated once, after the branches.
        if any(not is_saved(choice) for choice in find(value, ir.Select)):
            always = {leaf for leaf, path in operand_paths(self._stmt) if not path and isinstance(leaf, ir.Load)}
            for leaf in self._in_order(value, into_arms=True):
                if leaf in always:
                    self._sums[leaf] = code.variable("sum", build.const(0, cotangent_dtype(leaf.dtype)))
        self._through(code, value, cotangent, self._stmt.buffer in self._activity.masked)
        sums, self._sums = self._sums, {}
        for leaf, total in sums.items():
            self._deposit(code, leaf, total)

    def _in_order(self, root: ir.Expr, into_arms: bool = False) -> list[ir.Expr]:
        """The active parts of an expression, each once, and after everything that uses it."""
        found: dict[ir.Expr, None] = {}

        def visit(expr: ir.Expr) -> None:
            if expr not in found and self._activity.flows_through(expr):
                if into_arms or not isinstance(expr, ir.Select) or is_saved(expr):
                    for operand in reversed(differentiable_operands(expr)):
                        visit(operand)
                found[expr] = None

        visit(root)
        return list(reversed(found))

    def _through(self, code: Code, root: ir.Expr, cotangent: ir.Expr, is_masked: bool) -> None:
        terms: dict[ir.Expr, list[ir.Expr]] = defaultdict(list, {root: [cotangent]})
        masked = {root} if is_masked else set()
        results: dict[ir.Expr, ir.Expr] = {}
        for expr in self._in_order(root):
            if not terms[expr]:
                continue
            total = code.shared(reduce(lambda a, b: build.op("add", a, b), terms[expr]))
            operands = differentiable_operands(expr)
            if expr in masked or (isinstance(expr, ir.Op) and expr.name in BEATS):
                masked.update(operands)
            match expr:
                case ir.Load() | ir.Var():
                    self._deposit(code, expr, total)
                case ir.Op():
                    for operand, term in self._terms(code, expr, results.get(expr), total, expr in masked):
                        terms[operand].append(term)
                case ir.Select(condition) if not is_saved(expr):
                    test, arms = code.shared(resolved(condition)), (code.branch(), code.branch())
                    for arm, operand in zip(arms, operands, strict=True):
                        self._through(arm, operand, total, expr in masked)
                    code.stmts.append(ir.If(test, tuple(arms[0].stmts), tuple(arms[1].stmts)))
                case _:
                    terms[operands[0]].append(build.cast(total, cotangent_dtype(operands[0].dtype)))
                    if is_saved(expr):
                        results[operands[0]] = resolved(expr)

    def _deposit(self, code: Code, leaf: ir.Expr, value: ir.Expr) -> None:
        if leaf in self._sums:
            element = self._sums[leaf]
        elif isinstance(leaf, ir.Load):
            element = ir.Load(self._cotangents[leaf.buffer], resolved(leaf.indices))
        else:
            assert isinstance(leaf, ir.Var)
            element = ir.Load(self._cotangents[leaf])
        code.stmts.append(ir.Update(element.buffer, element.indices, value, "add", span=self._stmt.span))

    def _terms(
        self, code: Code, expr: ir.Op, result: ir.Expr | None, cotangent: ir.Expr, is_masked: bool
    ) -> Iterator[tuple[ir.Expr, ir.Expr]]:
        """What each active operand gets."""
        if expr.name == "refuse_gradient":
            problem = "a draw by rejection has no gradient by the shape of its distribution"
            raise CompileError(problem, self._stmt.span, "Pass the shape through `hybrid.ops.stop_gradient`.")
        operands = list(expr.args)
        if expr.name in BEATS:  # the first operand wins a tie, and a constant counts as first
            operands.sort(key=lambda operand: bool(touched(operand)))
        values = [resolved(operand) for operand in operands]
        if expr.name in BEATS and result and not touched(values[0]):
            values[1] = result  # it beats the constant exactly where the operand does
        is_plain = not is_masked and OPERATORS[expr.name].cost < _SINGULAR_COST
        partials = partial_derivatives(expr.name, result or resolved(expr), values)
        for operand, partial in zip(operands, partials, strict=True):
            if partial != build.const(0, expr.dtype) and self._activity.flows_through(operand):
                yield operand, _times(cotangent, partial if is_element(partial) else code.shared(partial), is_plain)


def is_element(factor: ir.Expr) -> bool:
    while isinstance(factor, ir.Cast):
        factor = factor.value
    return isinstance(factor, ir.Load) and bool(factor.indices)


def _times(cotangent: ir.Expr, partial: ir.Expr, is_plain: bool) -> ir.Expr:
    """Unless it is plain, a zero cotangent gives zero even where the partial derivative is infinite or NaN."""
    zero = build.const(0, cotangent.dtype)
    match partial:
        case _ if partial.dtype is BOOL:
            return build.select(partial, cotangent, zero)
        case ir.Const(1):
            return cotangent
        case ir.Const(-1):
            return build.op("neg", cotangent)
        case ir.Const() if build.op("isfinite", partial) == build.TRUE:
            is_plain = True
    if not is_plain:
        # Testing the cotangent alone would lose the derivative of this product by it.
        is_void = build.op("and", build.op("eq", cotangent, zero), build.op("invert", build.op("isfinite", partial)))
        partial = build.select(is_void, zero, partial)
    return build.op("mul", cotangent, partial)


def unguarded(node: ir.Expr | ir.Stmt) -> ir.Expr | None:
    """For a partial derivative that `_times` has guarded, the partial derivative itself."""
    match node:
        case ir.Select(ir.Op("and", (_, ir.Op("invert", (ir.Op("isfinite", (tested,)),)))), _, partial):
            return partial if tested == partial else None
    return None


def partial_derivatives(name: str, result: ir.Expr, operands: Sequence[ir.Expr]) -> list[ir.Expr]:
    """Evaluates a row's derivative, which is written with Python's arithmetic, to expressions of the IR."""
    derivative, functions = OPERATORS[name].derivative, _Functions(result.dtype)
    assert derivative, name
    found = derivative(functions, *(_Term(each, functions) for each in (result, *operands)))
    return [functions.expr(each) for each in (found if isinstance(found, tuple) else (found,))]


@dataclass(frozen=True)
class _Functions:
    dtype: DType  # of the numbers in a formula

    def expr(self, term: _Term | float) -> ir.Expr:
        return term.expr if isinstance(term, _Term) else build.const(term, self.dtype)

    def select(self, *terms: _Term | float) -> _Term:
        return _Term(build.select(*map(self.expr, terms)), self)

    def __getattr__(self, name: str) -> Callable[..., _Term]:
        return lambda *terms: _Term(build.op(name, *map(self.expr, terms)), self)


def _operator(name: str, reflected: bool = False) -> Callable[[_Term, _Term | float], _Term]:
    return lambda own, other: getattr(own.functions, name)(*((other, own) if reflected else (own, other)))


@dataclass(frozen=True)
class _Term:
    expr: ir.Expr
    functions: _Functions

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __and__ = _operator("and")

    def __neg__(self) -> _Term:
        return self.functions.neg(self)
