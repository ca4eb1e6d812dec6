"""Translates expressions, and the calls that do something: external calls, atomic updates and barriers.

What an expression needs done first goes into the context as statements.
"""

import builtins
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from hybrid.analysis.places import Guard
from hybrid.frontends.limits import DEEPEST_EXPRESSION
from hybrid.frontends.tir import expr as tir
from hybrid.frontends.tir.buffer import Buffer, BufferLoad, Load, ProducerLoad
from hybrid.frontends.tir.context import Context, bound
from hybrid.frontends.tir.datatypes import HANDLE, element_of
from hybrid.frontends.tir.expr import cast
from hybrid.frontends.tir.functor import children, walk
from hybrid.frontends.tir.memory import Pointers
from hybrid.frontends.tir.node import Node
from hybrid.frontends.tir.operations import CALLS, EXPANSIONS, apply, as_intrinsic, balanced, converted, truth, unified
from hybrid.frontends.tir.reducers import Reduce
from hybrid.ir import build
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, FLOAT32, INT64, DType
from hybrid.ir.operators import OPERATORS, Rule
from hybrid.ir.traversal import may_fault

_Arm = Callable[[], ir.Expr]
_OWN_STAGE = "Compute it in a tensor of its own, or write it as a loop."
_EXTERNAL = "Register a Python function with `register_func`, and call it with `call_packed`."
# These make offsets. Under any other, as in `key * 31 % size`, arithmetic on data wraps as it does outside an index.
_OFFSET_NODES = (tir.Add, tir.Sub, tir.Mul, tir.Min, tir.Max)
_CALLS_OUT = ("tvm_call_packed", "call_packed", "call_extern", "call_pure_extern")
_ATOMIC = {"atomic_add": "add", "atomic_min": "min", "atomic_max": "max"}
EFFECTS = (*_CALLS_OUT, *_ATOMIC, "tvm_storage_sync")


def _has_effect(expr: tir.PrimExpr) -> bool:
    return isinstance(expr, tir.Call) and expr.name in EFFECTS


def _always_evaluated(expr: tir.PrimExpr) -> list[tir.PrimExpr]:
    match expr:
        case tir.And(a=first) | tir.Or(a=first) | tir.Not(a=first) | tir.Select(condition=first):
            return [first]
        case tir.BinaryOpExpr():
            return [expr.a, expr.b]
        case tir.Cast():
            return [expr.value]
        case tir.Call() if expr.op.name in CALLS or expr.name in EXPANSIONS:
            operands = expr.args[:1] if expr.name == "if_then_else" else expr.args
            return [operand for operand in operands if isinstance(operand, tir.PrimExpr)]
    return []


