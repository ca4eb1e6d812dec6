"""Translates statements."""

import ast
from collections.abc import Iterable, Sequence
from itertools import zip_longest

from hybrid.errors import Span
from hybrid.frontends.arrays.primitives import require_same_kind
from hybrid.frontends.checks import escaped
from hybrid.frontends.script import tensors
from hybrid.frontends.script.calls import ANNOTATION
from hybrid.frontends.script.context import Context
from hybrid.frontends.script.control import Control
from hybrid.frontends.script.desugar import Augmented
from hybrid.frontends.script.expressions import Expressions
from hybrid.frontends.script.frame import UNSET, Frame, Function, Unknown
from hybrid.frontends.script.inlining import Inliner
from hybrid.frontends.script.integers import keeps_low_bits, unchecked
from hybrid.frontends.script.operations import operate, unpack
from hybrid.frontends.script.promotion import Scalar
from hybrid.frontends.script.syntax import operator_name, unsupported
from hybrid.frontends.script.values import Items, Refusal, Static, Value, View, describe, kind_of
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import FLOAT32
from hybrid.ir.traversal import written

_RAISABLE = (
    *(ArithmeticError, AssertionError, FloatingPointError, IndexError, NotImplementedError, OverflowError),
    *(Exception, RuntimeError, TypeError, ValueError, ZeroDivisionError),
)


class Statements:
    def __init__(self, context: Context) -> None:
        self._context, self._writer = context, context.writer
        self._expressions = Expressions(context, Inliner(context, self.run).call, self._block)
        self._control = Control(context, self._expressions, self._block, self._bind)
        self._following: ast.stmt | None = None  # the statement after the one that is being translated

    def run(
        self, function: Function, arguments: dict[str, Value], call: int = -1, shown_at: Span | None = None
    ) -> Value:
        """Translates a function's body in place, and gives what it returns."""
        context = self._context
        context.frames.append(Frame(function, call, context.storage, self._writer, context.arithmetic, shown_at))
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
                self._context.count_statement()
                if not self._statement(stmt):
                    return False
        return True

    def _statement(self, stmt: ast.stmt) -> bool:
        expressions, bindings = self._expressions, self._context.frame.bindings
        match stmt:
            case Augmented([ast.Name(name)], ast.BinOp(_, op, term)) if isinstance(
                view := bindings.get(name, UNSET).value, View
            ):
                self._update(view, op, term, in_place=True)
            case Augmented([ast.Name(name) as target], ast.BinOp() as value) if isinstance(
                items := bindings.get(name, UNSET).value, tuple
            ):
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
                return self._control.branch(stmt)
            case ast.For():
                self._control.for_loop(stmt)
            case ast.While():
                self._control.while_loop(stmt)
            case ast.Break() | ast.Continue():
                self._control.jump(stmt)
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
        for raisable in _RAISABLE:
            if kind == Static(raisable):
                self._require(build.FALSE, raisable, args[0] if args else None)
                return
        raise Refusal("a kernel can raise only common built-in errors", "Raise ValueError('message').")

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
            if items.identity is None or _holds(context.other_values(target.id), items.identity):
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


def _holds(values: Iterable[Value | Unknown], identity: object) -> bool:
    tuples = (value for value in values if isinstance(value, tuple))
    return any((isinstance(each, Items) and each.identity is identity) or _holds(each, identity) for each in tuples)
