"""Translates statements, and works out what each variable holds where the paths of a branch or a loop meet."""

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import zip_longest

from hybrid.errors import CompileError, ShapeError, Span
from hybrid.frontends.arrays.primitives import require_same_kind
from hybrid.frontends.checks import escaped
from hybrid.frontends.script import tensors
from hybrid.frontends.script.calls import ANNOTATION, Calls, counted
from hybrid.frontends.script.carried import Homes
from hybrid.frontends.script.context import Context
from hybrid.frontends.script.desugar import Augmented
from hybrid.frontends.script.expressions import Expressions
from hybrid.frontends.script.frame import UNSET, Bindings, Frame, Function, forget, merge
from hybrid.frontends.script.integers import keeps_low_bits, unchecked
from hybrid.frontends.script.operations import operate, unpack
from hybrid.frontends.script.promotion import Scalar
from hybrid.frontends.script.trees import assignments, operator_name, unsupported
from hybrid.frontends.script.values import Counted, Grid, Items, Refusal, Static, Value, View, describe, kind_of
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, FLOAT32, INT64
from hybrid.ir.rebuilding import map_blocks
from hybrid.ir.traversal import jumps, written
from hybrid.transforms.passes.simplify import simplify_expr

_RAISABLE = (
    *(ArithmeticError, AssertionError, FloatingPointError, IndexError, NotImplementedError, OverflowError),
    *(Exception, RuntimeError, TypeError, ValueError, ZeroDivisionError),
)


_Step = Callable[[], bool]  # translates something, and gives whether control can reach its end


@dataclass
class _Body:
    """A loop's translated body, and the bindings at each way out of it."""

    homes: Homes
    block: ir.Block = ()
    at_ends: list[Bindings] = field(default_factory=list)  # which go on to the next iteration
    at_breaks: list[Bindings] = field(default_factory=list)


