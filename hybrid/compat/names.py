"""Every module that `install` provides, and where its names come from.

A module looks each name up on first use, so nothing is imported by a program that does not ask for it.
"""

from importlib import import_module
from typing import Any, NamedTuple

from hybrid.errors import CompileError
from hybrid.frontends.supplied import Namespace

REMEDY = "docs/tvm.md lists what works."


class UnsupportedName(CompileError, AttributeError):
    """A name that TVM may have, and we do not."""


class Names(NamedTuple):
    """All the public names of the modules in `homes`, and `aliases` of the form `module:name`."""

    homes: tuple[str, ...]
    aliases: dict[str, str]


def _module(*homes: str, **aliases: str) -> Names:
    return Names(homes, aliases)


def _some(home: str, names: str) -> dict[str, str]:
    return {name: f"{home}:{name}" for name in names.split()}


_TE, _TIR, _OPS = "hybrid.te", "hybrid.tir", "hybrid.ops"
_NODES, _PASSES = "hybrid.compat.old_spellings", "hybrid.compat.passes"
_RUNTIME, _TOPI = "hybrid.compat.runtime", "hybrid.compat.topi"
_MINDSPORE = "hybrid.compat.mindspore"

_ERRORS = {"TVMError": "hybrid:HybridError"}
_JSON = _some("hybrid", "save_json load_json")
_BUILDING, _CONFIG = _some(_PASSES, "build lower"), _some(_PASSES, "build_config")
_CONTAINERS = {"Array": "hybrid.frontends.tir.node:Array", "Map": "builtins:dict", **_some(_TIR, "Range")}
_IR_MODULE = _some("hybrid.compat.modules", "IRModule")
_REGISTRY = _some("hybrid.compat.ndarray", "register_func get_global_func")
_DEVICES = _some("hybrid.nd", "cpu cuda gpu device context") | _some(_RUNTIME, "cl opencl metal rocm vulkan")
_MODULES = _some("hybrid.compat.modules", "Module load_module") | _some(_RUNTIME, "enabled")
_OBJECT = dict.fromkeys(("Object", "Node", "NodeBase"), "hybrid.frontends.tir.node:Node")
_SCHEDULING = dict.fromkeys(("AutoInlineBroadcast", "AutoInlineElemWise"), f"{_TE}:AutoInlineInjective")
_SCHEDULING |= _some(_PASSES, "InferBound ScheduleOps")
_BLOCKS = dict.fromkeys(("BLOCK_IN", "BLOCK_OUT", "BLOCK_REDUCE"), "hybrid.library:BLOCK")
_EXPRESSIONS = _module(_TIR, **_some("hybrid.frontends.tir.expr", "ExprOp BinaryOpExpr CmpExpr"))
_MODEL = _some("hybrid", "Parameter") | _some(_MINDSPORE, "ParameterTuple Tensor set_seed")
_JIT = dict.fromkeys(("jit", "ms_function"), f"{_MINDSPORE}:jit")

