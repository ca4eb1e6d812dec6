"""The rewrites that change when a softmax finds its maximum: before all of its terms, or a block at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from hybrid.analysis.bounds import stays_in_range
from hybrid.analysis.places import Place, band, nested
from hybrid.analysis.ranges import Ranges
from hybrid.analysis.softmax import OnlineSoftmax, RescaledSum, as_normaliser, as_online_softmax
from hybrid.errors import ScheduleError
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import DType
from hybrid.ir.rebuilding import Names, clone, replace_expr, substitute, with_loop_vars
from hybrid.ir.traversal import (
    allocated,
    calls_out,
    is_arithmetic,
    jumps,
    loops_in,
    results_of,
    touched,
    vars_of,
    written,
)
from hybrid.transforms.passes.scalars import without_unread
from hybrid.transforms.rewrites.guards import Tighten, index_tests
from hybrid.transforms.rewrites.splitting import Split
from hybrid.transforms.rewrites.step import Step, edit_block, replace_loop

_MOST_KEPT, _BLOCK = 2**15, 2**12  # iterations


@dataclass(frozen=True)
class RescaleOnce(Step):
    """An online softmax finds its maximum first. Its sums are then plain reductions, and may be contractions.

    for j:                                  for j:  s[j] = score(j)
        top = max(m, score(j))              top = max(m, *s)
        c = exp(m - top)                    for j:  p[j] = exp(s[j] - top)
        p = exp(score(j) - top)             for d:  new[d] = y[d] * exp(m - top) + sum(p[j] * v[j, d] for j)
        for d: y[d] = y[d] * c + p * v[j, d]    if all are finite:  m, y = top, new
        m = top                             else:  (the loop as it was, on `s`)

    Without `repairs` it has no test, and a result that is not finite may be NaN where the loop's is infinite.
    """

    repairs: bool = True
    summary = "find the maximum of {loop} first, and rescale its sums once"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        if program.strict:
            raise self.refusal("strict=True keeps the order of its terms", loop)
        found = as_online_softmax(loop)
        if found is None:
            raise self.refusal("it has no running maximum that only rescales sums", loop)
        uses = [(found.maximum, ()), *((each.element, each.axes) for each in found.sums)]
        reads = [stmt for at, axes in uses for stmt in nested(axes, [ir.Store(at.buffer, at.indices, at)])]
        if not stays_in_range(place, reads):
            raise self.refusal("its sums may be out of range where it has no term", loop)
        passes = _Passes(found, loop, Names(program), lambda each: self.most_trips(each, place))
        block = passes.statements(self.repairs)
        rewritten = replace_loop(program, self.loop, *block)
        self.require_written(rewritten, passes.readers, loop)
        return rewritten


class _Passes:
    def __init__(self, found: OnlineSoftmax, loop: ir.For, names: Names, room: Callable[[ir.For], ir.Expr]) -> None:
        self._found, self._loop, self._names, self._room = found, loop, names, room
        self._block: list[ir.Stmt] = []
        self._kept: dict[ir.Expr, ir.Load] = {}  # an iteration's values, and where they wait for a later pass
        self.readers: list[ir.Stmt] = []  # of the state, even where the loop has no term

    def statements(self, repairs: bool) -> ir.Block:
        found = self._found
        self._score()
        top = self._scalar(f"{found.maximum.buffer.name}_top", found.maximum)
        self.readers.append(self._block[-1])
        self._pass(ir.Update(top.buffer, (), build.cast(self._recalled(found.score), top.dtype), "max"))
        totals, scales = self._weigh(top), self._scales(top)
        results: list[tuple[ir.Load, tuple[ir.For, ...], ir.Load]] = [(found.maximum, (), top)]
        for each in found.sums:
            results.append((each.element, each.axes, self._sum(each, top, scales[each.scale], totals.get(each))))
        copies = [stmt for at, axes, new in results for stmt in self._over(axes, ir.Store(at.buffer, at.indices, new))]
        if not repairs:
            return *self._block, *copies
        is_finite = self._scalar("is_finite", build.TRUE)
        for _, axes, new in results:
            self._block += self._over(axes, ir.Update(is_finite.buffer, (), build.op("isfinite", new), "and"))
        own = sorted(allocated(self._loop.body) & touched(found.rescaling) - allocated(found.rescaling), key=repr)
        handed = [ir.Store(buffer, (), self._kept[ir.Load(buffer)]) for buffer in found.handed]
        in_order = clone(self._terms(*map(ir.Allocate, own), *handed, *found.rescaling), self._names)
        return *self._block, ir.If(is_finite, tuple(copies), in_order, is_likely=True)

    def _tensor(self, name: str, dtype: DType, *axes: ir.For) -> ir.Load:
        buffer = ir.Buffer(self._names.fresh(name), dtype, tuple(map(self._room, axes)))
        self._block.append(ir.Allocate(buffer))
        return ir.Load(buffer, tuple(linear.sub(axis.var, axis.start) for axis in axes))

    def _scalar(self, name: str, value: ir.Expr) -> ir.Load:
        scalar = self._tensor(name, value.dtype)
        self._block.append(ir.Store(scalar.buffer, (), value))
        return scalar

    def _keep(self, name: str, value: ir.Expr, now: ir.Expr) -> ir.Store:
        kept = self._kept[value] = self._tensor(name, value.dtype, self._loop)
        return ir.Store(kept.buffer, kept.indices, now, span=self._loop.span)

    def _recalled(self, expr: ir.Expr) -> ir.Expr:
        for value, kept in reversed(self._kept.items()):
            expr = replace_expr(expr, value, kept)
        return expr

    def _guarded(self, *body: ir.Stmt) -> ir.Block:
        return body if self._found.guard == build.TRUE else (ir.If(self._found.guard, body),)

    def _terms(self, *body: ir.Stmt) -> ir.Block:
        return (replace(self._loop, body=self._guarded(*body)),)

    def _pass(self, *body: ir.Stmt) -> None:
        self._block += clone(self._terms(*(replace(stmt, span=self._loop.span) for stmt in body)), self._names)

    def _over(self, axes: tuple[ir.For, ...], *body: ir.Stmt) -> ir.Block:
        fresh = {axis.var: ir.Var(self._names.fresh(f"{self._loop.name}_element")) for axis in axes}
        return with_loop_vars(nested(axes, body), fresh)

    def _score(self) -> None:
        found = self._found
        stores = [self._keep(f"{each.name}_each", ir.Load(each), ir.Load(each)) for each in found.handed]
        body = (*found.outside, *(self._guarded(*found.inside, *stores) if found.inside or stores else ()))
        for each in _by_arm(without_unread(body, allocated(body)), {store.buffer for store in stores}):
            loop = replace(self._loop, body=without_unread(each, allocated(each)))
            self._block += clone((loop,), self._names) if self._loop.var in vars_of(loops_in(self._block)) else (loop,)

    def _weigh(self, top: ir.Load) -> dict[RescaledSum, ir.Load]:
        """One pass keeps the weights that tensors need, and gives the totals of the sums that are single elements."""
        found, body = self._found, list[ir.Stmt]()
        for weight in dict.fromkeys(weight for each in found.sums if each.axes for weight in each.weights):
            body.append(self._keep("weight", weight, replace_expr(self._recalled(weight), found.maximum, top)))
        totals = {}
        for each in (each for each in found.sums if not each.axes):
            totals[each] = self._scalar(f"{each.element.buffer.name}_terms", build.const(0, each.element.dtype))
            body.append(ir.Update(totals[each].buffer, (), self._term(each, top), "add"))
        self._pass(*body)
        return totals

    def _term(self, each: RescaledSum, top: ir.Load) -> ir.Expr:
        return replace_expr(self._recalled(each.term), self._found.maximum, top)

    def _scales(self, top: ir.Load) -> dict[ir.Expr, ir.Load]:
        """They are NaN if the maximum is still -inf after the first term, as the loop then takes -inf from -inf."""
        found, loop = self._found, self._loop
        first = loop.start
        if found.guard != build.TRUE:
            first = self._scalar(f"{loop.name}_first", loop.stop)
            self._pass(ir.Update(first.buffer, (), loop.var, "min"))
        score = substitute(self._recalled(found.score), {loop.var: first})
        old, new = (build.op("eq", each, build.const(-math.inf, each.dtype)) for each in (found.maximum, score))
        is_void = build.select(build.op("and", old, build.op("lt", first, loop.stop)), new, build.FALSE)
        scales = {}
        for scale in dict.fromkeys(each.scale for each in found.sums):
            risen = replace_expr(scale, found.score, build.cast(top, found.score.dtype))
            value = ir.Select(build.op("eq", top, found.maximum), build.const(1, scale.dtype), risen)
            scales[scale] = self._scalar("scale", build.select(is_void, build.const(math.nan, scale.dtype), value))
        return scales

    def _sum(self, each: RescaledSum, top: ir.Load, scale: ir.Load, total: ir.Load | None) -> ir.Load:
        name, body = each.element.buffer.name, list[ir.Stmt]()
        new = self._tensor(f"{name}_new", each.element.dtype, *each.axes)
        if total is None:
            total = ir.Load(ir.Buffer(self._names.fresh(f"{name}_terms"), new.dtype))
            body += ir.Allocate(total.buffer), ir.Store(total.buffer, (), build.const(0, new.dtype))
            adding = ir.Update(total.buffer, (), self._term(each, top), "add", span=self._loop.span)
            body += clone(self._terms(adding), self._names)
        body.append(ir.Store(new.buffer, new.indices, build.op("add", build.op("mul", each.element, scale), total)))
        self._block += (nest := self._over(each.axes, *body))
        self.readers.append(loops_in(nest)[len(each.axes) - 1].body[-1] if each.axes else nest[-1])
        return new


def _by_arm(body: ir.Block, kept: set[ir.Buffer]) -> list[ir.Block]:
    """Where a test of indices masks some scores, each arm gets a loop. A product under a plain guard can be tiled."""
    own, work = ([stmt for stmt in body if isinstance(stmt, ir.Allocate) == wanted] for wanted in (True, False))
    match work:
        case [ir.If(test, then, otherwise), *rest] if otherwise and is_arithmetic(test) and {*results_of(body)} <= kept:
            arms = (test, then), (build.op("invert", test), otherwise)
            return [(ir.If(holds, (*own, *arm, *rest)),) for holds, arm in arms]
    return [body] if body else []


def rescaling_once(program: ir.Program, repairs: bool, within: ir.Block | None = None) -> list[Step]:
    """The steps for every online softmax. A long one goes in blocks, if its iterations have values to keep."""
    steps: list[Step] = []
    for name in [loop.name for loop in loops_in(within or program.body) if not loop.fixed and as_online_softmax(loop)]:
        own, trial = list[Step](), program
        try:
            loop, _ = RescaleOnce(name).editable(trial, name)
            if index_tests(loop.body):
                own.append(Tighten(name))
                trial = own[-1].apply(trial)
            if _is_too_long(trial, name):
                names = Names(trial)
                own.append(split := Split(name, _BLOCK, names.fresh(f"{name}_block"), names.fresh(f"{name}_in")))
                trial, name = split.apply(trial), split.inner
            own.append(RescaleOnce(name, repairs))
            program, steps = own[-1].apply(trial), steps + own
        except ScheduleError:
            continue
    return steps


def _is_too_long(program: ir.Program, name: str) -> bool:
    loop, place = RescaleOnce(name).find(program, name)
    found, room = as_online_softmax(loop), place.ranges.ceiling(linear.extent(loop))
    keeps = found and (found.handed or any(each.axes for each in found.sums))
    return bool(keeps) and (room is None or Ranges.typical(program).interval(room)[1] > _MOST_KEPT)


@dataclass(frozen=True)
class NormaliseInBlocks(Step):
    """Each block of a softmax's scores is summed against a maximum of its own, so one pass over them finds both.

        for j: top max= s[j]                for b in blocks:
        for j: total += exp(s[j] - top)         m[b] = max(s[j] for j in block)
                                                t[b] = sum(exp(s[j] - m[b]) for j in block)
                                            for b: top max= m[b]
                                            for b: total += t[b] * exp(m[b] - top)

    `loop` is the sum. A block's maximum counts as at least the lowest finite number, so a block of -inf adds zero.
    """

    earlier: str
    length: int
    blocks: str
    summary = "find the maximum of {earlier} and the sum of {loop} together, for blocks of {length}, in {blocks}"

    def rewrite(self, program: ir.Program, loop: ir.For, place: Place) -> ir.Program:
        names, (earlier, _) = self.require_new(program, self.blocks), self.editable(program, self.earlier)
        if program.strict:
            raise self.refusal("strict=True keeps the order of its terms", loop)
        if not (found := as_normaliser(earlier, loop)):
            raise self.refusal("it is not a sum of exponentials against that maximum", loop)
        top, total, score = found.maximum, found.total, found.score
        both = replace(loop, body=(top, total))
        split = Split(self.loop, self.length, self.blocks, names.fresh(f"{loop.name}_in"))
        blocks, inner = band(self.find(split.apply(replace_loop(program, self.loop, both)), self.blocks)[0])
        count = (self.most_trips(blocks, place),)
        tops, totals = (build.twin(each.buffer, "_blocks", names, count) for each in (top, total))
        own, shift, part = (build.twin(each.buffer, "_block", names, ()) for each in (top, top, total))
        overall, at = ir.Load(top.buffer, top.indices), (blocks.var,)

        def finite(value: ir.Expr) -> ir.Expr:
            return build.op("greater", build.const(float(np.finfo(score.dtype.numpy).min), value.dtype), value)

        def sweep(update: ir.Stmt, scalar: ir.Buffer) -> ir.Block:
            assert isinstance(update, ir.Update)
            terms = replace(replace_expr(update, overall, ir.Load(shift)), buffer=scalar, indices=())
            start = ir.Store(scalar, (), build.identity(update.op, scalar.dtype))
            return ir.Allocate(scalar), start, *clone((replace(inner, body=(terms,)),), names)

        body = *sweep(inner.body[0], own), ir.Allocate(shift), ir.Store(shift, (), finite(ir.Load(own)))
        body += *sweep(inner.body[1], part), ir.Store(tops, at, ir.Load(own)), ir.Store(totals, at, ir.Load(part))
        scale = replace_expr(total.value, score, build.cast(finite(ir.Load(tops, at)), score.dtype))
        joins = replace(top, value=ir.Load(tops, at)), replace(total, value=build.op("mul", ir.Load(totals, at), scale))
        highest, added = (clone((replace(blocks, body=(join,)),), names) for join in joins)
        first = self.allocation(tops, place), self.allocation(totals, place), replace(blocks, body=body), *highest

        def rewritten(block: ir.Block, end: int) -> ir.Block:
            start = next((position for position, stmt in enumerate(block[:end]) if stmt is earlier), None)
            if start is None:
                raise self.refusal(f"{self.earlier} is not an earlier loop of the same block", loop)
            between = block[start + 1 : end]
            if written(between) & {top.buffer, *touched(score)} or jumps(between) or calls_out(between):
                raise self.refusal("the statements between them change the scores or the maximum", loop)
            return *block[:start], *first, *between, *added, *block[end + 1 :]

        return edit_block(program, self.loop, rewritten)
