"""Runs the IR as written, one iteration at a time: the oracle for every pass, rewrite and back end.

It trusts nothing that compiled code relies on: an unchecked index that is out of range, a read of an element that was
never written, and an output element that is left unwritten are all reported as bugs.
"""

import ctypes
import math
from collections.abc import Callable, Mapping, Sequence
from operator import lt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybrid.errors import HybridError, InternalError, OutOfRoom, Span, describe, unless_ours
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64, Number
from hybrid.ir.operators import OPERATORS
from hybrid.ir.printer import show
from hybrid.ir.traversal import Access, operands

Functions = Mapping[str, Callable[..., Any]]


def fault_error(fault: ir.Fault, span: Span | None, value: int = 0, bound: int = 0) -> Exception:
    if fault.error is OutOfRoom:
        return OutOfRoom(fault.message, value)
    return fault.error(describe(fault.message.format(value, bound), unless_ours(span), fault.remedy))


def call_function(call: ir.Call, values: Sequence[Any], functions: Functions) -> None:
    """What a Call means, here and in compiled code. `values` has a view for each window."""
    function = functions.get(call.function)
    if function is None:
        remedy = f"Register it with `hybrid.register_func({call.function!r}, function)` before the kernel runs."
        raise HybridError(f"the kernel calls `{call.function}`, which is not registered", call.span, remedy)
    given, results = [], []
    for arg, value in zip(call.args, values, strict=True):
        if not isinstance(arg, ir.Window) or arg.passed_as == "array":
            given.append(value)
        elif arg.passed_as == "address":
            given.append(value.ctypes.data_as(ctypes.c_void_p))  # it holds on to the view
        else:
            results.append((value, arg.dtype))
    returned = function(*given)
    for element, dtype in results:
        number = returned.item() if isinstance(returned, np.generic) else returned
        if not isinstance(number, Number):
            problem = f"`{call.function}` returned {returned!r}, where the kernel uses a number"
            raise HybridError(problem, call.span, "Return a bool, an int or a float.")
        if dtype.is_integer and not (math.isfinite(number) and dtype.holds(int(number))):
            raise OverflowError(
                describe(f"`{call.function}` returned {number}, which does not fit in {dtype}", call.span, "")
            )
        element[...] = dtype.convert(number)


def evaluate(expr: ir.Expr, values: Mapping[str, Number]) -> Any:
    """The value of an expression that reads no buffer, such as an extent."""
    if isinstance(expr, ir.Const):
        return expr.value
    with np.errstate(all="ignore"):
        return _evaluator(expr)(_Interpreter(values)).item()


def interpret(
    program: ir.Program,
    inputs: Sequence[NDArray[Any]],
    values: Mapping[str, Number] | None = None,
    functions: Functions | None = None,
) -> list[NDArray[Any]]:
    """Run on `inputs`, with `values` for the scalars and sizes and `functions` for the calls, and give the outputs."""
    state = _Interpreter(values or {}, functions, np.geterr())
    for buffer, array in zip(program.inputs, inputs, strict=True):
        state.arrays[buffer.name], state.defined[buffer.name] = array, np.ones(array.shape, bool)
    with np.errstate(all="ignore"):
        state.run((*map(ir.Allocate, program.outputs), *program.body))
    for buffer in program.outputs:
        if not state.defined[buffer.name].all():
            raise InternalError(f"part of the output {buffer.name} was never written")
    return [state.arrays[buffer.name] for buffer in program.outputs]