MODULES = {
    # TVM 0.6 had at its top level what 0.8 has in `te` and `tir`.
    "tvm": _module(
        *(_TE, _TIR),
        **(_BUILDING | _DEVICES | _ERRORS | _IR_MODULE | _JSON | _REGISTRY),
        **_some(_RUNTIME, "__version__ DataType int8 int32 float32 handle") | _CONFIG,
    ),
    "tvm._ffi": _module(**_ERRORS, **_REGISTRY),
    "tvm.arith": _module(**_some(_PASSES, "Analyzer")),
    "tvm.contrib": _module(),
    "tvm.contrib.cblas": _module(matmul=f"{_TOPI}:blas_matmul"),
    "tvm.contrib.utils": _module(**_some(_RUNTIME, "tempdir TempDirectory")),
    "tvm.driver": _module(**_BUILDING),
    "tvm.driver.build_module": _module(**_BUILDING, **_CONFIG, schedule_to_module=f"{_PASSES}:lower"),
    "tvm.error": _module(**_ERRORS, **_some("hybrid.errors", "InternalError")),
    "tvm.ir": _module(
        **(_CONTAINERS | _IR_MODULE | _JSON | _OBJECT | _some(_PASSES, "assert_structural_equal")),
        **_some(_TIR, "Op PointerType PrimExpr PrimType structural_equal"),
    ),
    "tvm.ir.container": _module(**_CONTAINERS),
    "tvm.ir.transform": _module(**_some(_PASSES, "PassContext Sequential")),
    "tvm.nd": _module("hybrid.nd", **_DEVICES),
    "tvm.runtime": _module(
        **(_DEVICES | _MODULES | _OBJECT | _some(_TIR, "const convert") | _some("hybrid.nd", "Device NDArray")),
        **_some(_RUNTIME, "DataType") | {"String": "builtins:str"},
    ),
    "tvm.runtime.module": _module(**_MODULES, load="hybrid.compat.modules:load_module"),
    "tvm.target": _module(**_some(_RUNTIME, "Target arm_cpu create cuda current_target"), **_CONFIG),
    "tvm.te": _module(_TE),
    "tvm.te.hybrid": _module("hybrid.te.hybrid"),
    "tvm.te.hybrid.runtime": _module("hybrid.te.hybrid"),
    "tvm.te.schedule": _module(_TE, **_SCHEDULING),
    "tvm.testing": _module("hybrid.compat.testing"),
    "tvm.tir": _module(_TIR),
    "tvm.tir.analysis": _module(expr_deep_equal=f"{_TIR}:structural_equal"),
    "tvm.tir.expr": _EXPRESSIONS,
    "tvm.tir.ir_builder": _module("hybrid.ir_builder"),
    "tvm.tir.stmt_functor": _module(**_some(_TIR, "ir_transform post_order_visit substitute")),
    "tvm.tir.transform": _module(**_some(_PASSES, "prim_func_pass"), Simplify=f"{_PASSES}:simplifying"),
    "tvm.topi": _module(_TOPI),
    "tvm.topi.nn": _module(**_some(_TOPI, "dense pad relu softmax")),
    "tvm.topi.tag": _module(**_some(_TOPI, "BROADCAST COMM_REDUCE ELEMWISE INJECTIVE")),
    "tvm.topi.utils": _module(**_some(_TOPI, "get_const_int get_const_tuple")),
    # Scripts import these at the top, for the tests that they skip on a CPU.
    **{f"tvm.contrib.{name}": _module() for name in ("cc", "clang", "nvcc")},
    # Only in TVM 0.6.
    "tvm.expr": _module(_NODES, _TIR, **_EXPRESSIONS.aliases),
    "tvm.ir_pass": _module(**_some(_PASSES, "CanonicalSimplify Equal IRTransform PostOrderVisit Simplify Substitute")),
    "akg": _module(build=f"{_PASSES}:akg_build", lower=f"{_PASSES}:akg_lower"),
    "akg.backend": _module(**_BLOCKS),
    "akg.utils": _module(),
    "akg.utils.kernel_exec": _module(**_BLOCKS, **_some("hybrid.testing", "mod_launch op_build_test")),
    "mindspore": _module(
        "hybrid.compat.dtypes",
        "hybrid.context",
        **_MODEL,
        **_JIT,
        **_some(_MINDSPORE, "__version__"),
        tensor=f"{_MINDSPORE}:Tensor",
        **_some(_OPS, "grad value_and_grad"),
    ),
    "mindspore.common": _module("hybrid.compat.dtypes", **_MODEL, **_JIT),
    "mindspore.common.dtype": _module("hybrid.compat.dtypes"),
    "mindspore.common.initializer": _module(**_some(_MINDSPORE, "initializer")),
    "mindspore.context": _module("hybrid.context"),
    "mindspore.nn": _module("hybrid.nn"),
    "mindspore.ops": _module(
        _OPS, Primitive=f"{_OPS}:PrimitiveWithInfer", custom_op_info_register=f"{_OPS}:custom_info_register"
    ),
}


