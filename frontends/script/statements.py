"""Translates statements, and works out what each variable holds where the paths of a branch or a loop meet."""

import ast
import pickle
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import zip_longest
from typing import cast

from hybrid.errors import CompileError, ShapeError, Span
from hybrid.frontends.checks import escaped
from hybrid.frontends.limits import MOST_UNROLLED_UNASKED
from hybrid.frontends.script import lists, references
from hybrid.frontends.script.assignments import Assignments
from hybrid.frontends.script.calls import ANNOTATION, Calls
from hybrid.frontends.script.carried import Homes
from hybrid.frontends.script.context import Context
from hybrid.frontends.script.desugar import Augmented, Conditional
from hybrid.frontends.script.expressions import Expressions
from hybrid.frontends.script.frame import UNSET, Bindings, Closure, Frame, Function, forget, merge
from hybrid.frontends.script.operations import unpack
from hybrid.frontends.script.promotion import Scalar
from hybrid.frontends.script.references import Join
from hybrid.frontends.script.sequences import counted
from hybrid.frontends.script.storage import Way
from hybrid.frontends.script.trees import assignments, unsupported
from hybrid.frontends.script.values import (
    Choice,
    Counted,
    Grid,
    Items,
    Refusal,
    Static,
    Unknown,
    Value,
    View,
    current,
    is_list,
)
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, INT64
from hybrid.ir.rebuilding import map_blocks
from hybrid.ir.traversal import jumps, written
from hybrid.transforms.passes.simplify import simplify_expr

_WITH_WHILE = "Count through it with `while k < len(...)`."
_Arm = tuple[ir.Block, Bindings | None]  # a block, and the bindings at its end if control gets there
_Step = Callable[[], bool]  # translates something, and gives whether control can reach its end


@dataclass
class _Body:
    """A loop's translated body, and the bindings at each way out of it."""

    homes: Homes | Join
    block: ir.Block = ()
    at_ends: list[Bindings] = field(default_factory=list)  # which go on to the next iteration
    at_breaks: list[Bindings] = field(default_factory=list)


