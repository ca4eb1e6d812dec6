"""A compiler that runs plain Python loop nests at library speed.

The names in `__all__` are the public interface. Each is imported when it is first used, so type checkers
read `__init__.pyi` instead.
"""

from importlib import import_module
from typing import Any

from hybrid.errors import CompileError, DeviceError, HybridError, ScheduleError, ShapeError
from hybrid.frontends.script.intrinsics import SUPPLIED as _SUPPLIED

_HOMES = {
    "Cell": "hybrid.model.cell",
    "CustomOp": "hybrid.model.custom_op",
    "Kernel": "hybrid.dispatch.kernel",
    "Parameter": "hybrid.model.parameter",
    "Tensor": "hybrid.array.tensor",
    "UserDefined": "hybrid.model.primitive",
    "build": "hybrid.compat.modules.building",
    "classify": "hybrid.frontends.classify",
    "get_global_func": "hybrid.compat.modules.ndarray",
    "get_num_threads": "hybrid.runtime.threads",
    "grad": "hybrid.tracing.grad.functions",
    "gradcheck": "hybrid.tracing.grad.checking",
    "jit": "hybrid.tracing.jit.jit",
    "kernel": "hybrid.dispatch.kernel",
    "load_json": "hybrid.frontends.stored",
    "load_module": "hybrid.compat.modules.module",
    "lower": "hybrid.compat.modules.building",
    "profile": "hybrid.runtime.profiling",
    "register_func": "hybrid.compat.modules.ndarray",
    "save_json": "hybrid.frontends.stored",
    "script": "hybrid.dispatch.kernel",
    "set_num_threads": "hybrid.runtime.threads",
    "to_jax": "hybrid.tracing.frameworks.extras",
    "to_torch": "hybrid.tracing.frameworks.extras",
    "tune": "hybrid.dispatch.tuning",
    "vjp": "hybrid.tracing.grad.functions",
}

__all__ = [
    "Cell",
    "CompileError",
    "CustomOp",
    "DeviceError",
    "HybridError",
    "Kernel",
    "Parameter",
    "ScheduleError",
    "ShapeError",
    "Tensor",
    "UserDefined",
    "build",
    "classify",
    "compat",
    "context",
    "get_global_func",
    "get_num_threads",
    "grad",
    "gradcheck",
    "ir_builder",
    "jit",
    "kernel",
    "library",
    "load_json",
    "load_module",
    "lower",
    "nd",
    "nn",
    "ops",
    "profile",
    "register_func",
    "save_json",
    "script",
    "set_num_threads",
    "te",
    "testing",
    "tir",
    "to_jax",
    "to_torch",
    "tune",
    "vjp",
]
__all__ += sorted(_SUPPLIED)


def __getattr__(name: str) -> Any:
    if name in _SUPPLIED:
        value = _SUPPLIED[name]
    elif name in _HOMES:
        value = getattr(import_module(_HOMES[name]), name)
    elif name in __all__:
        value = import_module(f"hybrid.{name}")
    else:
        raise AttributeError(f"module 'hybrid' has no attribute {name!r}")
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return list(__all__)