class _Interpreter:
    def __init__(
        self, values: Mapping[str, Number], functions: Functions | None = None, callers_errors: Any = None
    ) -> None:
        self.values, self._functions = dict(values), functions or {}
        self._callers_errors: Any = callers_errors or {}
        self.arrays: dict[str, NDArray[Any]] = {}
        self.defined: dict[str, NDArray[np.bool_]] = {}

    def run(self, block: ir.Block) -> ir.Break | ir.Continue | None:
        """Gives the jump that left the block, if one did."""
        for stmt in block:
            match stmt:
                case ir.Store() | ir.Update():
                    result, element, name = self.value(stmt.value), self.element(stmt), stmt.buffer.name
                    if isinstance(stmt, ir.Update):
                        result = OPERATORS[stmt.op].function(self.read(stmt, element), result)
                    self.arrays[name][element], self.defined[name][element] = result, True
                case ir.Allocate(buffer):
                    shape = [int(self.value(extent)) for extent in buffer.shape]
                    self.arrays[buffer.name] = np.zeros(shape, buffer.dtype.numpy)
                    self.defined[buffer.name] = np.zeros(shape, bool)
                case ir.For(var, start, stop, body):
                    for loop_var in range(self.value(start), self.value(stop)):
                        self.values[var.name] = loop_var
                        if isinstance(self.run(body), ir.Break):
                            break
                case ir.While(condition, body):
                    while self.value(condition) and not isinstance(self.run(body), ir.Break):
                        pass
                case ir.If(condition, then, otherwise):
                    if jump := self.run(then if self.value(condition) else otherwise):
                        return jump
                case ir.Assert(condition, fault):
                    if not self.value(condition):
                        raise fault_error(fault, stmt.span)
                case ir.Break() | ir.Continue():
                    return stmt
                case ir.Call(_, args):
                    values = [self._argument(arg) for arg in args]
                    with np.errstate(**self._callers_errors):
                        call_function(stmt, values, self._functions)
                case ir.Barrier():
                    raise InternalError("a barrier cannot be interpreted until its loops are split", stmt.span)
        return None

    def value(self, expr: ir.Expr) -> Any:
        return _evaluator(expr)(self)

    def _argument(self, arg: ir.Expr) -> Any:
        if isinstance(arg, ir.Text):
            return arg.value
        return self._view(arg) if isinstance(arg, ir.Window) else self.value(arg).item()

    def _view(self, window: ir.Window) -> NDArray[Any]:
        array, defined = self.arrays[window.buffer.name], self.defined[window.buffer.name]
        starts, shape = ([int(self.value(each)) for each in part] for part in (window.indices, window.shape))
        extents = [1] * (array.ndim - len(shape)) + shape
        inside = all(0 <= at <= at + n <= whole for at, n, whole in zip(starts, extents, array.shape, strict=True))
        if array.size and not inside:
            raise InternalError(f"`{show(window)}` is out of range at {tuple(starts)}", window.span)
        box: Any = (*(slice(at, at + n) for at, n in zip(starts, extents, strict=True)), ...)
        if window.writable:
            defined[... if window.passed_as == "address" else box] = True
        view = array[box].reshape(shape) if array.size else np.empty(shape, array.dtype)
        view.flags.writeable &= window.writable
        return view

    def element(self, access: Access) -> tuple[int, ...]:
        element = tuple([int(index(self)) for index in _index_evaluators(access)])
        if element and (min(element) < 0 or not all(map(lt, element, self.arrays[access.buffer.name].shape))):
            raise InternalError(f"the unchecked index {element} is out of range in `{show(access)}`", access.span)
        return element

    def read(self, access: Access, element: tuple[int, ...]) -> Any:
        if not self.defined[access.buffer.name][element]:
            raise InternalError(f"`{show(access)}` reads the unwritten element {element}", access.span)
        return self.arrays[access.buffer.name][element]


_Evaluator = Callable[[_Interpreter], Any]


@ir.remembered
def _index_evaluators(access: Access) -> list[_Evaluator]:
    return [_evaluator(index) for index in access.indices]


@ir.remembered
def _evaluator(expr: ir.Expr) -> _Evaluator:
    """A closure, so that a node is taken apart once and not in every iteration."""
    parts, scalar = [_evaluator(operand) for operand in operands(expr)], expr.dtype.numpy.type
    match expr, parts:
        case ir.Const(value), _:
            constant = scalar(value)
            return lambda _: constant
        case ir.Var(name), _:
            return lambda state: scalar(state.values[name])
        case ir.Load() as load, _:
            return lambda state: state.read(load, state.element(load))
        case ir.Op(name), [first, second]:
            binary = OPERATORS[name].function
            return lambda state: binary(first(state), second(state))
        case ir.Op(name), _:
            function = OPERATORS[name].function
            return lambda state: function(*[part(state) for part in parts])
        case ir.Cast(_, dtype), [source]:
            return lambda state: dtype.convert(source(state))
        case ir.Select(), [condition, then, otherwise]:
            return lambda state: then(state) if condition(state) else otherwise(state)
        case ir.Check() as check, _:
            return lambda state: _checked(check, *[part(state) for part in parts])
    raise InternalError(f"`{show(expr)}` has no value", expr.span)


def _checked(check: ir.Check, value: Any, *limits: Any) -> Any:
    if not (limits[0] <= value < limits[1] if limits else value):
        raise fault_error(check.fault, check.span, *(int(INT64.convert(each)) for each in (value, *limits[1:])))
    return value
