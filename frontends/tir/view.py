"""The loop IR as TVM's trees. Translating a view gives a program with the same answer and the same faults.

Checks that translation puts back are not shown. Other checks, and the operators that TVM lacks, are Calls.
"""

from collections.abc import Sequence

from hybrid.frontends.checks import ZERO_DIVISOR, index_fault
from hybrid.frontends.tir import expr as tir
from hybrid.frontends.tir import intrinsics
from hybrid.frontends.tir import stmt as st
from hybrid.frontends.tir.buffer import Buffer, BufferLoad, BufferStore
from hybrid.frontends.tir.context import Lowered
from hybrid.frontends.tir.expr import cast, promoted
from hybrid.frontends.tir.node import Stmt
from hybrid.frontends.tir.operations import CALLS
from hybrid.frontends.tir.stmt import HINTS
from hybrid.ir import build, linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import BOOL, INT64, DType
from hybrid.ir.traversal import may_fault, touched

_NODES = {name: node for node, (name, _) in tir.BINARY.items() if name not in ("and", "or")} | {"div": tir.Div}
_CALLS = {name: call for call, name in CALLS.items()}
_KINDS = {hint: kind for kind, hint in HINTS.items()}


def view(lowered: Lowered) -> st.PrimFunc:
    program = lowered.program
    body = Viewer(lowered).block(program.body)
    return st.PrimFunc(lowered.params, body, attrs={"global_symbol": program.name}, span=program.span)