class Statements:
    def __init__(self, context: Context) -> None:
        self._context, self._writer = context, context.writer
        self._expressions = Expressions(context, Calls(context, self.run).call, self._block)
        self._bodies: list[_Body] = []  # of the loops around this point
        self._following: ast.stmt | None = None  # the statement after the one that is being translated

    def run(
        self, function: Function, arguments: dict[str, Value], call: int = -1, shown_at: Span | None = None
    ) -> Value:
        """Translates a function's body in place, and gives what it returns."""
        context = self._context
        context.frames.append(Frame(function, call, context.storage, self._writer, shown_at))
        for name, value in arguments.items():
            with context.at(function.parameters[name]):
                context.frame.assign(function.parameters[name], value)
        body, result = function.code
        self._block(body)
        value = self._expressions.value(result)
        context.frames.pop()
        return value

    def _block(self, block: Sequence[ast.stmt]) -> bool:
        """Gives whether control can reach the end of the block."""
        for stmt, following in zip_longest(block, block[1:]):
            self._following = following
            with self._context.at(stmt):
                self._context.count("statements and calls")
                if not self._statement(stmt):
                    return False
        return True

    def _statement(self, stmt: ast.stmt) -> bool:
        expressions, known = self._expressions, self._context.frame.known
        match stmt:
            case Augmented([ast.Name(name)], ast.BinOp(_, op, term)) if isinstance(view := known(name), View):
                self._update(view, op, term, in_place=True)
            case Augmented([ast.Name(name) as target], ast.BinOp() as value) if isinstance(items := known(name), tuple):
                self._extend(target, items, value)
            case ast.Assign(targets, value):
                self._assign(targets, value)
            case ast.AnnAssign(target, _, value):
                if value:
                    self._assign([target], value)
            case ast.AugAssign(target, op, term):
                with self._context.at(target):
                    view = self._target(target)
                self._update(view, op, term)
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
                self._writer.freeze(expressions.value(value))
            case ast.Pass():
                pass
            case _:
                raise unsupported(stmt)
        return True

    def _raise(self, error: ast.expr) -> None:
        name, args = (error.func, error.args) if isinstance(error, ast.Call) else (error, [])
        kind = self._expressions.value(name)
        if not (raised := next((each for each in _RAISABLE if kind == Static(each)), None)):
            raise Refusal("a kernel can raise only common built-in errors", "Raise ValueError('message').")
        self._require(build.FALSE, raised, args[0] if args else None)

    def _require(self, condition: ir.Expr, error: type[Exception], message: ast.expr | None) -> None:
        """The message is not evaluated. The error shows the line, which holds any that is not a literal."""
        text = str(message.value) if isinstance(message, ast.Constant) else "a check in the kernel failed"
        fault = ir.Fault(error, escaped(text))
        self._writer.emit(ir.Assert(condition, fault, span=self._context.span))

    def _assign(self, targets: Sequence[ast.expr], node: ast.expr) -> None:
        self._context.name_tensors(targets[0], node)
        is_masked = self._is_masked_next(targets)
        if len(targets) == 1 and not is_masked:
            self._expressions.expect_sums(targets[0], node)
        value = self._expressions.value(node)
        if isinstance(value, Scalar) and is_masked:
            value = unchecked(value)
        if len(targets) > 1:
            value = self._writer.freeze(value)
        for target in targets:
            self._bind(target, value)

    def _is_masked_next(self, targets: Sequence[ast.expr]) -> bool:
        """For `h = h * k + c` before `h &= MASK`, which is as free to wrap as if they were one statement."""
        match targets, self._following:
            case [ast.Name(name)], ast.Assign([ast.Name(again)], ast.BinOp(ast.Name(left), op, mask)):
                is_plain = all(
                    getattr(node, "id", None) != name and not isinstance(node, ast.Call) for node in ast.walk(mask)
                )
                if name == again == left and isinstance(op, ast.BitAnd | ast.Mod) and is_plain:
                    with self._writer.nested():
                        operand = self._expressions.value(mask)
                    return isinstance(operand, Scalar) and keeps_low_bits(operator_name(op), operand.type)
        return False

    def _extend(self, target: ast.Name, items: tuple[Value, ...], node: ast.BinOp) -> None:
        """`+=` and `*=` change a list in place, which is the same as making a new one if it has only this name."""
        context, remedy = self._context, f"Write `{target.id} = {target.id} + ...`, which makes a new one."
        operand = self._expressions.value(node.right)
        if isinstance(items, Items) and items.kind is list:
            others = (each.identity for each in context.other_values(target.id) if isinstance(each, Items))
            if items.identity is None or items.identity in others:
                raise Refusal(f"the list `{target.id}` has another name, so it cannot be changed in place", remedy)
        elif isinstance(operand, tuple) and kind_of(operand) is list:
            raise Refusal(f"`{target.id}` is a tuple or an argument, so a list cannot be added to it in place", remedy)
        self._bind(target, operate(context, operator_name(node.op), [items, operand]))

    def _bind(self, target: ast.expr, value: Value) -> None:
        with self._context.at(target):
            match target:
                case ast.Name():
                    self._context.frame.assign(target, value)
                case ast.Tuple(items) | ast.List(items):
                    self._bind_each(items, [self._writer.freeze(part) for part in unpack(self._context, value)])
                case _:
                    with self._writer.nested() as statements:
                        view = self._target(target)
                    if statements:
                        value = self._writer.freeze(value, before=statements)
                        self._writer.emit(*statements)
                    tensors.store(self._context, view, value)

    def _bind_each(self, targets: Sequence[ast.expr], parts: list[Value]) -> None:
        spare = len(parts) - len(targets) + 1
        for position, target in enumerate(targets):
            if isinstance(target, ast.Starred) and spare >= 0:
                parts[position : position + spare] = [Items.of(list, parts[position : position + spare])]
        if len(parts) != len(targets):
            remedy = "Match their number, or pass an argument of the rank that the kernel expects."
            raise Refusal(f"cannot unpack {len(parts)} values into {len(targets)} names", remedy)
        for target, part in zip(targets, parts, strict=True):
            self._bind(target.value if isinstance(target, ast.Starred) else target, part)

    def _target(self, node: ast.expr) -> View:
        if not isinstance(node, ast.Subscript):
            raise Refusal("only a name or a tensor's element can be assigned", "Use a local variable.")
        owner, keys = self._expressions.subscript(node)
        if not isinstance(owner, View):
            raise Refusal(f"cannot store into {describe(owner)}", "Make a tensor with `allocate`, and store into that.")
        return tensors.index(self._context, owner, keys)

    def _update(self, view: View, op: ast.operator, node: ast.expr, in_place: bool = False) -> None:
        """An element that is indexed is read and stored as a number. A tensor that has a name is changed `in_place`."""
        context, writer = self._context, self._writer
        view = writer.freeze_view(view) if view.shape else view
        with writer.nested() as statements:
            term = self._expressions.value(node)
        old: Value = view
        if statements:
            old = view = writer.freeze_view(view)
            if not view.shape and view.buffer in written(statements):
                old = writer.freeze(context.scalar(view))
            writer.emit(*statements)
        is_sum = isinstance(op, ast.Add | ast.Sub) and view.buffer.dtype is FLOAT32
        if is_sum and isinstance(term, Scalar) and all(each.dtype.is_float and not each.weak for each in term.types):
            term = Scalar(term.expr)  # float32 terms give the same in float64, and one dtype keeps it a reduction
        new = operate(context, operator_name(op), [old, term])
        if view.shape or in_place:
            require_same_kind(tensors.dtype_of(context, new), view.buffer.dtype)
        tensors.store(context, view, new, is_array=in_place)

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
            leave = build.op("invert", self._expressions.truth(stmt.test))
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
        if isinstance(items, tuple):
            self._unroll(stmt, [self._writer.freeze(item) for item in items])
            return
        with context.at(stmt.iter):
            if isinstance(items, Grid):
                axes = [Counted(build.ZERO, extent, partial(Scalar, weak=True)) for extent in items.shape]
            else:
                axes = [counted(context, items)]
        name = stmt.target.id if isinstance(stmt.target, ast.Name) else "item"
        loops = [ir.For(ir.Var(self._writer.names.fresh(name)), a.start, a.stop, (), hint=a.hint) for a in axes]
        along_axes: list[Value] = []

        def iteration() -> bool:
            along_axes.extend(axis.item(loop.var) for axis, loop in zip(axes, loops, strict=True))
            return self._iteration(stmt, tuple(along_axes) if isinstance(items, Grid) else along_axes[0])

        runs = all(context.ranges.interval(a.start)[1] < context.ranges.interval(a.stop)[0] for a in axes)
        with context.integers.within(loops), context.inside(stmt, partial(_iteration_number, loops)):
            body = self._loop(stmt, runs, iteration)
        leave: ir.Block = ()
        if len(axes) > 1 and any(isinstance(jump, ir.Break) for jump in jumps(body)):
            left = self._flag()
            body, leave = _noting_breaks(body, left), (ir.If(ir.Load(left), (ir.Break(),)),)
        for loop, item in zip(loops[::-1], along_axes[::-1], strict=True):
            body = (replace(loop, body=body, numbering=_numbering(item, loop.var), span=context.span), *leave)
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
            with self._context.inside(stmt, partial(ir.Const, position)):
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
