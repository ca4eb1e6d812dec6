"""Has numba.cuda turn a kernel's source into PTX. Every use of numba.cuda is here.

As on the CPU, the source needs only typing and lowering. That takes private API, so the version is pinned.

int64, float64 and bool have numba's own types. Every other value has a type that numba can do no arithmetic on, so
none of its promotion rules can apply.
"""

import warnings
from functools import cache, partial
from typing import Any

import numpy as np
from llvmlite import ir

from hybrid.codegen.cuda.abi import Kernel
from hybrid.codegen.cuda.nvvm.emitter import Builder, GpuEmitter
from hybrid.codegen.cuda.nvvm.intrinsics import Type, define
from hybrid.codegen.function import Intrinsic
from hybrid.codegen.llvm.emitter import llvm_type
from hybrid.ir.dtypes import BOOL, FLOAT64, INT64, DType
from hybrid.ir.generations import Capability, generation_of
from hybrid.ir.nodes import Buffer
from hybrid.runtime.numba_calls import CalleeType, Emit, Lowering, builtin_type, infer_types
from hybrid.runtime.numba_ir import Callee, translate

# numba-cuda predates NumPy 2.5: it looks for a function that is gone, and spells a timedelta in a deprecated way.
vars(np).setdefault("row_stack", np.vstack)
with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    from numba import cuda
    from numba.cuda import cgutils, types
    from numba.cuda.extending import models, register_model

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
def _callee_type(capability: Capability, callee: Callee) -> CalleeType:
    if not isinstance(callee, Intrinsic):
        return builtin_type(callee, _target())

    def defined(operands: tuple[Any, ...]) -> tuple[Any, Emit]:
        result, emit = define(callee, [t.ours if isinstance(t, OpaqueType) else DType.of(t.name) for t in operands])

        def lower(outer: ir.IRBuilder, args: list[ir.Value]) -> ir.Value:
            builder = Builder(outer.block)
            value = emit(GpuEmitter(builder, frozenset(), generation_of(capability)), *args)
            outer.position_at_end(builder.block)
            return cgutils.pack_array(outer, value) if isinstance(value, list) else value

        return _theirs(result)(*operands), lower

    return CalleeType(f"{callee!r} for a GPU of {capability}", defined)


@cache
def _target() -> Any:
    from numba.cuda.core import callconv
    from numba.cuda.descriptor import cuda_target

    shared = cuda_target.target_context
    cuda_target.typing_context.refresh()
    shared.refresh()
    return shared.subtarget(error_model=callconv.create_error_model("numpy", callconv.CUDACallConv(shared)))


def load_libraries() -> None:
    """It raises RuntimeError if numba.cuda cannot find NVRTC or libdevice."""
    if CAN_COMPILE:
        from numba.cuda.cudadrv import nvvm

        nvvm.LibDevice()


def _forbid_unrolling(function: ir.Function) -> None:
    """LLVM looks for a loop's hints on its back edge, and ignores them on any other branch."""
    hint = function.module.add_metadata(["llvm.loop.unroll.disable"])
    loop = function.module.add_metadata([hint])
    loop.operands = (loop, hint)  # it has to name itself first
    for block in function.blocks:
        if block.terminator.opname == "br":
            block.terminator.set_metadata("llvm.loop", loop)


def ptx(kernel: Kernel, capability: Capability, may_unroll: bool) -> str:
    from numba.cuda import compiler, lowering  # the simulator's stand-in has none of these
    from numba.cuda.core import callconv, funcdesc, targetconfig, typeinfer
    from numba.cuda.cudadrv import nvvm

    function, translation = kernel.function, translate(kernel.function)
    arguments = [_theirs(INT64 if isinstance(given, Buffer) else given.dtype) for given in kernel.parameters]
    flags = compiler.CUDAFlags()
    flags.compute_capability = capability
    with compiler.global_compiler_lock, cuda.utils.numba_target_override(), targetconfig.ConfigStack().enter(flags):
        target = _target()
        inferer = typeinfer.TypeInferer(target.typing_context, translation.function, None)
        typed = infer_types(inferer, translation, arguments, partial(_callee_type, capability))
        convention = callconv.CUDACallConv(target)
        described = funcdesc.PythonFunctionDescriptor.from_specialized_function(
            translation.function, *typed, convention.mangler, False, False, (), call_conv=convention, abi_info={}
        )
        library = target.codegen().create_library(function.name, nvvm_options={"fastmath": False, "opt": 3})
        with target.push_code_library(library):
            type("Lower", (Lowering, lowering.Lower), {})(target, library, described, translation.function).lower()
        library.finalize()
        entry = library.get_function(described.llvm_func_name)
        if not may_unroll:
            _forbid_unrolling(entry)
        compiler.kernel_fixup(entry, debug=False)
        nvvm.set_launch_bounds(entry, kernel.threads)
        return str(library.get_asm_str(cc=capability))