class Viewer:
    def __init__(self, lowered: Lowered) -> None:
        self._variables = {made.name: var for var, made in lowered.variables.items()}
        self._variables |= {name: var for var, name in lowered.loops.items()}
        self._buffers: dict[str, Buffer] = {}
        for param in lowered.params:
            if isinstance(param, Buffer):
                made = lowered.buffers[param]
                is_plain = param.dtype == str(made.dtype)
                self._buffers[made.name] = param if is_plain else self._buffer(made, param.data)

    def _buffer(self, buffer: ir.Buffer, data: tir.Var | None = None) -> Buffer:
        return Buffer(self._indices(buffer.shape), buffer.dtype, buffer.name, data, scope=buffer.scope)

    def block(self, block: ir.Block) -> Stmt:
        stretches: list[list[Stmt]] = [[]]
        allocated = []
        for stmt in block:
            if isinstance(stmt, ir.Allocate):
                allocated.append(self._buffer(stmt.buffer).replace(span=stmt.span))
                self._buffers[stmt.buffer.name] = allocated[-1]
                stretches.append([])
            else:
                stretches[-1].append(self._stmt(stmt).replace(span=stmt.span))
        for buffer in reversed(allocated):
            covered = st.stmt_seq(*stretches.pop())
            stretches[-1].append(st.Allocate.of(buffer, covered, zeroed=False))
        return st.stmt_seq(*stretches[0])

    def _stmt(self, stmt: ir.Stmt) -> Stmt:
        match stmt:
            case ir.Store(buffer, _, value):
                shown = self.expr(value)
                if isinstance(shown, tir.Cast) and shown.dtype == shown.value.dtype == "int32":
                    shown = shown.value  # storing an induction variable narrows it anyway
                return BufferStore(self._buffers[buffer.name], shown, self._element(stmt))
            case ir.Update(buffer, indices, value, op):
                folded = ir.Op(op, (ir.Load(buffer, indices), value), buffer.dtype)
                return self._stmt(ir.Store(buffer, indices, folded))
            case ir.For():
                return self._loop(stmt)
            case ir.While(condition, body):
                return st.While(self.expr(condition), self.block(body))
            case ir.If(condition, then, otherwise):
                test, first = self.expr(condition), self.block(then)
                return st.IfThenElse(test, first, self.block(otherwise) if otherwise else None)
            case ir.Assert(condition, fault):
                message, error = fault.message.format(0, 0), fault.error.__name__
                return st.AssertStmt(self.expr(condition), message, st.Evaluate(0), error=error, remedy=fault.remedy)
            case ir.Call(function, args):
                return st.Evaluate(intrinsics.call_packed(function, *map(self._argument, args)).replace(span=stmt.span))
            case ir.Barrier():
                return st.Evaluate(tir.Call("int32", "tvm_storage_sync", ["shared"], stmt.span))
        return st.Break() if isinstance(stmt, ir.Break) else st.Continue()

    def _loop(self, loop: ir.For) -> st.For:
        var = self._variables.get(loop.name)
        if var is None or var.dtype not in ("int32", "int64"):
            var = self._variables[loop.name] = tir.Var(loop.name)
        start = self._index(loop.start)
        extent = tir.Sub(self._index(loop.stop), start) if touched(loop.start) else self._index(linear.extent(loop))
        kind = _KINDS.get(loop.hint, st.ForKind.SERIAL)
        binding = tir.IterVar(None, var, tir.IterVar.ThreadIndex, loop.thread) if loop.thread else None
        annotations: dict[str, object] = {"hint": loop.hint} if loop.thread or loop.hint != HINTS[kind] else {}
        annotations |= {"fixed": True} if loop.fixed else {}
        return st.For(var, start, extent, kind, self.block(loop.body), binding, annotations)

    def _argument(self, arg: ir.Expr) -> object:
        if not isinstance(arg, ir.Window):
            return self.expr(arg)
        buffer = self._buffers[arg.buffer.name]
        if arg.writable and arg.shape == arg.buffer.shape and set(arg.indices) <= {build.ZERO}:
            if arg.passed_as == "array":
                return buffer
            if arg.passed_as == "address" and arg.buffer.strides is None:
                return buffer.data
        numbers = [*self._element(arg), *self._indices(arg.shape)]
        return tir.Call(None, "hybrid.window", [buffer, arg.passed_as, arg.writable, *numbers], arg.span)

    def _element(self, access: ir.Load | ir.Store | ir.Window) -> list[tir.PrimExpr]:
        name, indices = self._buffers[access.buffer.name].name, []
        for axis, (index, extent) in enumerate(zip(access.indices, access.buffer.shape, strict=True)):
            faults = index_fault(name, axis), index_fault(access.buffer.name, axis)
            is_usual = isinstance(index, ir.Check) and index.bounds == (build.ZERO, extent) and index.fault in faults
            indices.append(index.value if isinstance(index, ir.Check) and is_usual else index)
        return self._indices(indices)

    def _indices(self, indices: Sequence[ir.Expr]) -> list[tir.PrimExpr]:
        return [self._index(index) for index in indices]

    def _index(self, index: ir.Expr) -> tir.PrimExpr:
        is_loaded = isinstance(index, ir.Cast) and isinstance(index.value, ir.Load) and index.value.dtype.is_integer
        return self.expr(index.value if isinstance(index, ir.Cast) and is_loaded else index)

    def expr(self, expr: ir.Expr) -> tir.PrimExpr:
        match expr:
            case ir.Const(value, dtype):
                return tir.const(value, "int32" if dtype is INT64 and DType.INT32.holds(value) else dtype)
            case ir.Var(name, dtype):
                var = self._variables[name]
                is_induction_var = dtype is INT64 and var.dtype == "int32"
                return var if is_induction_var or (var.dtype == str(dtype) != "int32") else tir.Cast(dtype, var)
            case ir.Cast(ir.Var(name, DType.INT32), DType.INT64):
                return self._variables[name]
            case ir.Cast(value, dtype):
                return tir.Cast(dtype, self.expr(value))
            case ir.Load(buffer):
                return BufferLoad(self._buffers[buffer.name], self._element(expr)).replace(span=expr.span)
            case ir.Select(condition, then, otherwise):
                first, second = self._operands((then, otherwise))
                return tir.Select(self.expr(condition), first, second)
            case ir.Check(value, bounds, fault):
                checked, *limits = self._operands((value, *bounds))
                call = intrinsics.checked(checked, tuple(limits), fault.error, fault.message, fault.remedy)
                return call.replace(span=expr.span)
            case ir.Op():
                return self._operator(expr).replace(span=expr.span)
        assert isinstance(expr, ir.Text)
        return tir.StringImm(expr.value)

    def _operands(self, operands: Sequence[ir.Expr]) -> list[tir.PrimExpr]:
        shown = promoted(*map(self.expr, operands))
        if operands[0].dtype is DType.INT32 and all(isinstance(operand, ir.Const) for operand in operands):
            shown[0] = tir.Cast("int32", shown[0])  # on their own, constants are taken for 64-bit indices
        return shown

    def _operator(self, op: ir.Op) -> tir.PrimExpr:
        name, operands = op.name, list(op.args)
        last = operands[-1]
        if name in ("floordiv", "mod") and isinstance(last, ir.Check) and last.fault == ZERO_DIVISOR:
            operands[-1] = last.value
        args = self._operands(operands)
        if name in _NODES:
            return _NODES[name](args[0], args[1])
        if op.dtype is BOOL and name in ("and", "or") and not may_fault(last) and not touched(last):
            return (tir.And if name == "and" else tir.Or)(args[0], args[1])
        if op.dtype is BOOL and name == "invert":
            return tir.Not(args[0])
        if name == "neg":
            return tir.Mul(args[0], cast(tir.const(-1), args[0].dtype))
        if name == "popcount" and op.dtype is INT64:
            args = [cast(args[0], INT64)]
        dtype = args[0].dtype if op.dtype is last.dtype else op.dtype
        return tir.Call(dtype, _CALLS.get(name, f"hybrid.{name}"), args)