class Values:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.pointers = Pointers(context, self.index)
        # Trees share their parts, so that written out they may be exponentially large.
        self._known: dict[tuple[int, bool], tuple[tir.PrimExpr, ir.Expr]] = {}
        self._depths: dict[int, tuple[Node, int]] = {}  # holding the node keeps its id in use

    def forget(self) -> None:
        """What has been translated so far may not be reused: memory or a variable is about to change."""
        self._known = {}

    def index(self, expr: tir.PrimExpr) -> ir.Expr:
        if element_of(expr.dtype, self._context.span).is_float:
            problem = f"`{expr!r}` is {expr.dtype}, but an index or an extent must be an integer"
            raise self._context.error(problem, 'Divide with `//`, or use `.astype("int32")`.', expr.span)
        return build.cast(self.value(expr, in_index=True), INT64)

    def condition(self, expr: tir.PrimExpr) -> ir.Expr:
        return truth(self.value(expr))

    def value(self, expr: tir.PrimExpr, in_index: bool = False) -> ir.Expr:
        # A deep expression is done from the inside out, along its deepest operands, so as not to run out of stack.
        spine = [(expr, in_index and expr.dtype == "int32")]
        while (id(spine[-1][0]), spine[-1][1]) not in self._known:
            node, in_index = spine[-1]
            deepest = max(_always_evaluated(node), key=self._depth, default=None)
            if deepest is None or self._depth(deepest) <= DEEPEST_EXPRESSION or _has_effect(deepest):
                break
            spine.append((deepest, in_index and isinstance(node, _OFFSET_NODES)))
        for node, in_index in reversed(spine):
            if (known := self._known.get((id(node), in_index))) is None:
                known = node, self._context.bounded(self._translate(node, in_index))
                if not _has_effect(node):
                    self._known[id(node), in_index] = known
        assert known is not None
        return known[1]

    def _depth(self, expr: tir.PrimExpr) -> int:
        for node in () if id(expr) in self._depths else walk(expr):
            self._depths[id(node)] = node, 1 + max((self._depths[id(part)][1] for part in children(node)), default=0)
        return self._depths[id(expr)][1]

    @contextmanager
    def let(self, var: tir.Var, value: tir.PrimExpr) -> Iterator[None]:
        if isinstance(value, tir.Var) and value.dtype == "handle":
            with self.pointers.alias(var, value):
                yield
            return
        context, held = self._context, self.value(cast(value, var.dtype))
        is_formula = held.dtype is INT64 or isinstance(held, ir.Const)
        with bound(context.values, var, (context.keep if is_formula else context.spill)(held, var.name)):
            self.forget()
            yield
        self.forget()

    def _translate(self, expr: tir.PrimExpr, in_index: bool) -> ir.Expr:
        context = self._context
        if isinstance(expr, tir.Call):
            return self._call(expr, in_index)
        dtype = element_of(expr.dtype, context.span)
        match expr:
            case tir.IntImm():
                return build.const(expr.value, INT64 if dtype is DType.INT32 else dtype)
            case tir.FloatImm():
                return build.const(expr.value, FLOAT32 if dtype.is_half and not context.strict else dtype)
            case tir.Var():
                held = context.variable(expr)
                return held if dtype is DType.INT32 or dtype.is_half else build.cast(held, dtype)
            case tir.Cast():
                return self._cast(expr, dtype, in_index)
            case tir.And() | tir.Or():
                return self._short_circuit(expr)
            case tir.Not():
                return build.op("invert", self.condition(expr.a))
            case tir.Mod() if dtype.is_float:
                return self.value(EXPANSIONS["fmod"](expr.a, expr.b))
            case tir.BinaryOpExpr():
                name = "div" if isinstance(expr, tir.Div) and dtype.is_float else tir.BINARY[type(expr)][0]
                return self._apply(name, [expr.a, expr.b], in_index, expr)
            case tir.Select():
                expr = balanced(expr)
                then, otherwise = (partial(self.value, arm, in_index) for arm in (expr.true_value, expr.false_value))
                return self._choice(self.condition(expr.condition), then, otherwise, dtype, in_index)
            case tir.Let():
                with self.let(expr.var, expr.value):
                    return self.value(expr.body, in_index)
            case BufferLoad():
                return self.pointers.load(expr)
            case Load():
                load, zero = partial(self.pointers.load, expr), partial(build.const, 0, dtype)
                return self._choice(self.condition(expr.predicate), load, zero, dtype)
            case Reduce():
                raise context.error("a reduction must be the whole body of a `compute`", _OWN_STAGE, expr.span)
            case ProducerLoad():
                problem = f"the tensor `{expr.producer.name}` is read here, but is not an input"
                raise context.error(problem, "List it in the inputs of `extern`, and read its Buffer.", expr.span)
        raise context.error(f"`{expr!r}` is a vector, where a number is needed", "Store it in a buffer.", expr.span)

    def _apply(self, name: str, args: list[tir.PrimExpr], in_index: bool, origin: tir.PrimExpr) -> ir.Expr:
        is_offset = in_index and isinstance(origin, _OFFSET_NODES)
        values, span = [self.value(arg, is_offset) for arg in args], origin.span or self._context.span
        return apply(self._context, name, values, element_of(args[0].dtype, span), in_index, span)

    def _cast(self, expr: tir.Cast, dtype: DType, in_index: bool) -> ir.Expr:
        value = self.value(expr.value)
        if isinstance(expr, tir.ImplicitCast) and not self._context.strict:
            return build.cast(value, FLOAT32)
        if in_index and value.dtype.is_integer and (value.dtype is INT64 or value.dtype.size < 4):
            return build.cast(value, INT64)
        if value.dtype is dtype and dtype.is_float and expr.value.dtype == expr.dtype:
            return ir.Cast(value, dtype, span=expr.span)  # it rounds, so it keeps a product out of a multiply-add
        return converted(value, dtype)

    def _short_circuit(self, expr: tir.And | tir.Or) -> ir.Expr:
        is_and = isinstance(expr, tir.And)
        arms: list[_Arm] = [lambda: self.condition(expr.b), lambda: ir.Const(not is_and, BOOL)]
        result = self._choice(self.condition(expr.a), arms[not is_and], arms[is_and], BOOL)
        if isinstance(result, ir.Select):
            second, decided = (result.then, result.otherwise) if is_and else (result.otherwise, result.then)
            if decided == ir.Const(not is_and, BOOL) and not may_fault(second):
                return build.op("and" if is_and else "or", result.condition, second)
        return result

    def _choice(self, condition: ir.Expr, then: _Arm, otherwise: _Arm, dtype: DType, in_index: bool = False) -> ir.Expr:
        if isinstance(condition, ir.Const):
            return then() if condition.value else otherwise()
        context, known = self._context, self._known
        blocks, values = [], []
        for holds, arm in ((True, then), (False, otherwise)):
            self._known = dict(known)
            with context.nested(Guard(condition, holds)) as block:
                values.append(arm())
            blocks.append(block)
        self._known = known
        values = unified(values, dtype, in_index)
        if not any(blocks):
            return build.select(condition, *values)
        chosen = context.temporary("chosen", values[0].dtype)
        first, second = ((*block, ir.Store(chosen, (), value)) for block, value in zip(blocks, values, strict=True))
        context.emit(ir.If(condition, first, second, span=context.span))
        return ir.Load(chosen)

    def _call(self, call: tir.Call, in_index: bool) -> ir.Expr:
        context, name, args = self._context, call.name, list(call.args)
        if name in ("call_extern", "call_pure_extern") and (intrinsic := as_intrinsic(call)) is not None:
            return self._call(intrinsic, in_index)
        if name in EFFECTS:
            return self._result(call)
        if not args or any(isinstance(arg, Buffer) for arg in args):
            raise context.error(f"`{call.op.name}` is not a function of these arguments", _EXTERNAL, call.span)
        if call.op.name == "hybrid.check":
            error, message, remedy = (text.value for text in args[:3])
            values = [self.value(arg, in_index) for arg in args[3:]]
            value, *bounds = unified(values, element_of(call.dtype), in_index)
            return ir.Check(value, tuple(bounds), self.fault(error, message, remedy), span=call.span)
        if name in EXPANSIONS and call.op.name.startswith("tir."):
            try:
                inspect.signature(EXPANSIONS[name]).bind(*args)
            except TypeError:
                problem = f"`{name}` cannot take {len(args)} operands"
                raise context.error(problem, "Check the call.", call.span) from None
            return self.value(cast(EXPANSIONS[name](*args), call.dtype), in_index)
        operator = CALLS.get(call.op.name, name)
        if operator not in OPERATORS:
            raise context.error(f"the intrinsic `{call.op.name}` is not supported", _EXTERNAL, call.span)
        if OPERATORS[operator].rule not in (Rule.COMPARE, Rule.CLASSIFY, Rule.BIT_CAST):
            args = [cast(arg, call.dtype) for arg in args]
        return self._apply(operator, args, in_index, call)

    def fault(self, error: str, message: str, remedy: str) -> ir.Fault:
        kind = getattr(builtins, error, None)
        if not (isinstance(kind, type) and issubclass(kind, Exception)):
            raise self._context.error(f"{error} is not a built-in exception", "Name one, such as ValueError.")
        return ir.Fault(kind, message, remedy)

    def perform(self, call: tir.Call) -> None:
        """Makes a call whose result is not used."""
        if call.name in _ATOMIC:
            self._update(call, self._target(call))
        elif call.name in _CALLS_OUT:
            self._call_out(call)
        elif list(call.args) == ["global"]:
            problem = "a barrier can hold the threads of one block, not those of the whole grid"
            raise self._context.error(problem, "End the launch with `new_scope`, and begin another.", call.span)
        else:
            self._context.emit(ir.Barrier(span=call.span))

    def _result(self, call: tir.Call) -> ir.Expr:
        context = self._context
        if call.name in _ATOMIC:
            element = self._target(call)
            old = context.spill(element, "old")
            self._update(call, element)
            return old
        if call.name not in _CALLS_OUT:
            raise context.error(f"`{call.name}` has no value", "Emit it as a statement.", call.span)
        returned = context.temporary("returned", element_of(call.dtype, call.span), (build.ONE,))
        self._call_out(call, ir.Window(returned, (build.ZERO,), (), "result"))
        return ir.Load(returned, (build.ZERO,))

    def _target(self, call: tir.Call) -> ir.Load:
        if len(call.args) != 2 or (element := self._addressed(call.args[0])) is None:
            problem = f"`{call.name}` takes the address of an element, and a value"
            raise self._context.error(problem, "Give `address_of(p[i])` first.", call.span)
        return element

    def _update(self, call: tir.Call, element: ir.Load) -> None:
        """No schedule lets two threads race on an element, so a plain update is atomic."""
        operand = self.value(cast(call.args[1], element.dtype))
        new = apply(self._context, _ATOMIC[call.name], [element, operand], element.dtype, False, call.span)
        self._context.emit(ir.Store(element.buffer, element.indices, converted(new, element.dtype), span=call.span))

    def _addressed(self, arg: object) -> ir.Load | None:
        match arg:
            case tir.Call(name="address_of" | "tvm_address_of", args=[Load() | BufferLoad() as load]):
                return self.pointers.load(load)
            case tir.Call(name="tvm_access_ptr", args=[_, tir.Var() as pointer, offset, _, _]):
                memory = self.pointers.memory(pointer, arg.span)
                return ir.Load(memory.buffer, memory.element_at(self.index(offset), self._context, arg.span))
        return None

    def _call_out(self, call: tir.Call, *result: ir.Window) -> None:
        if not (call.args and isinstance(call.args[0], tir.StringImm)):
            raise self._context.error("a call needs the name of its function", "Give it first, as a string.", call.span)
        arguments = (*map(self._argument, call.args[1:]), *result)
        self._context.emit(ir.Call(call.args[0].value, arguments, span=call.span))

    def _argument(self, arg: Any) -> ir.Expr:
        match arg:
            case tir.StringImm():
                return ir.Text(arg.value)
            case Buffer():
                memory = self.pointers.memory(arg)
                if self.pointers.layout(arg).shape != memory.layout.shape:
                    problem = f"`{arg.name}` gives the memory of `{memory.name}` another shape"
                    raise self._context.error(problem, f"Pass `{memory.name}` itself, and reshape it in the function.")
                return self._in_memory(memory.window("array", self._context))
            case tir.Call(op=tir.Op(name="hybrid.window"), args=[buffer, passed_as, writable, *extents]):
                memory, numbers = self.pointers.memory(buffer), tuple(map(self.index, extents))
                rank = len(memory.layout.shape)
                return memory.box(numbers[:rank], numbers[rank:], passed_as.value, bool(writable), self._context)
            case tir.PrimExpr() if arg.dtype == HANDLE:
                return self._in_memory(self._address(arg))
            case tir.PrimExpr():
                return self.value(arg)
        problem = f"a {type(arg).__name__} cannot be passed to an external function"
        raise self._context.error(problem, "Pass Buffers, addresses, numbers and strings.")

    def _address(self, arg: tir.PrimExpr) -> ir.Window:
        context, writable = self._context, True
        match arg:
            case tir.Var():
                owner: Buffer | tir.Var = arg
            case tir.Call(name="tvm_access_ptr", args=[_, tir.Var() as owner, _, _, tir.IntImm() as mask]):
                writable = bool(mask.value & Buffer.WRITE)
            case tir.Call(args=[Load(buffer_var=owner) | BufferLoad(buffer=owner)]):
                pass
            case _:
                raise context.error(f"`{arg!r}` is not an address in a buffer", "Use `access_ptr` or `address_of`.")
        memory = self.pointers.memory(owner)
        memory.require_declared_layout(context)
        is_first = isinstance(arg, tir.Call) and len(arg.args) > 2 and self.index(arg.args[2]) == memory.layout.offset
        element = None if is_first else self._addressed(arg)
        if element is None:
            return memory.window("address", context, writable)
        return ir.Window(element.buffer, element.indices, (), "address", writable, span=context.span)

    def _in_memory(self, window: ir.Window) -> ir.Window:
        if not window.buffer.shape and window.buffer in self.pointers.allocated.values():
            problem = f"`{window.buffer.name}` has rank 0, so it has no address to pass"
            raise self._context.error(problem, "Give it the shape (1,).")
        return window