def _under(package: str, names: str) -> dict[str, str]:
    """Submodules that hold nothing but what their package has."""
    return {f"{package}.{name}": package for name in names.split()}


# Other names for those modules, and so for their submodules.
SYNONYMS = {
    **_under("tvm.ir", "base expr module"),
    **_under("tvm.target", "target"),
    **_under("tvm.te", "operation tensor"),
    **_under("tvm.tir", "buffer generic op stmt"),
    **_under("tvm.topi", "broadcast math reduction transform"),
    **dict.fromkeys(("tvm.ndarray", "tvm.runtime.ndarray"), "tvm.nd"),
    **dict.fromkeys(("tvm.container", "tvm.runtime.container"), "tvm.ir.container"),
    **dict.fromkeys(("tvm._ffi.base", "tvm.base", "tvm.error.base"), "tvm.error"),
    **dict.fromkeys(("tvm.make", "tvm.stmt"), "tvm.expr"),
    **dict.fromkeys(("topi", "akg.topi"), "tvm.topi"),
    "tvm.build_module": "tvm.driver.build_module",
    "tvm.contrib.util": "tvm.contrib.utils",
    "tvm.hybrid": "tvm.te.hybrid",
    **dict.fromkeys(("tvm.generic", "tvm.intrin"), "tvm.tir"),
    "tvm.api": "tvm.te",
    "tvm.ir_builder": "tvm.tir.ir_builder",
    "tvm.module": "tvm.runtime.module",
    "tvm.schedule": "tvm.te.schedule",
    "tvm.tensor": "tvm.te",
    "tvm.tir.ir_pass": "tvm.ir_pass",
    "tvm.topi.util": "tvm.topi.utils",
    "tvm.transform": "tvm.ir.transform",
    "akg.tvm": "tvm",
    "mindspore.dtype": "mindspore.common.dtype",
    **_under("mindspore.common", "api parameter tensor"),
    **_under("mindspore.nn", "cell layer"),
    **_under("mindspore.ops", "composite function functional op_info_register operations primitive"),
    **_under("mindspore.ops", "_grad_ops _inner_ops _ms_kernel array_ops custom_ops math_ops nn_ops"),
}


def listed_as(name: str) -> str:
    for synonym, listed in SYNONYMS.items():
        if f"{name}.".startswith(f"{synonym}."):
            return listed_as(listed + name.removeprefix(synonym))
    return name


class LegacyModule(Namespace):
    """Its submodules are attributes, whether or not they have been imported. Setting an attribute adds a name."""

    def __getattr__(self, name: str) -> Any:
        homes, aliases = MODULES[self.__name__]
        if listed_as(path := f"{self.__name__}.{name}") in MODULES:
            value: Any = module_named(path)
        elif name == "__all__":
            return dir(self)
        elif name in aliases:
            home, _, inner = aliases[name].partition(":")
            value = getattr(import_module(home), inner)
        elif name[:1] != "_" and (owner := next((m for m in map(import_module, homes) if hasattr(m, name)), None)):
            value = getattr(owner, name)
        else:
            raise UnsupportedName(f"`{path}` is not supported by hybrid", remedy=REMEDY)
        setattr(self, name, value)
        return value

    def __dir__(self) -> list[str]:
        (homes, aliases), paths = MODULES[self.__name__], (path.rpartition(".") for path in (*MODULES, *SYNONYMS))
        names = {child for parent, _, child in paths if parent == self.__name__}
        names.update(aliases, *(import_module(home).__all__ for home in homes))
        return sorted(name for name in names if not name.startswith("_"))


_MADE: dict[str, LegacyModule] = {}


def module_named(name: str) -> LegacyModule:
    """Every way to a module gives the same object."""
    return _MADE.setdefault(listed_as(name), LegacyModule(listed_as(name)))
