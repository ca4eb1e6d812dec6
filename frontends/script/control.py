"""Translates branches and loops, and works out what each variable holds where their paths meet."""

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from hybrid.errors import CompileError, ShapeError
from hybrid.frontends.script.calls import counted
from hybrid.frontends.script.carried import Homes
from hybrid.frontends.script.context import Context
from hybrid.frontends.script.desugar import Augmented
from hybrid.frontends.script.expressions import Expressions
from hybrid.frontends.script.frame import UNSET, Bindings, forget, merge
from hybrid.frontends.script.promotion import Scalar
from hybrid.frontends.script.trees import assignments
from hybrid.frontends.script.values import Counted, Grid, Value, View
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL
from hybrid.ir.traversal import jumps, map_blocks
from hybrid.transforms.passes.simplify import simplify_expr

_Step = Callable[[], bool]  # translates something, and gives whether control can reach its end


@dataclass
class _Body:
    """A loop's translated body, and the bindings at each way out of it."""

    homes: Homes
    block: ir.Block = ()
    at_ends: list[Bindings] = field(default_factory=list)  # which go on to the next iteration
    at_breaks: list[Bindings] = field(default_factory=list)


class Control:
    def __init__(
        self,
        context: Context,
        expressions: Expressions,
        block: Callable[[Sequence[ast.stmt]], bool],
        bind: Callable[[ast.expr, Value], None],
    ) -> None:
        self._context, self._writer, self._expressions = context, context.writer, expressions
        self._block, self._bind = block, bind
        self._bodies: list[_Body] = []

    def branch(self, stmt: ast.If) -> bool:
        """Gives whether control can reach the next statement."""
        context, frame = self._context, self._context.frame
        condition = simplify_expr(self._expressions.truth(stmt.test), context.ranges)
        if isinstance(condition, ir.Const):
            return self._block(stmt.body if condition.value else stmt.orelse)
        before, homes = frame.bindings, Homes(context)
        try:
            then, after_then = self._nested(before, lambda: self._block(stmt.body))
            otherwise, after_otherwise = self._nested(before, lambda: self._block(stmt.orelse))
        except (CompileError, ShapeError):
            context.require_values(condition)  # the arm at fault may be one that this call does not take
            raise
        homes.join_arms([end for end in (after_then, after_otherwise) if end is not None], before)
        then, after_then = self._left(homes, then, after_then)
        otherwise, after_otherwise = self._left(homes, otherwise, after_otherwise)
        self._writer.emit(ir.If(condition, then, otherwise, span=context.span))
        merged = merge(after_then, after_otherwise, decided_by=self._writer.arguments_behind(condition))
        if merged and None in (after_then, after_otherwise):
            merged = _out_of_scope(merged, before) | {name: merged[name] for name in homes.views}
        frame.bindings = merged or {}
        return merged is not None

    def jump(self, stmt: ast.Break | ast.Continue) -> None:
        body, leaves = self._bodies[-1], isinstance(stmt, ast.Break)
        (body.at_breaks if leaves else body.at_ends).append(body.homes.leave(self._context.frame.bindings))
        self._writer.emit((ir.Break if leaves else ir.Continue)(span=self._context.span))

    def while_loop(self, stmt: ast.While) -> None:
        def iteration() -> bool:
            leave = build.op("invert", self._expressions.truth(stmt.test))
            if leave != build.FALSE:
                self._writer.emit(ir.If(leave, (ir.Break(),), span=self._context.span))
                self._bodies[-1].at_breaks.append(dict(self._context.frame.bindings))
            return self._block(stmt.body)

        with self._context.integers.within(None):
            body = self._loop(stmt, True, iteration)
        self._writer.emit(ir.While(build.TRUE, body, span=self._context.span))

    def for_loop(self, stmt: ast.For) -> None:
        context, items = self._context, self._expressions.value(stmt.iter)
        if items == Grid(()):
            items = ((),)
        if isinstance(items, tuple):
            self._unroll(stmt, [self._writer.freeze(item) for item in items])
            return
        with context.at(stmt.iter):
            if isinstance(items, Grid):
                axes = [Counted(build.ZERO, extent, Scalar) for extent in items.shape]
            else:
                axes = [counted(context, items)]
        name = stmt.target.id if isinstance(stmt.target, ast.Name) else "item"
        counters = [ir.Var(self._writer.names.fresh(name)) for _ in axes]
        numberings: dict[ir.Var, ir.Numbering] = dict.fromkeys(counters, (0, 1))

        def iteration() -> bool:
            if isinstance(items, Grid):
                return self._iteration(stmt, tuple(Scalar(counter, weak=True) for counter in counters))
            item = axes[0].item(counters[0])
            numberings[counters[0]] = _numbering(item, counters[0])
            return self._iteration(stmt, item)

        runs = all(context.ranges.interval(a.start)[1] < context.ranges.interval(a.stop)[0] for a in axes)
        with context.integers.within([(counter, a.start, a.stop) for counter, a in zip(counters, axes, strict=True)]):
            body = self._loop(stmt, runs, iteration)
        leave: ir.Block = ()
        if len(axes) > 1 and any(isinstance(jump, ir.Break) for jump in jumps(body)):
            left = self._flag()
            body, leave = _noting_breaks(body, left), (ir.If(ir.Load(left), (ir.Break(),)),)
        for counter, axis in reversed(list(zip(counters, axes, strict=True))):
            loop = ir.For(counter, axis.start, axis.stop, body, hint=axis.hint, span=context.span)
            body = (replace(loop, numbering=numberings[counter]), *leave)
        self._writer.emit(body[0])

    def _nested(self, bindings: Bindings, translate: _Step) -> tuple[ir.Block, Bindings | None]:
        frame = self._context.frame
        frame.bindings = dict(bindings)
        with self._writer.nested() as block:
            ends = translate()
        return tuple(block), frame.bindings if ends else None

    def _left(self, homes: Homes, block: ir.Block, end: Bindings | None) -> tuple[ir.Block, Bindings | None]:
        """A block with its variables copied home, if control reaches its end."""
        with self._writer.nested() as copies:
            end = None if end is None else homes.leave(end)
        return (*block, *copies), end

    def _body(self, bindings: Bindings, translate: _Step, homes: Homes) -> _Body:
        self._bodies.append(body := _Body(homes))
        body.block, end = self._left(homes, *self._nested(bindings, translate))
        if end is not None:
            body.at_ends.append(end)
        return self._bodies.pop()

    def _loop(self, stmt: ast.For | ast.While, surely_runs: bool, translate: _Step) -> ir.Block:
        frame, storage = self._context.frame, self._context.storage
        changing, homes = _rebound(stmt, frame.bindings), Homes(self._context)
        header = ast.walk(stmt.iter) if isinstance(stmt, ast.For) else ()
        homes.enter_loop(changing, {node.id for node in header if isinstance(node, ast.Name)})
        loop, before, changing = frame.number(stmt), frame.bindings, changing - homes.views.keys()
        head = forget(before, changing)
        for name in changing:
            head[name] = replace(head[name], assignments=head[name].assignments | storage.carried(loop, name))
        with self._context.sharing.loop():
            body = self._body(head, translate, homes)
        again = merge(*body.at_ends) or {}
        for name in changing:
            storage.carry(loop, name, again.get(name, UNSET).assignments - before.get(name, UNSET).assignments)
        after = merge(*body.at_ends, *body.at_breaks, None if surely_runs else head)
        frame.bindings = forget(after or head, changing)
        return body.block

    def _unroll(self, stmt: ast.For, items: Sequence[Value]) -> None:
        """A copy that may jump becomes a loop of one iteration, and a flag skips the copies after a break."""
        frame, span = self._context.frame, self._context.span
        outer, before = frame.unrolled, frame.bindings
        going: Bindings | None = before
        at_breaks: list[Bindings] = []
        left: ir.Buffer | None = None
        for position, item in enumerate(items):
            if going is None:
                break
            frame.unrolled = (*outer, position)
            body = self._body(going, partial(self._iteration, stmt, item), Homes(self._context))
            block, skipped_if = _without_last_jump(body.block), left
            may_jump = bool(jumps(block))
            if may_jump:
                left = left or (self._flag() if body.at_breaks else None)
                once = ir.Var(self._writer.names.fresh("once"))
                block = build.nest([once], [build.ONE], _noting_breaks(block, left), span)
            if skipped_if:
                block = (ir.If(build.op("invert", ir.Load(skipped_if)), block, span=span),)
            self._writer.emit(*block)
            if may_jump or skipped_if:
                body.at_ends = [_out_of_scope(bindings, going) for bindings in body.at_ends]
                body.at_breaks = [_out_of_scope(bindings, before) for bindings in body.at_breaks]
            going, at_breaks = merge(*body.at_ends), at_breaks + body.at_breaks
        frame.unrolled, frame.bindings = outer, merge(going, *at_breaks) or {}

    def _iteration(self, stmt: ast.For, item: Value) -> bool:
        self._bind(stmt.target, item)
        return self._block(stmt.body)

    def _flag(self) -> ir.Buffer:
        flag = self._writer.scalar("left", BOOL)
        self._writer.emit(ir.Store(flag, (), build.FALSE))
        return flag


