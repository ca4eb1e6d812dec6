"""Translates the calls that do something: external calls, atomic updates and barriers."""

from collections.abc import Callable
from typing import Any

from hybrid.frontends.tir import expr as tir
from hybrid.frontends.tir.buffer import Buffer, BufferLoad, Load
from hybrid.frontends.tir.context import Context
from hybrid.frontends.tir.datatypes import HANDLE, element_of
from hybrid.frontends.tir.expr import cast
from hybrid.frontends.tir.operations import apply, converted
from hybrid.frontends.tir.pointers import Pointers
from hybrid.ir import build
from hybrid.ir import nodes as ir

_EXTERNAL = ("tvm_call_packed", "call_packed", "call_extern", "call_pure_extern")
_ATOMIC = {"atomic_add": "add", "atomic_min": "min", "atomic_max": "max"}
EFFECTS = (*_EXTERNAL, *_ATOMIC, "tvm_storage_sync")

_Translate = Callable[[tir.PrimExpr], ir.Expr]


class Effects:
    def __init__(self, context: Context, pointers: Pointers, value: _Translate, index: _Translate) -> None:
        self._context, self._pointers, self._value, self._index = context, pointers, value, index

    def perform(self, call: tir.Call) -> None:
        """Makes a call whose result is not used."""
        if call.name in _ATOMIC:
            self._update(call, self._target(call))
        elif call.name in _EXTERNAL:
            self._call(call)
        elif list(call.args) == ["global"]:
            problem = "a barrier can hold the threads of one block, not those of the whole grid"
            raise self._context.error(problem, "End the launch with `new_scope`, and begin another.", call.span)
        else:
            self._context.emit(ir.Barrier(span=call.span))

    def result(self, call: tir.Call) -> ir.Expr:
        context = self._context
        if call.name in _ATOMIC:
            element = self._target(call)
            old = context.spill(element, "old")
            self._update(call, element)
            return old
        if call.name not in _EXTERNAL:
            raise context.error(f"`{call.name}` has no value", "Emit it as a statement.", call.span)
        returned = context.temporary("returned", element_of(call.dtype, call.span), (build.ONE,))
        self._call(call, ir.Window(returned, (build.ZERO,), (), "result"))
        return ir.Load(returned, (build.ZERO,))

    def _target(self, call: tir.Call) -> ir.Load:
        if len(call.args) != 2 or (element := self._addressed(call.args[0])) is None:
            problem = f"`{call.name}` takes the address of an element, and a value"
            raise self._context.error(problem, "Give `address_of(p[i])` first.", call.span)
        return element

    def _update(self, call: tir.Call, element: ir.Load) -> None:
        """No schedule lets two threads race on an element, so a plain update is atomic."""
        operand = self._value(cast(call.args[1], element.dtype))
        new = apply(self._context, _ATOMIC[call.name], [element, operand], element.dtype, False, call.span)
        self._context.emit(ir.Store(element.buffer, element.indices, converted(new, element.dtype), span=call.span))

    def _addressed(self, arg: object) -> ir.Load | None:
        match arg:
            case tir.Call(name="address_of" | "tvm_address_of", args=[Load() | BufferLoad() as load]):
                return self._pointers.load(load)
            case tir.Call(name="tvm_access_ptr", args=[_, tir.Var() as pointer, offset, _, _]):
                memory = self._pointers.memory(pointer, arg.span)
                return ir.Load(memory.buffer, memory.element_at(self._index(offset), self._context, arg.span))
        return None

    def _call(self, call: tir.Call, *result: ir.Window) -> None:
        if not (call.args and isinstance(call.args[0], tir.StringImm)):
            raise self._context.error("a call needs the name of its function", "Give it first, as a string.", call.span)
        arguments = (*map(self._argument, call.args[1:]), *result)
        self._context.emit(ir.Call(call.args[0].value, arguments, span=call.span))

    def _argument(self, arg: Any) -> ir.Expr:
        match arg:
            case tir.StringImm():
                return ir.Text(arg.value)
            case Buffer():
                memory = self._pointers.memory(arg)
                if self._pointers.layout(arg).shape != memory.layout.shape:
                    problem = f"`{arg.name}` gives the memory of `{memory.name}` another shape"
                    raise self._context.error(problem, f"Pass `{memory.name}` itself, and reshape it in the function.")
                return self._in_memory(memory.window("array", self._context))
            case tir.Call(op=tir.Op(name="hybrid.window"), args=[buffer, passed_as, writable, *extents]):
                memory, numbers = self._pointers.memory(buffer), tuple(map(self._index, extents))
                rank = len(memory.layout.shape)
                return memory.box(numbers[:rank], numbers[rank:], passed_as.value, bool(writable), self._context)
            case tir.PrimExpr() if arg.dtype == HANDLE:
                return self._in_memory(self._address(arg))
            case tir.PrimExpr():
                return self._value(arg)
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
        memory = self._pointers.memory(owner)
        memory.require_declared_layout(context)
        is_first = isinstance(arg, tir.Call) and len(arg.args) > 2 and self._index(arg.args[2]) == memory.layout.offset
        element = None if is_first else self._addressed(arg)
        if element is None:
            return memory.window("address", context, writable)
        return ir.Window(element.buffer, element.indices, (), "address", writable, span=context.span)

    def _in_memory(self, window: ir.Window) -> ir.Window:
        if not window.buffer.shape and window.buffer in self._pointers.allocated.values():
            problem = f"`{window.buffer.name}` has rank 0, so it has no address to pass"
            raise self._context.error(problem, "Give it the shape (1,).")
        return window
