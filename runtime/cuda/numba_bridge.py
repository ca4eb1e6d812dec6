"""Has numba.cuda turn a kernel's source into PTX. Every use of numba.cuda is here.

int64, float64 and bool have numba's own types. Every other value has a type that numba can do no arithmetic on, so
none of its promotion rules can apply.
"""

import ast
import inspect
import warnings
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir

from hybrid.codegen.cuda.abi import Kernel
from hybrid.codegen.cuda.nvvm.emitter import Builder, GpuEmitter
from hybrid.codegen.cuda.nvvm.intrinsics import Type, define
from hybrid.codegen.function import Intrinsic
from hybrid.codegen.llvm.emitter import llvm_type
from hybrid.ir.dtypes import BOOL, FLOAT64, INT64, DType
from hybrid.ir.nodes import Buffer

# numba-cuda predates NumPy 2.5: it looks for a function that is gone, and spells a timedelta in a deprecated way.
vars(np).setdefault("row_stack", np.vstack)
with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    from numba import cuda
    from numba.cuda import cgutils, types
    from numba.cuda.extending import intrinsic, models, register_model

CAN_COMPILE = cuda.compile_ptx is not None  # not if numba was first imported under the simulator's setting
_NATIVE = {BOOL: types.boolean, INT64: types.int64, FLOAT64: types.float64}


class OpaqueType(types.Type):  # type: ignore[misc]
    def __init__(self, ours: Type) -> None:
        self.ours = ours
        super().__init__(f"hybrid {ours}")


@register_model(OpaqueType)  # type: ignore[untyped-decorator]
def _model(manager: Any, type_: OpaqueType) -> Any:
    ours = type_.ours
    return models.PrimitiveModel(manager, type_, llvm_type(ours) if isinstance(ours, DType) else ours.type)


def _theirs(ours: Type | tuple[DType, ...] | None) -> Any:
    if isinstance(ours, tuple):
        return types.UniTuple(_theirs(ours[0]), len(ours))
    if ours is None:
        return types.none
    return _NATIVE[ours] if isinstance(ours, DType) and ours in _NATIVE else OpaqueType(ours)


@cache
def _numba_intrinsic(wanted: Intrinsic, arity: int) -> Any:
    def typer(_: Any, *given: Any) -> tuple[Any, Any]:
        operands = [types.unliteral(operand) for operand in given]
        result, emit = define(wanted, [t.ours if isinstance(t, OpaqueType) else DType.of(t.name) for t in operands])

        def lower(context: Any, outer: ir.IRBuilder, _: Any, args: list[ir.Value]) -> ir.Value:
            builder = Builder(outer.block)
            value = emit(GpuEmitter(builder, frozenset()), *args)
            outer.position_at_end(builder.block)
            if isinstance(value, list):
                return cgutils.pack_array(outer, value)
            return context.get_dummy_value() if result is None else value

        return _theirs(result)(*operands), lower

    # numba would gather `*given` into a tuple, so it is shown a fixed list of parameters.
    names = ["context", *(f"argument{number}" for number in range(arity))]
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    typer.__dict__["__signature__"] = inspect.Signature(parameters)
    return intrinsic(typer)


def ptx(kernel: Kernel, capability: tuple[int, int]) -> str:
    function, tree = kernel.function, ast.parse(kernel.function.source)
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    arities = {call.func.id: len(call.args) for call in calls if isinstance(call.func, ast.Name)}
    called = ((name, wanted) for name, wanted in function.intrinsics.items() if name in arities)
    namespace = {name: _numba_intrinsic(wanted, arities[name]) for name, wanted in called} | {"__name__": "hybrid"}
    exec(compile(tree, "<hybrid>", "exec"), namespace)
    signature = tuple(_theirs(INT64 if isinstance(given, Buffer) else given.dtype) for given in kernel.parameters)
    text, _ = cuda.compile_ptx(namespace[function.name], signature, cc=capability, launch_bounds=kernel.threads)
    return str(text)