def _numbering(item: Value, counter: ir.Var) -> ir.Numbering:
    """How the user's counter follows ours. That of `enumerate` comes first in its pair."""
    number = item[0] if isinstance(item, tuple) and item else item
    if not (isinstance(number, Scalar) and number.expr.dtype is counter.dtype):
        return None
    form = linear.Linear.of(number.expr)
    return (form.constant, form.terms[counter]) if form.terms.keys() == {counter} else None


def _rebound(loop: ast.stmt, before: Bindings) -> set[str]:
    """The names that a loop assigns. `row += 1` changes a tensor's elements, and not what its name stands for."""
    updated = {node.targets[0] for node in ast.walk(loop) if isinstance(node, Augmented)}
    tensors = {name for name, binding in before.items() if isinstance(binding.value, View)} if updated else ()
    return {target.id for target in assignments([loop]) if not (target in updated and target.id in tensors)}


def _out_of_scope(after: Bindings, before: Bindings) -> Bindings:
    """A tensor that was made in a nested block ends with it, even where every path goes through that block."""
    return forget(after, [name for name, binding in after.items() if binding is not before.get(name)])


def _without_last_jump(block: ir.Block) -> ir.Block:
    """An unrolled body's only jump needs no code if it is sure to be taken."""
    is_sure = bool(block) and isinstance(block[-1], ir.Break | ir.Continue) and not jumps(block[:-1])
    return block[:-1] if is_sure else block


def _noting_breaks(block: ir.Block, flag: ir.Buffer | None) -> ir.Block:
    """Sets the flag before each break that leaves the block."""
    result: list[ir.Stmt] = []
    for stmt in block:
        if flag and isinstance(stmt, ir.Break):
            result.append(ir.Store(flag, (), build.TRUE))
        result.append(map_blocks(stmt, lambda arm: _noting_breaks(arm, flag)) if isinstance(stmt, ir.If) else stmt)
    return tuple(result)
