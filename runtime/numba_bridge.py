"""Has numba turn generated source into LLVM IR. Every use of numba's private API is here.

Generated code needs only typing and lowering, so numba's other passes are left out. The module is taken before numba
would optimise it and add it to its own JIT, which never frees anything and whose code cannot be loaded without numba.
The contexts are our own too. They know Python's scalars, `range` and tuples, and never load numba's NumPy and SciPy.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import codegen, compiler, cpu, imputils, interpreter, lowering, transforms, typed_passes, typing
from numba.core import ir as numba_ir
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import FunctionPass, PassManager, register_pass
from numba.core.typing import builtins as declarations
from numba.cpython import builtins, iterators, numbers, rangeobj, tupleobj  # noqa: F401 (they register themselves)
from numba.extending import models, register_model

from hybrid.codegen.cpu.abi import PARAMETERS
from hybrid.codegen.cpu.llvm.intrinsics import CpuEmitter, define
from hybrid.codegen.function import Function, Intrinsic
from hybrid.codegen.llvm.emitter import I64
from hybrid.runtime.host import target


class _IntrinsicType(types.Callable, types.Dummy):  # type: ignore[misc]
    def __init__(self, wanted: Intrinsic) -> None:
        self.wanted = wanted
        super().__init__(repr(wanted))  # numba tells types apart by their names

    def get_call_type(self, context: Any, args: tuple[Any, ...], _: Any) -> Any:
        operands = tuple(map(types.unliteral, args))
        return define(self.wanted, operands)[0](*operands)

    def get_call_signatures(self) -> tuple[list[Any], bool]:
        return [], True

    def get_impl_key(self, _: Any) -> Any:
        return self


register_model(_IntrinsicType)(models.OpaqueModel)


class _Builtin(types.Function):  # type: ignore[misc]
    """One of Python's operators or functions. numba would rank its signatures anew at every use."""

    def __init__(self, templates: list[Any]) -> None:
        super().__init__(templates)
        self._signatures: dict[tuple[Any, ...], Any] = {}

    def get_call_type(self, context: Any, args: tuple[Any, ...], keywords: Any) -> Any:
        if (operands := tuple(map(types.unliteral, args))) not in self._signatures:
            self._signatures[operands] = super().get_call_type(context, operands, keywords)
        return self._signatures[operands]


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
            self.insert_global(value, _Builtin(found))

    def refresh(self) -> None:
        """What other users of numba register is no concern of generated code."""

    def resolve_function_type(self, function: Any, args: tuple[Any, ...], keywords: Any) -> Any:
        if isinstance(known := self._lookup_global(function) or function, _IntrinsicType | _Builtin):
            return known.get_call_type(self, args, keywords)
        return super().resolve_function_type(function, args, keywords)

    def resolve_value_type(self, value: Any) -> Any:
        if isinstance(value, _IntrinsicType):
            return value
        return self._lookup_global(value) or super().resolve_value_type(value)


class _Target(cpu.CPUContext):  # type: ignore[misc]
    def refresh(self) -> None:
        """Nothing more is ever loaded."""

    def post_lowering(self, *_: Any) -> None:
        """It would link numba's memory manager."""

    def get_function(self, function: Any, signature: Any, _firstcall: bool = True) -> Callable[..., Any]:
        if not isinstance(function, _IntrinsicType):
            return super().get_function(function, signature, _firstcall)  # type: ignore[no-any-return]
        emit = define(function.wanted, signature.args)[1]

        def lower(builder: ir.IRBuilder, args: list[ir.Value], _: object = None) -> ir.Value:
            value = emit(CpuEmitter(builder, target().features), *args)
            return self.get_dummy_value() if signature.return_type is types.none else value

        return lower


_TYPING = _Typing()
_TARGET = _Target(_TYPING)
_TARGET.install_registry(imputils.builtin_registry)


class _Library(codegen.JITCodeLibrary):  # type: ignore[misc]
    module: ir.Module

    def add_ir_module(self, module: ir.Module) -> None:
        self.module = module


class _Interpreter(interpreter.Interpreter):  # type: ignore[misc]
    def post_process(self, _: Any, function: Any) -> Any:
        """Its peepholes are for lists, dicts and `with`, of which generated code has none."""
        return function


@register_pass(mutates_CFG=True, analysis_only=False)
class _Translation(FunctionPass):  # type: ignore[misc]
    """Bytecode to numba's IR, without the liveness analysis, which is quadratic and serves reference counts."""

    _name = "hybrid_translation"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        function = _Interpreter(state.func_id).interpret(state.bc)
        function.blocks, function.generator_info = transforms.canonicalize_cfg(function.blocks), None
        state.func_ir, state.nargs = function, function.arg_count
        return True


class _Lower(lowering.Lower):  # type: ignore[misc]
    def lower_block(self, block: Any) -> None:
        """numba's own prints each instruction, for messages that are never shown."""
        for instruction in block.body:
            self.loc = instruction.loc
            if isinstance(instruction, numba_ir.Assign) and not isinstance(instruction.value, numba_ir.Arg):
                name = instruction.target.name
                self.storevar(self.lower_assign(self.typeof(name), instruction), name)
            else:
                self.lower_inst(instruction)


@register_pass(mutates_CFG=True, analysis_only=False)
class _Lowering(typed_passes.BaseNativeLowering):  # type: ignore[misc]
    _name = "hybrid_lowering"
    lowering_class = _Lower


class _Pipeline(compiler.CompilerBase):  # type: ignore[misc]
    def define_pipelines(self) -> list[Any]:
        passes = PassManager("hybrid")
        for step in (_Translation, typed_passes.NopythonTypeInference, _Lowering, typed_passes.NoPythonBackend):
            passes.add_pass(step)
        passes.finalize()
        return [passes]


def lower(function: Function, symbol: str) -> str:
    """An unoptimised module whose one public function is `symbol`, with the C calling convention."""
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.error_model = "numpy"
    arguments = (types.int64,) * len(PARAMETERS)
    with global_compiler_lock:
        namespace = {name: _IntrinsicType(wanted) for name, wanted in function.intrinsics.items()}
        exec(compile(function.source, "<hybrid>", "exec"), namespace)
        library = _Library(_TARGET.codegen(), symbol)
        result = compiler.compile_extra(
            _TYPING, _TARGET, namespace[function.name], arguments, types.int64, flags, {}, library, _Pipeline
        )
        module = library.module
        inner = module.get_global(result.fndesc.llvm_func_name)
        inner.linkage = "internal"
        entry = ir.Function(module, ir.FunctionType(I64, [I64] * len(PARAMETERS)), symbol)
        entry.attributes.add("nounwind")
        builder = ir.IRBuilder(entry.append_basic_block())
        builder.ret(_TARGET.call_conv.call_function(builder, inner, types.int64, arguments, entry.args)[1])
        for variable in module.global_values:
            if isinstance(variable, ir.GlobalVariable):
                variable.linkage = "internal"
        return str(module)