class Statements:
    def __init__(self, context: Context) -> None:
        self._context, self._writer = context, context.writer
        self._expressions = Expressions(context, call := Calls(context, self.run).call, self._block)
        self._assignments = Assignments(context, self._expressions, call)
        self._bodies: list[_Body] = []  # of the loops around this point
        self._following: ast.stmt | None = None  # the statement after the one that is being translated

    def run(
        self,
        function: Function,
        arguments: dict[str, Value],
        call: int = -1,
        shown_at: Span | None = None,
        closure: Closure | None = None,
    ) -> Value:
        """Translates a function's body in place, and gives what it returns."""
        context = self._context
        context.frames.append(Frame(function, call, context.storage, self._writer, shown_at, closure))
        for name, value in arguments.items():
            with context.at(function.parameters[name]):
                context.frame.assign(parameter := function.parameters[name], lists.named(context, parameter, value))
        body, result = function.code
        self._block(body)
        with context.at(result):
            value = self._expressions.in_each_case(result, partial(self._expressions.value, result, True))
        context.frames.pop()
        return value

    def _block(self, block: Sequence[ast.stmt]) -> bool:
        """Gives whether control can reach the end of the block."""
        for stmt, following in zip_longest(block, block[1:]):
            self._following = following
            with self._context.at(stmt):
                self._context.count("statements and calls")
                if not self._in_each_case(stmt):
                    return False
        return True

    def _in_each_case(self, stmt: ast.stmt) -> bool:
        """A statement that reads a variable which is kept by reference is translated for each thing it may name."""
        context, frame = self._context, self._context.frame
        before, outer, ignored = frame.bindings, frame.unrolled, set[str]()
        if isinstance(stmt, ast.For | ast.While) and any(isinstance(each.value, Choice) for each in before.values()):
            ignored = _rebound(stmt, before) - _in_header(stmt)
        if not (cases := references.cases(context, stmt, ignored)):
            if not (picked := self._expressions.picked_in(stmt)):
                return self._statement(stmt)
            frame.bindings = before | picked
            is_left = self._in_each_case(stmt)
            frame.bindings = {name: binding for name, binding in frame.bindings.items() if name not in picked}
            return is_left
        arms, errors, depths = list[_Arm](), list[CompileError](), (len(context.frames), len(self._bodies))
        for number, case in enumerate(cases):
            frame.unrolled, self._following = (*outer, stmt, number), None
            try:
                arms.append(self._nested(case.bindings, partial(self._in_each_case, stmt)))
            except CompileError as error:
                # A variable that starts as None or 0 is seldom so where it is indexed, and Python would raise then.
                errors.append(error)
                if len(errors) == len(cases) or all(isinstance(case.bindings[n].value, View) for n in case.names):
                    raise
                del context.frames[depths[0] :], self._bodies[depths[1] :]
                fault = ir.Fault(TypeError, escaped(error.problem), escaped(error.remedy))
                arms.append(((ir.Assert(build.FALSE, fault, span=error.span),), None))
        frame.unrolled = outer
        ends = [(case, end) for case, (_, end) in zip(cases, arms, strict=True) if end is not None]
        changed = {name for case, end in ends for name in end if end[name] is not case.bindings.get(name)}
        merged = merge(*(end for _, end in ends)) or {}
        differing = {name for name in changed if merged[name].value is Unknown.AMBIGUOUS}
        differing -= {name for name in differing for _, end in ends if end.get(name, UNSET).value is Unknown.AMBIGUOUS}
        if differing:  # the others that have the tag move to the new one with them
            tags = cases[0].known
            differing |= {name for name, each in before.items() if getattr(each.value, "tag", None) in tags}
        blocks, merged = self._joined(arms, merged, differing, [case.known for case in cases])
        self._writer.emit(*references.branch(cases, blocks, context.span))
        frame.bindings = merged | {name: before[name] for name in cases[0].names - changed - differing}
        return bool(ends)

    def _joined(
        self,
        arms: Sequence[_Arm],
        merged: Bindings,
        names: set[str],
        known: Sequence[references.Known],
    ) -> tuple[list[ir.Block], Bindings]:
        """The arms of a branch and the bindings after it, with these variables kept by reference."""
        join, blocks = Join(self._context, names), list[ir.Block]()
        for _ in range(2 if names else 0):  # the first time finds which numbers vary
            blocks = []
            for (block, end), tags in zip(arms, known, strict=True):
                with self._writer.nested() as steps:
                    end = end and join.leave(end, known=tags)
                blocks.append((*block, *steps))
        self._writer.emit(*(join.preamble if names else ()))
        blocks = blocks or [block for block, _ in arms]
        return [references.hoisted(self._context, block) for block in blocks], join.bindings(merged)

    def _statement(self, stmt: ast.stmt) -> bool:
        expressions, known = self._expressions, self._context.frame.known
        match stmt:
            case Augmented([ast.Name(name)], ast.BinOp(_, op, term)) if isinstance(view := known(name), View):
                self._assignments.update(view, op, term, in_place=True)
            case Augmented([ast.Name(name) as target], ast.BinOp() as value) if is_list(known(name)):
                self._assignments.extend(target, value)
            case Conditional(_, value) if value in self._context.storage.ways:
                return self._branch(stmt.branch)
            case ast.Assign(targets, value):
                if isinstance(stmt, Augmented):
                    self._context.frame.update_in_place(cast(ast.Name, targets[0]).id)
                expressions.assigned |= {value} if isinstance(stmt, Conditional) else set()
                self._assignments.assign(targets, value, self._following)
            case ast.AnnAssign(target, _, value):
                if value:
                    self._assignments.assign([target], value, self._following)
            case ast.AugAssign(target, op, term):
                self._assignments.augment(target, op, term)
            case ast.If():
                return self._branch(stmt)
            case ast.For():
                self._for(stmt)
            case ast.While():
                self._while(stmt)
            case ast.Break() | ast.Continue():
                self._jump(stmt)
                return False
            case ast.Assert(test, message):
                self._require(expressions.truth(test), AssertionError, message)
            case ast.Raise(error, None) if error:
                self._raise(error)
            case ast.With(items, body):
                if any(i.optional_vars or expressions.value(i.context_expr) != ANNOTATION for i in items):
                    raise Refusal("`with` takes only attr(...) and block_realize(...)", "Remove the `with`.")
                return self._block(body)
            case ast.Expr(value):
                self._writer.freeze(expressions.value(value, is_assigned=True))
            case ast.Delete(targets) if all(isinstance(each, ast.Name) for each in targets):
                pass  # storage is freed once it is last used
            case ast.Pass():
                pass
            case _:
                raise unsupported(stmt)
        return True

    def _raise(self, error: ast.expr) -> None:
        name, args = (error.func, error.args) if isinstance(error, ast.Call) else (error, [])
        kind = self._expressions.value(name)
        raised = kind.value if isinstance(kind, Static) else None
        if not (isinstance(raised, type) and issubclass(raised, Exception) and _takes_a_message(raised)):
            raise Refusal("a kernel can raise only an error that takes one message", "Raise ValueError('message').")
        self._require(build.FALSE, raised, args[0] if args else None)

    def _require(self, condition: ir.Expr, error: type[Exception], message: ast.expr | None) -> None:
        """The message is not evaluated. The error shows the line, which holds any that is not a literal."""
        text = str(message.value) if isinstance(message, ast.Constant) else "a check in the kernel failed"
        fault = ir.Fault(error, escaped(text))
        self._writer.emit(ir.Assert(condition, fault, span=self._context.span))

    def _branch(self, stmt: ast.If) -> bool:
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
        if names := _by_reference(frame, before, [after_then, after_otherwise]):
            merged = merge(after_then, after_otherwise, decided_by=self._writer.arguments_behind(condition))
            blocks, frame.bindings = self._joined(
                [(then, after_then), (otherwise, after_otherwise)], merged or {}, names, [{}, {}]
            )
            self._writer.emit(ir.If(condition, *blocks, span=context.span))
            return True
        homes.join_arms([end for end in (after_then, after_otherwise) if end is not None], before)
        then, after_then = self._left(homes, then, after_then)
        otherwise, after_otherwise = self._left(homes, otherwise, after_otherwise)
        self._writer.emit(ir.If(condition, then, otherwise, span=context.span))
        merged = merge(after_then, after_otherwise, decided_by=self._writer.arguments_behind(condition))
        if merged and None in (after_then, after_otherwise):
            merged = _out_of_scope(merged, before) | {name: merged[name] for name in homes.views}
        frame.bindings = merged or {}
        return merged is not None

    def _jump(self, stmt: ast.Break | ast.Continue) -> None:
        body, leaves = self._bodies[-1], isinstance(stmt, ast.Break)
        (body.at_breaks if leaves else body.at_ends).append(body.homes.leave(self._context.frame.bindings))
        self._writer.emit((ir.Break if leaves else ir.Continue)(span=self._context.span))

    def _while(self, stmt: ast.While) -> None:
        def iteration() -> bool:
            test = self._expressions.in_each_case(stmt.test, lambda: Scalar(self._expressions.truth(stmt.test)))
            leave = build.op("invert", self._context.truth(test))
            if leave != build.FALSE:
                self._writer.emit(ir.If(leave, (ir.Break(),), span=self._context.span))
                self._bodies[-1].at_breaks.append(dict(self._context.frame.bindings))
            return self._block(stmt.body)

        def number() -> ir.Expr:
            self._context.storage.track(loop)
            return ir.Load(count)

        loop, count = self._context.frame.number(stmt), self._writer.scalar("iteration", INT64)
        with self._context.integers.within(None), self._context.inside(stmt, number):
            body = self._loop(stmt, True, iteration)
        if loop in self._context.storage.tracked:
            self._writer.emit(ir.Store(count, (), ir.Const(-1)))
            body = (ir.Store(count, (), linear.add(ir.Load(count), 1)), *body)
        self._writer.emit(ir.While(build.TRUE, body, span=self._context.span))

    def _for(self, stmt: ast.For) -> None:
        context, items = self._context, self._expressions.value(stmt.iter)
        if items == Grid(()):
            items = ((),)
        if stmt in context.storage.ways and not isinstance(items, tuple | Grid):
            items = tuple(unpack(context, items)) if _is_short(context, counted(context, items)) else items
        if isinstance(items, tuple):
            sources = (*items.sources, items) if isinstance(items, Items) else ()
            before = [current(each) for each in sources]
            self._unroll(stmt, [self._writer.freeze(item) for item in items])
            for each, was in zip(sources, before, strict=True):
                if each.identity and each.identity.latest is not None and each.identity.latest != was:
                    lists.require_growing(context, each)  # the loop sees what its body changes
            return
        with context.at(stmt.iter):
            if isinstance(items, Grid):
                axes = [Counted(build.ZERO, extent, partial(Scalar, weak=True)) for extent in items.shape]
            else:
                axes = [counted(context, items)]
        name = stmt.target.id if isinstance(stmt.target, ast.Name) else "item"
        fresh, trips = self._writer.names.fresh, self._writer.trips
        loops = [ir.For(ir.Var(fresh(name)), a.start, trips(a.stop), (), hint=a.hint) for a in axes]
        along_axes: list[Value] = []
        if not isinstance(items, Grid):
            context.loops[loops[0].var] = stmt, loops[0]

        def iteration() -> bool:
            along_axes[:] = [axis.item(loop.var) for axis, loop in zip(axes, loops, strict=True)]
            return self._iteration(stmt, tuple(along_axes) if isinstance(items, Grid) else along_axes[0])

        runs = all(context.ranges.interval(a.start)[1] < context.ranges.interval(a.stop)[0] for a in axes)
        with context.integers.within(loops), context.inside(stmt, partial(_iteration_number, loops)):
            body = self._loop(stmt, runs, iteration)
        if axes[0].lengths and axes[0].lengths & written(body):
            raise Refusal("this loop changes the length of the list that it goes through", _WITH_WHILE)
        leave: ir.Block = ()
        if len(axes) > 1 and any(isinstance(jump, ir.Break) for jump in jumps(body)):
            left = self._flag()
            body, leave = _noting_breaks(body, left), (ir.If(ir.Load(left), (ir.Break(),)),)
        for loop, item in zip(loops[::-1], along_axes[::-1], strict=True):
            body = (replace(loop, body=body, numbering=_numbering(item, loop.var), span=context.span), *leave)
        self._writer.emit(body[0])

    def _nested(self, bindings: Bindings, translate: _Step, is_sure: bool = False) -> _Arm:
        """A block that `is_sure` to run to its end, once, is no new region."""
        frame = self._context.frame
        frame.bindings = dict(bindings)
        with self._writer.nested() as block, nullcontext() if is_sure else self._context.new_region():
            ends = translate()
        return tuple(block), frame.bindings if ends else None

    def _left(self, homes: Homes | Join, block: ir.Block, end: Bindings | None) -> _Arm:
        """A block with its variables copied home, if control reaches its end."""
        with self._writer.nested() as copies:
            end = None if end is None else homes.leave(end)
        return (*block, *copies), end

    def _body(self, bindings: Bindings, translate: _Step, homes: Homes | Join, is_sure: bool = False) -> _Body:
        self._bodies.append(body := _Body(homes))
        body.block, end = self._left(homes, *self._nested(bindings, translate, is_sure))
        if end is not None:
            body.at_ends.append(end)
        return self._bodies.pop()

    def _loop(self, stmt: ast.For | ast.While, surely_runs: bool, translate: _Step) -> ir.Block:
        context, frame, storage = self._context, self._context.frame, self._context.storage
        changing, homes = frame.with_parts(_rebound(stmt, frame.bindings)), Homes(context)
        names = _with_copied(frame, changing)
        names = _with_copied(frame, {name for name in names if not frame.function.is_local_to(stmt, name)})
        join = Join(context, names, frame.number(stmt)) if names else None
        homes.enter_loop(changing - names, _in_header(stmt))
        loop, before, changing = frame.number(stmt), frame.bindings, changing - homes.views.keys()
        head = forget(before, changing)
        for name in changing:
            head[name] = replace(head[name], assignments=head[name].assignments | storage.carried(loop, name))
        with context.sharing.loop():
            body = self._by_reference(join, before, head, translate) if join else self._body(head, translate, homes)
        again = merge(*body.at_ends) or {}
        for name in changing:
            storage.carry(loop, name, again.get(name, UNSET).assignments - before.get(name, UNSET).assignments)
        after = merge(*body.at_ends, *body.at_breaks, None if surely_runs else head)
        frame.bindings = forget(after or head, changing)
        frame.bindings = (
            join.bindings(frame.bindings, surely_runs and isinstance(stmt, ast.For)) if join else frame.bindings
        )
        return body.block

    def _by_reference(self, join: Join, before: Bindings, head: Bindings, translate: _Step) -> _Body:
        """A loop's body, translated until it leads to no configuration that it has not started from."""
        counts = self._context.counts.copy()
        while True:
            with self._writer.nested() as entry:
                join.leave(before, is_entry=True)
            changes, self._context.counts = join.changes, counts.copy()
            body = self._body(join.bindings(head), translate, join)
            if join.changes == changes:
                self._writer.emit(*join.preamble, *entry)
                return body

    def _unroll(self, stmt: ast.For, items: Sequence[Value]) -> None:
        """A copy that may jump becomes a loop of one iteration, and a flag skips the copies after a break."""
        frame, span = self._context.frame, self._context.span
        outer, before = frame.unrolled, frame.bindings
        going: Bindings | None = before
        at_breaks: list[Bindings] = []
        left: ir.Buffer | None = None
        is_sure = not any(isinstance(node, ast.Break | ast.Continue) for node in ast.walk(stmt))
        for position, item in enumerate(items):
            if going is None:
                break
            frame.unrolled = (*outer, position)
            with self._context.inside(stmt, partial(ir.Const, position)):
                body = self._body(going, partial(self._iteration, stmt, item), Homes(self._context), is_sure)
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
        self._assignments.bind(stmt.target, item)
        return self._block(stmt.body)

    def _flag(self) -> ir.Buffer:
        flag = self._writer.scalar("left", BOOL)
        self._writer.emit(ir.Store(flag, (), build.FALSE))
        return flag


