"""A compiler that runs plain Python loop nests at library speed.

The names in `__all__` are the public interface. Each is imported when it is first used, so type checkers
read `__init__.pyi` instead.
"""

import gc
from importlib import import_module
from typing import Any

from hybrid.compat.names import module_named as _module_named
from hybrid.errors import CompileError, DeviceError, HybridError, ScheduleError, ShapeError
from hybrid.frontends.script.intrinsics import SUPPLIED as _SUPPLIED
from hybrid.frontends.supplied import SUPPLIED_MODULES as _SUPPLIED_MODULES
from hybrid.runtime import LOADERS as _LOADERS

_HOMES = {
    "Cell": "hybrid.model.cell",
    "CustomOp": "hybrid.model.custom_op",
    "Kernel": "hybrid.dispatch.kernel",
    "Parameter": "hybrid.model.cell",
    "Tensor": "hybrid.array.tensor",
    "UserDefined": "hybrid.model.primitive",
    "build": "hybrid.compat.modules",
    "classify": "hybrid.frontends.classify",
    "get_global_func": "hybrid.compat.ndarray",
    "get_num_threads": "hybrid.runtime.threads",
    "grad": "hybrid.tracing.grad.functions",
    "gradcheck": "hybrid.tracing.grad.checking",
    "jit": "hybrid.tracing.jit.jit",
    "kernel": "hybrid.dispatch.kernel",
    "load_json": "hybrid.frontends.stored",
    "load_module": "hybrid.compat.modules",
    "lower": "hybrid.compat.modules",
    "profile": "hybrid.runtime.profiling",
    "register_func": "hybrid.compat.ndarray",
    "save_json": "hybrid.frontends.stored",
    "script": "hybrid.dispatch.kernel",
    "set_num_threads": "hybrid.runtime.threads",
    "to_jax": "hybrid.tracing.extras",
    "to_torch": "hybrid.tracing.extras",
    "tune": "hybrid.dispatch.tuning",
    "vjp": "hybrid.tracing.grad.functions",
}

_MODULES = ("compat", "context", "ir_builder", "library", "nd", "nn", "ops", "te", "testing", "tir")

__all__ = ["CompileError", "DeviceError", "HybridError", "ScheduleError", "ShapeError"]
__all__ += sorted([*_HOMES, *_MODULES, *_SUPPLIED])

_SUPPLIED_MODULES.update({name: _module_named(name) for name in ("akg", "tvm")})
_SUPPLIED_MODULES.update({name: _module_named(f"tvm.{name}") for name in ("te", "tir")})


def _torch() -> Any:
    from hybrid.tracing.torch import operator

    return operator


def _dynamo() -> Any:
    from hybrid.tracing.torch import dynamo  # `torch.compile` follows only a plain import statement

    return dynamo


def _jax() -> Any:
    from hybrid.tracing.jax import operator

    return operator


_LOADERS.update(torch=_torch, dynamo=_dynamo, jax=_jax, tensor=lambda: __getattr__("Tensor"))


def _load(name: str) -> Any:
    """An import makes many objects and little garbage, so collecting meanwhile would only slow a cold start."""
    was_collecting = gc.isenabled()
    try:
        gc.disable()
        return import_module(name)
    finally:
        if was_collecting:
            gc.enable()


def __getattr__(name: str) -> Any:
    if name in _SUPPLIED:
        value = _SUPPLIED[name]
    elif name in _HOMES:
        value = getattr(_load(_HOMES[name]), name)
    elif name in _MODULES:
        value = _load(f"hybrid.{name}")
    else:
        raise AttributeError(f"module 'hybrid' has no attribute {name!r}")
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return list(__all__)
