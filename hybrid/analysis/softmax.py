"""Recognises an online softmax: a running maximum, and sums that are rescaled whenever it rises.

    top = max(m, s)
    total = total * exp(m - top) + exp(s - top) * weight
    m = top

It has many spellings, so the loop's body is executed symbolically, once for a score that beats the maximum and once
for one that does not. Every sum must then come to `total * exp(m - s) + weight`, and `total + exp(s - m) * weight`.
"""

from dataclasses import dataclass, replace

from hybrid.analysis.effects import Effects, is_known, parted
from hybrid.analysis.scans import as_linear
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import FLOAT32, FLOAT64
from hybrid.ir.operators import MIRRORED, OPERATORS
from hybrid.ir.rebuilding import map_operands, replace_expr, substitute, transform
from hybrid.ir.traversal import (
    accesses,
    allocated,
    bounds_of,
    find,
    is_arithmetic,
    loops_in,
    may_fault,
    results_of,
    statements,
    touched,
    variables,
    written,
)

_EXPONENTIALS = ("exp", "exp2")
_FLOATS = (FLOAT32, FLOAT64)
_CHEAP = 4  # instructions, that are no slower to repeat than a store and a load


@dataclass(frozen=True)
class RescaledSum:
    element: ir.Load
    axes: tuple[ir.For, ...]  # the loops over its elements, without their bodies
    scale: ir.Expr  # `exp(m - s)`
    term: ir.Expr  # `exp(s - m) * weight`
    weights: tuple[ir.Expr, ...]  # each `exp(s - m)` in the term


@dataclass(frozen=True)
class OnlineSoftmax:
    """The loop's body does what `outside; if guard: inside; rescaling` does. Only the last uses maximum or sums."""

    outside: ir.Block
    guard: ir.Expr
    inside: ir.Block
    rescaling: ir.Block
    handed: tuple[ir.Buffer, ...]  # the iteration's own scalars, whose values `rescaling` takes from what precedes it
    maximum: ir.Load
    score: ir.Expr
    sums: tuple[RescaledSum, ...]

    @property
    def state(self) -> list[ir.Buffer]:
        return [self.maximum.buffer, *(each.element.buffer for each in self.sums)]


def as_online_softmax(loop: ir.For) -> OnlineSoftmax | None:
    """For a loop that has no jump or call."""
    if not any(op.name in _EXPONENTIALS for op in find(loop, ir.Op)):
        return None
    for buffer in results_of(loop.body):
        first, *others = uses = accesses(loop.body, buffer)
        is_one_element = all(use.indices == first.indices for use in others) and loop.var not in variables(
            first.indices
        )
        is_read = any(isinstance(use, ir.Load) for use in uses)
        may_be_maximum = buffer.dtype in _FLOATS and is_one_element and is_read
        if may_be_maximum and (found := _with_maximum(loop, ir.Load(buffer, first.indices))):
            return found
    return None


def _with_maximum(loop: ir.For, maximum: ir.Load) -> OnlineSoftmax | None:
    outside, rescaling = parted(loop.body, [maximum.buffer])
    guard: ir.Expr = build.TRUE
    inside: ir.Block = ()
    match rescaling:
        case (ir.If(test, then, ()),) if maximum.buffer not in touched(test):
            guard, (inside, rescaling) = Effects().after(outside).value(test), parted(then, [maximum.buffer])
    ahead, private, changing = (*outside, *inside), allocated(loop.body), written(loop.body)
    state = results_of((*find(ahead, ir.Allocate), *rescaling))
    may_stop = any(isinstance(stmt, ir.Assert | ir.While) for stmt in statements(rescaling))
    if may_stop or not _is_steady(guard, changing) or touched(ahead) & {*state}:
        return None
    shared = sorted(written(ahead) & touched(rescaling), key=lambda buffer: buffer.name)
    if any(buffer.shape or buffer not in private for buffer in shared):
        return None
    before = Effects().after(ahead)
    values = {buffer: before.value(ir.Load(buffer)) for buffer in shared}
    again = [ir.Store(buffer, (), value) for buffer, value in values.items() if _is_cheap(value, changing)]
    handed, rescaling = [buffer for buffer in shared if buffer not in written(again)], (*again, *rescaling)

    cases = _Cases(maximum)
    rises, stays = Effects(cases.rising).after(rescaling), Effects(cases.staying).after(rescaling)
    if not cases.score or len(cases.ties) > 1 or not _is_steady(cases.score, changing - {*handed}):
        return None
    if _unwidened(rises.value(maximum)) != cases.score or stays.value(maximum) != maximum:
        return None
    if None in (*rises.elements.values(), *stays.elements.values()):
        return None
    found = [cases.sum_of(buffer, rises, stays) for buffer in state if buffer != maximum.buffer]
    sums = tuple(filter(None, found))
    fixed = [*maximum.indices, *(part for each in sums for part in (*each.element.indices, *bounds_of(each.axes)))]
    if not sums or len(sums) < len(found) or not is_arithmetic(fixed) or loop.var in variables(fixed):
        return None
    if variables((maximum, cases.score)) & {*rises.axes, *stays.axes}:
        return None
    terms = [each.term for each in sums]
    if touched(terms) & changing - {*handed, maximum.buffer} or not _make_checks(terms, cases.checks):
        return None
    return OnlineSoftmax(outside, guard, inside, rescaling, tuple(handed), maximum, cases.score, sums)