def _by_reference(frame: Frame, before: Bindings, ends: Sequence[Bindings | None]) -> set[str]:
    return _with_copied(
        frame, {name for end in ends for name in end or () if end and end[name] is not before.get(name)}
    )


def _with_copied(frame: Frame, changed: set[str]) -> set[str]:
    """Those that are kept by reference. If there are any, one that is copied could overwrite what they name."""
    names = frame.kept_by(Way.BY_REFERENCE, changed) | frame.kept_by(Way.PEELED, changed)
    return names and names | frame.kept_by(Way.COPIED, changed)


def _takes_a_message(error: type[Exception]) -> bool:
    """And can be found again by its name, as the compile cache needs."""
    try:
        return type(pickle.loads(pickle.dumps(error("")))) is error
    except Exception:
        return False


def _is_short(context: Context, items: Counted) -> bool:
    count = simplify_expr(linear.sub(items.stop, items.start), context.ranges)
    return isinstance(count, ir.Const) and count.value <= MOST_UNROLLED_UNASKED


def _in_header(loop: ast.For | ast.While) -> set[str]:
    return (
        {node.id for node in ast.walk(loop.iter) if isinstance(node, ast.Name)} if isinstance(loop, ast.For) else set()
    )


def _iteration_number(loops: Sequence[ir.For]) -> ir.Expr:
    """Of the one Python loop that these stand for."""
    number: ir.Expr = build.ZERO
    for loop in loops:
        number = linear.add(linear.mul(number, linear.extent(loop)), linear.sub(loop.var, loop.start))
    return number


def _numbering(item: Value, var: ir.Var) -> ir.Numbering:
    """How the user's variable follows the induction variable. That of `enumerate` comes first in its pair."""
    number = item[0] if isinstance(item, tuple) and item else item
    if not (isinstance(number, Scalar) and number.expr.dtype is var.dtype):
        return None
    form = linear.Linear.of(number.expr)
    return (form.constant, form.terms[var]) if form.terms.keys() == {var} else None


def _rebound(loop: ast.stmt, before: Bindings) -> set[str]:
    """The names that a loop assigns. `row += 1` changes a tensor's elements, and not what its name stands for."""
    updated = {node.targets[0] for node in ast.walk(loop) if isinstance(node, Augmented)}
    tensors = {name for name, binding in before.items() if _is_mutable(binding.value)} if updated else ()
    return {target.id for target in assignments([loop]) if not (target in updated and target.id in tensors)}


def _is_mutable(value: object) -> bool:
    return (
        all(map(_is_mutable, value.options)) if isinstance(value, Choice) else isinstance(value, View) or is_list(value)
    )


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
