"""Translates statements, and inlines calls of other functions."""

import ast
import inspect
from collections.abc import Callable, Sequence
from types import FunctionType

from hybrid.frontends.script import intrinsics, tensors
from hybrid.frontends.script.calls import Intrinsics, bind_arguments, counted
from hybrid.frontends.script.context import Context
from hybrid.frontends.script.expressions import Expressions, operate
from hybrid.frontends.script.flow import assigned_names
from hybrid.frontends.script.frame import Bindings, Frame, Function, forget, merge
from hybrid.frontends.script.promotion import Scalar
from hybrid.frontends.script.source import Source
from hybrid.frontends.script.syntax import OPERATOR_NAMES, unsupported
from hybrid.frontends.script.values import Counted, Grid, Refusal, Static, Value, View, describe
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import jumps, written
from hybrid.passes.simplify import simplify_expr

_MOST_STATEMENTS = 20_000  # after unrolling and inlining
_DEEPEST_CALL = 16


class Statements:
    def __init__(self, context: Context) -> None:
        self._context, self._writer = context, context.writer
        self._expressions, self._intrinsics = Expressions(context, self._call), Intrinsics(context)
        self._at_jumps: list[Bindings] = []  # of the innermost loop
        self._unrolled: tuple[int, ...] = ()
        self._count = 0

    def run(self, function: Function, arguments: dict[str, Value], calls: tuple[object, ...] = ()) -> Value:
        """Translate a function's body in place, and give what it returns."""
        context = self._context
        context.frames.append(Frame(function, calls, context.storage, self._writer))
        for name, value in arguments.items():
            with context.at(function.parameters[name]):
                context.frame.assign(function.parameters[name], value)
        body, result = function.code
        self._block(body)
        value = self._expressions.value(result)
        context.frames.pop()
        return value

    def _call(self, node: ast.Call, callee: Value, args: list[Value], named: dict[str, Value]) -> Value:
        context = self._context
        target = callee.value if isinstance(callee, Static) else None
        if not callable(target) or getattr(target, "__hash__", None) is None:
            raise Refusal(f"{describe(callee)} cannot be called", "Call an intrinsic or a Python function.")
        target = intrinsics.DEFINED_AS.get(target, target)
        if (value := self._intrinsics.call(target, args, named)) is not None:
            return value
        source = getattr(target, "hybrid_source", None)
        package = (getattr(target, "__module__", None) or "").partition(".")[0]
        if not isinstance(source, Source) and (not isinstance(target, FunctionType) or package == "numpy"):
            name = getattr(target, "__name__", type(target).__name__)
            debugging = name in ("print", "breakpoint")
            remedy = "Run the kernel with `.interpret(...)` to use it." if debugging else "Write it as a loop."
            raise Refusal(f"`{name}` cannot be called in a compiled kernel", remedy)
        function = context.function(source or target)
        if any(frame.function is function for frame in context.frames) or len(context.frames) > _DEEPEST_CALL:
            raise Refusal(f"calls are inlined, so they cannot recurse or nest over {_DEEPEST_CALL} deep", "Use a loop.")
        signature = inspect.signature(function.source.function)
        given = bind_arguments(function.source.tree.name, signature, args, named).arguments
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
            raise Refusal("`**` parameters are not supported in a kernel", "Name each parameter.")
        arguments = {
            name: given[name] if name in given else context.from_python(() if p.default is p.empty else p.default)
            for name, p in signature.parameters.items()
        }
        return self._writer.freeze(
            self.run(function, arguments, (*context.frame.calls, node, function, self._unrolled))
        )

    def _block(self, block: Sequence[ast.stmt]) -> bool:
        """Gives whether control can reach the end of the block."""
        for stmt in block:
            with self._context.at(stmt):
                self._count += 1
                if self._count > _MOST_STATEMENTS:
                    raise Refusal(f"the kernel has over {_MOST_STATEMENTS} statements", "Unroll and inline less.")
                if not self._statement(stmt):
                    return False
        return True

    def _nested(self, bindings: Bindings, translate: Callable[[], bool]) -> tuple[ir.Block, Bindings | None]:
        frame = self._context.frame
        frame.bindings = dict(bindings)
        with self._writer.nested() as block:
            ends = translate()
        return tuple(block), frame.bindings if ends else None

    def _statement(self, stmt: ast.stmt) -> bool:
        context, expressions = self._context, self._expressions
        match stmt:
            case ast.Assign(targets, value):
                self._assign(targets, value)
            case ast.AnnAssign(target, _, value):
                if value:
                    self._assign([target], value)
            case ast.AugAssign(ast.Subscript() as target, op, value):
                if type(op) not in OPERATOR_NAMES:
                    raise unsupported(op)
                self._update(target, OPERATOR_NAMES[type(op)], value)
            case ast.If():
                return self._if(stmt)
            case ast.For(orelse=[_, *_]) | ast.While(orelse=[_, *_]):
                raise Refusal("`else` on a loop is not supported in a kernel", "Set a flag before the `break`.")
            case ast.For():
                self._for(stmt, expressions.value(stmt.iter))
            case ast.While():
                self._while(stmt)
            case ast.Break() | ast.Continue():
                self._writer.emit((ir.Break if isinstance(stmt, ast.Break) else ir.Continue)(span=context.span))
                self._at_jumps.append(dict(context.frame.bindings))
                return False
            case ast.Assert(test, message):
                text = str(message.value) if isinstance(message, ast.Constant) else "the assertion failed"
                fault = ir.Fault(AssertionError, text.replace("{", "{{").replace("}", "}}"))
                self._writer.emit(ir.Assert(expressions.truth(test), fault, span=context.span))
            case ast.With(items, body):
                if any(i.optional_vars or expressions.value(i.context_expr) != Static(intrinsics.attr) for i in items):
                    raise Refusal("`with` takes only attr(...) and block_realize(...)", "Remove the `with`.")
                return self._block(body)
            case ast.Expr(value):
                self._writer.freeze(expressions.value(value))
            case ast.Pass():
                pass
            case _:
                raise unsupported(stmt)
        return True

    def _assign(self, targets: Sequence[ast.expr], node: ast.expr) -> None:
        self._intrinsics.tensor_name = targets[0].id if isinstance(targets[0], ast.Name) else "tensor"
        value = self._expressions.value(node)
        if len(targets) > 1:
            value = self._writer.freeze(value)
        for target in targets:
            self._bind(target, value)

    def _bind(self, target: ast.expr, value: Value) -> None:
        with self._context.at(target):
            match target:
                case ast.Name():
                    self._context.frame.assign(target, value)
                case ast.Subscript():
                    with self._writer.nested() as statements:
                        view = self._target(target)
                    if statements:
                        value = self._writer.freeze(value)
                        self._writer.emit(*statements)
                    tensors.store(self._context, view, value)
                case ast.Tuple(items) | ast.List(items):
                    if not isinstance(value, tuple) or len(value) != len(items):
                        found = f"{len(value)} values" if isinstance(value, tuple) else describe(value)
                        remedy = "Match their number, or pass an argument of the rank that the kernel expects."
                        raise Refusal(f"cannot unpack {found} into {len(items)} names", remedy)
                    for item, part in zip(items, [self._writer.freeze(part) for part in value], strict=True):
                        self._bind(item, part)
                case _:
                    raise Refusal("only a name or a tensor's cell can be assigned", "Use a local variable.")

    def _target(self, node: ast.Subscript) -> View:
        owner, keys = self._expressions.subscript(node)
        if not isinstance(owner, View):
            raise Refusal(f"cannot store into {describe(owner)}", "Make a tensor with `allocate`, and store into that.")
        return tensors.index(self._context, owner, keys)

    def _update(self, target: ast.Subscript, operator: str, node: ast.expr) -> None:
        context, writer = self._context, self._writer
        with context.at(target):
            view: Value = self._target(target)
        with writer.nested() as statements:
            term = self._expressions.value(node)
        old = view
        if statements:
            old = view = writer.freeze(view)
            if not tensors.is_array(view) and isinstance(view, View) and view.buffer in written(statements):
                old = writer.freeze(context.scalar(view))
            writer.emit(*statements)
        assert isinstance(view, View)
        tensors.store(context, view, operate(context, operator, [old, term]))

    def _if(self, stmt: ast.If) -> bool:
        frame = self._context.frame
        condition = simplify_expr(self._expressions.truth(stmt.test), self._context.ranges)
        if isinstance(condition, ir.Const):
            return self._block(stmt.body if condition.value else stmt.orelse)
        before = frame.bindings
        then, after_then = self._nested(before, lambda: self._block(stmt.body))
        otherwise, after_otherwise = self._nested(before, lambda: self._block(stmt.orelse))
        self._writer.emit(ir.If(condition, then, otherwise, span=self._context.span))
        merged = merge(after_then, after_otherwise)
        if merged and None in (after_then, after_otherwise):
            # A tensor made in the one arm that goes on still ends with that arm.
            merged = forget(merged, {name for name, state in merged.items() if state != before.get(name)})
        frame.bindings = merged or {}
        return merged is not None

    def _loop(self, stmt: ast.For | ast.While, surely_runs: bool, translate: Callable[[], bool]) -> ir.Block:
        frame, changing = self._context.frame, assigned_names([stmt])
        head = forget(frame.bindings, changing)
        outer_jumps, self._at_jumps = self._at_jumps, []
        body, end = self._nested(head, translate)
        after = merge(end, *self._at_jumps, None if surely_runs else head)
        self._at_jumps, frame.bindings = outer_jumps, forget(after or head, changing)
        return body

    def _for(self, stmt: ast.For, items: Value) -> None:
        context = self._context
        if isinstance(items, tuple):
            self._unroll(stmt, items)
            return
        with context.at(stmt.iter):
            axes = (
                [Counted(build.ZERO, n, Scalar) for n in items.shape]
                if isinstance(items, Grid)
                else [counted(context, items)]
            )
        name = stmt.target.id if isinstance(stmt.target, ast.Name) else "item"
        counters = [ir.Var(self._writer.names.fresh(name)) for _ in axes]

        def iteration() -> bool:
            at_grid = tuple(Scalar(counter, weak=True) for counter in counters)
            self._bind(stmt.target, at_grid if isinstance(items, Grid) else axes[0].item(counters[0]))
            return self._block(stmt.body)

        runs = all(context.ranges.interval(a.start)[1] < context.ranges.interval(a.stop)[0] for a in axes)
        body = self._loop(stmt, runs, iteration)
        if not axes:
            counters, axes = [ir.Var(self._writer.names.fresh(name))], [Counted(build.ZERO, build.ONE, Scalar)]
        if len(axes) > 1 and any(isinstance(jump, ir.Break) for jump in jumps(body)):
            raise Refusal("`break` cannot leave a grid", "Write one `range` loop for each axis.")
        for counter, axis in reversed(list(zip(counters, axes, strict=True))):
            body = (ir.For(counter, axis.start, axis.stop, body, hint=axis.hint, span=context.span),)
        self._writer.emit(*body)

    def _unroll(self, stmt: ast.For, items: tuple[Value, ...]) -> None:
        outer = self._unrolled
        for position, item in enumerate([self._writer.freeze(item) for item in items]):
            self._unrolled, start = (*outer, position), len(self._writer.block)
            self._bind(stmt.target, item)
            self._block(stmt.body)
            if jumps(self._writer.block[start:]):
                raise Refusal("a loop that is unrolled cannot break, continue or return", "Use `range`, or an `if`.")
        self._unrolled = outer

    def _while(self, stmt: ast.While) -> None:
        def iteration() -> bool:
            leave = build.op("invert", self._expressions.truth(stmt.test))
            if leave != build.FALSE:
                self._writer.emit(ir.If(leave, (ir.Break(),), span=self._context.span))
                self._at_jumps.append(dict(self._context.frame.bindings))
            return self._block(stmt.body)

        self._writer.emit(ir.While(build.TRUE, self._loop(stmt, True, iteration), span=self._context.span))