@dataclass(frozen=True)
class Normaliser:
    """One loop finds the maximum of some scores, and a later one adds up `exp(score - maximum)`."""

    maximum: ir.Update
    score: ir.Expr  # in terms of the later loop's variable, as both updates are
    total: ir.Update


def as_normaliser(earlier: ir.For, later: ir.For) -> Normaliser | None:
    """For loops that have no jump or call. What happens between them is for the caller to check."""
    bounds = bounds_of([later])
    if bounds_of([earlier]) != bounds or not is_arithmetic(bounds):
        return None
    maximum, total = (_only_update(each) for each in (substitute(earlier, {earlier.var: later.var}), later))
    if not (maximum and total and maximum.op in ("max", "greater") and total.op == "add"):
        return None
    score, top = _unwidened(maximum.value), ir.Load(maximum.buffer, maximum.indices)
    is_apart = maximum.buffer != total.buffer and not touched(score) & {maximum.buffer, total.buffer}
    is_fixed = is_arithmetic(place := (*maximum.indices, *total.indices)) and later.var not in variables(place)
    suits = is_apart and is_fixed and later.var in variables(score) and {score.dtype, total.buffer.dtype} <= {*_FLOATS}
    return Normaliser(maximum, score, total) if suits and _decay(total.value, score, top) else None


def _only_update(loop: ir.For) -> ir.Update | None:
    """All that an iteration does, with its own scalars written out."""
    *before, last = loop.body or (None,)
    if not isinstance(last, ir.Update) or results_of(loop.body) != [last.buffer] or last.buffer in written(before):
        return None
    value = Effects().after(before).value(last.value)
    is_whole = is_known(value) and not touched(value) & allocated(before) and not loops_in(before)
    return replace(last, value=value) if is_whole and not may_fault(loop) and not find(loop, ir.While) else None


def _is_steady(value: ir.Expr, changing: set[ir.Buffer]) -> bool:
    return is_known(value) and not may_fault(value) and not touched(value) & changing


def _is_cheap(value: ir.Expr, changing: set[ir.Buffer]) -> bool:
    cost = sum(OPERATORS[op.name].cost for op in find(value, ir.Op) if op.dtype.is_float)
    return _is_steady(value, changing) and cost <= _CHEAP


def _make_checks(terms: list[ir.Expr], checks: list[set[ir.Check]]) -> bool:
    """Whether one term makes just the checks that each case does, and no other has a load that may rely on them."""
    loading = [term for term in terms if any(load.indices for load in find(term, ir.Load))]
    is_plain = len(loading) == 1 and not may_fault(find(loading, ir.Select))
    return not any(checks) or (is_plain and all(each == {*find(loading, ir.Check)} for each in checks))


def _unwidened(expr: ir.Expr) -> ir.Expr:
    is_widened = isinstance(expr, ir.Cast) and (expr.value.dtype, expr.dtype) == _FLOATS
    return expr.value if isinstance(expr, ir.Cast) and is_widened else expr


def _unrounded(expr: ir.Expr) -> ir.Expr:
    while isinstance(expr, ir.Cast) and expr.dtype in _FLOATS and expr.value.dtype in _FLOATS:
        expr = expr.value
    return expr


def _decay(expr: ir.Expr, first: ir.Expr, second: ir.Expr) -> tuple[object, ...] | None:
    """For `exp(first - second)`, perhaps at a constant temperature: what tells it from other functions of the two."""
    match _unrounded(expr):
        case ir.Op(name, (exponent,)) if name in _EXPONENTIALS:
            rate: tuple[object, ...] = ()
            match exponent := _unrounded(exponent):
                case ir.Op("mul" | "div" as by, (gap, ir.Const(k))) | ir.Op("mul" as by, (ir.Const(k), gap)) if k > 0:
                    exponent, rate = _unrounded(gap), (by, k)
            match exponent:
                case ir.Op("sub", (a, b)) if (_unwidened(a), _unwidened(b)) == (first, second):
                    return name, *rate
    return None


