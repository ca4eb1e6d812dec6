"""Has numba turn generated source into LLVM IR. numba's private API is used here, in `numba_ir` and in `numba_calls`.

Generated code needs only typing and lowering, so numba's other passes are left out. The module is taken before numba
would optimise it and add it to its own JIT, which never frees anything and whose code cannot be loaded without numba.
The contexts are our own too. They know Python's scalars and tuples, and never load numba's NumPy and SciPy.
"""

from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import (
    callconv,
    codegen,
    compiler,
    cpu,
    funcdesc,
    imputils,
    lowering,
    targetconfig,
    typeinfer,
    typing,
)
from numba.core.compiler_lock import global_compiler_lock
from numba.core.typing import builtins as declarations
from numba.cpython import builtins, numbers, tupleobj  # noqa: F401 (they register themselves)

from hybrid.codegen.cpu.abi import PARAMETERS
from hybrid.codegen.cpu.llvm.intrinsics import CpuEmitter, define
from hybrid.codegen.function import Function, Intrinsic
from hybrid.codegen.llvm.emitter import I64
from hybrid.runtime.host import target
from hybrid.runtime.numba_calls import CalleeType, Emit, Lowering, builtin_type, infer_types
from hybrid.runtime.numba_ir import Callee, translate


class _Typing(typing.BaseContext):  # type: ignore[misc]
    def init(self) -> None:
        registry, wanted = typing.templates.builtin_registry, declarations.__name__
        for template in registry.functions:
            if template.__module__ == wanted:
                self.insert_function(template(self))
        templates: dict[object, list[Any]] = {}
        for value, kind in registry.globals:
            for template in getattr(kind, "templates", ()):
                if wanted in (template.__module__, template.__base__.__module__):
                    templates.setdefault(value, []).append(template)
        for value, found in templates.items():
            self.insert_global(value, types.Function(found))

    def refresh(self) -> None:
        """What other users of numba register is no concern of generated code."""

    def resolve_function_type(self, function: Any, args: tuple[Any, ...], keywords: Any) -> Any:
        if isinstance(function, CalleeType):
            return function.get_call_type(self, args, keywords)
        return super().resolve_function_type(function, args, keywords)

    def resolve_value_type(self, value: Any) -> Any:
        """numba's own would first import its typed lists."""
        return self._lookup_global(value) or super().resolve_value_type(value)


class _Target(cpu.CPUContext):  # type: ignore[misc]
    def refresh(self) -> None:
        """Nothing more is ever loaded."""

    def post_lowering(self, *_: Any) -> None:
        """It would link numba's memory manager."""


_TYPING = _Typing()
_TARGET = _Target(_TYPING)
_TARGET.install_registry(imputils.builtin_registry)
_TARGET.error_model = callconv.create_error_model("numpy", _TARGET)
_TARGET.enable_nrt = False


class _Library(codegen.JITCodeLibrary):  # type: ignore[misc]
    module: ir.Module

    def add_ir_module(self, module: ir.Module) -> None:
        self.module = module


class _Lower(Lowering, lowering.Lower):  # type: ignore[misc]
    pass


@cache
def _callee_type(callee: Callee) -> CalleeType:
    if not isinstance(callee, Intrinsic):
        return builtin_type(callee, _TARGET)

    def defined(operands: tuple[Any, ...]) -> tuple[Any, Emit]:
        result, emit = define(callee, operands)
        return result(*operands), lambda builder, args: emit(CpuEmitter(builder, target().features), *args)

    return CalleeType(f"{callee!r} for the CPU", defined)


def lower(function: Function, symbol: str) -> str:
    """An unoptimised module whose one public function is `symbol`, with the C calling convention."""
    arguments, translation = (types.int64,) * len(PARAMETERS), translate(function)
    with global_compiler_lock, targetconfig.ConfigStack().enter(compiler.Flags()):
        inferer = typeinfer.TypeInferer(_TYPING, translation.function, None)
        typed = infer_types(inferer, translation, arguments, _callee_type)
        described = funcdesc.PythonFunctionDescriptor.from_specialized_function(
            translation.function, *typed, _TARGET.mangler, inline=True, noalias=False, abi_tags=()
        )
        library = _Library(_TARGET.codegen(), symbol)
        with _TARGET.push_code_library(library):
            _Lower(_TARGET, library, described, translation.function).lower()
        module = library.module
        inner = module.get_global(described.llvm_func_name)
        inner.linkage = "internal"
        entry = ir.Function(module, ir.FunctionType(I64, [I64] * len(PARAMETERS)), symbol)
        entry.attributes.add("nounwind")
        builder = ir.IRBuilder(entry.append_basic_block())
        builder.ret(_TARGET.call_conv.call_function(builder, inner, types.int64, arguments, entry.args)[1])
        for variable in module.global_values:
            if isinstance(variable, ir.GlobalVariable):
                variable.linkage = "internal"
        return str(module)