class _Cases:
    """Folds what is known when all values are finite. The score is the first thing that meets the maximum."""

    def __init__(self, maximum: ir.Load) -> None:
        self._maximum = maximum
        self.score: ir.Expr | None = None
        self.ties: set[bool] = set()  # for each comparison, whether an equal score counts as a rise
        self.checks: list[set[ir.Check]] = [set(), set()]  # that are made where it stays, and where it rises

    def rising(self, node: ir.Expr) -> ir.Expr:
        return self._decided(node, rises=True)

    def staying(self, node: ir.Expr) -> ir.Expr:
        return self._decided(node, rises=False)

    def _decided(self, node: ir.Expr, rises: bool) -> ir.Expr:
        match node:
            case ir.Check():
                self.checks[rises].add(node)
            case ir.Op(name, (a, b)) if name in ("max", "greater", *MIRRORED) and a.dtype in _FLOATS:
                if a == b:
                    return build.const(name in ("le", "ge"), node.dtype) if name in MIRRORED else a
                if _unwidened(a) == self._maximum:
                    name, a, b = MIRRORED.get(name, name), b, a
                if _unwidened(b) == self._maximum and self._maximum.buffer not in touched(a):
                    self.score = self.score or _unwidened(a)
                    if self.score == _unwidened(a) and name in MIRRORED:
                        self.ties.add(name in ("ge", "lt"))
                        return build.const(rises == (name in ("gt", "ge")), node.dtype)
                    if self.score == _unwidened(a):
                        return a if rises else b
        return _folded(node)

    def sum_of(self, buffer: ir.Buffer, rises: Effects, stays: Effects) -> RescaledSum | None:
        element, score, dtype = rises.elements.get(buffer), self.score, buffer.dtype
        if not (element and score and dtype in _FLOATS and stays.elements.get(buffer) == element):
            return None
        (scale, weight), (one, term) = (
            as_linear(case.values[buffer], element, dtype) or (None, None) for case in (rises, stays)
        )
        decay = scale and _decay(scale, self._maximum, score)
        if not (scale and decay and weight and term and is_known((weight, term))) or one != build.const(1, dtype):
            return None
        weights: dict[ir.Expr, None] = {}
        unit = ir.Load(ir.Buffer("", dtype))

        def marked(node: ir.Expr) -> ir.Expr:
            if _decay(node, score, self._maximum) != decay:
                return map_operands(node, marked)
            weights[node] = None
            return build.cast(unit, node.dtype)

        form = marked(term)
        _, rest = as_linear(form, unit, dtype) or (None, term)
        at_one = transform(replace_expr(form, unit, one), _folded)
        is_alike = transform(at_one, _in_float64) == transform(weight, _in_float64)
        if rest or self._maximum.buffer in touched(form) or not is_alike:
            return None
        axes = {var: loop for var, loop in rises.axes.items() if var in element.indices}
        if variables((term, *element.indices, *bounds_of(axes.values()))) & rises.axes.keys() != axes.keys():
            return None
        if variables(bounds_of(axes.values())) & axes.keys():
            return None
        loops = tuple(replace(loop, var=var, body=()) for var, loop in axes.items())
        return RescaledSum(element, loops, scale, term, tuple(weights))


def _folded(node: ir.Expr) -> ir.Expr:
    match node:
        case ir.Op("sub", (a, b)) if a == b:
            return build.const(0, node.dtype)
        case ir.Op("mul", (ir.Const(1), other)) | ir.Op("mul", (other, ir.Const(1))):
            return other
        case ir.Op(name, args):
            return build.op(name, *args, span=node.span)
        case ir.Cast(ir.Cast(value) as wide, dtype) if _unwidened(wide) is value and value.dtype is dtype:
            return value
        case ir.Cast(value, dtype):
            return build.cast(value, dtype)
        case ir.Select(test, then, otherwise):
            return build.select(test, then, otherwise)
    return node


def _in_float64(node: ir.Expr) -> ir.Expr:
    """For comparing two formulas that may round in different places."""
    node = _unrounded(node)
    return replace(node, dtype=FLOAT64) if isinstance(node, ir.Op | ir.Const) and node.dtype is FLOAT32 else node
