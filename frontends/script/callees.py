"""What a call reaches, once methods, partials and decorators are taken apart. Compiled and plain Python share this."""

import sys
from collections import ChainMap
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import numpy as np

from hybrid.frontends.arrays.catalogue import DEFINITIONS, METHODS
from hybrid.frontends.arrays.primitives import COMPILE_TIME, PRIMITIVES
from hybrid.frontends.script import generators, intrinsics
from hybrid.frontends.script.foreign import without_numba
from hybrid.frontends.script.locate import unwrapped
from hybrid.frontends.script.signatures import signatures_of
from hybrid.frontends.script.source import Source, package_of, read_source

_LIBRARIES = frozenset({*sys.stdlib_module_names, "numpy", "hybrid", "jax", "numba", "scipy", "torch"})
_DEFINED_AS = ChainMap(DEFINITIONS, intrinsics.DEFINED_AS)  # higher layers add to them


@dataclass(frozen=True)
class Callee:
    function: Any  # a Source where it is a kernel, or has Numba's signatures
    args: tuple[Any, ...]  # which go before the call's own
    keywords: dict[str, Any]
    strict: bool = False

    def source(self) -> Source:
        return self.function if isinstance(self.function, Source) else read_source(self.function)

    @property
    def is_in_the_language(self) -> bool:
        """Whether its own text says what it means in a kernel."""
        if not isinstance(self.function, FunctionType):
            return isinstance(self.function, Source)
        if self.function in PRIMITIVES or self.function in COMPILE_TIME:
            return False
        is_library = str(self.function.__module__).startswith("hybrid.frontends.arrays.")
        is_declared = self.function in intrinsics.WRITTEN_IN_THE_LANGUAGE
        return is_library or is_declared or package_of(self.function) not in _LIBRARIES

    @property
    def is_ours(self) -> bool:
        return isinstance(self.function, FunctionType) and package_of(self.function) == "hybrid"


def callee_of(target: Any) -> Callee:
    args: tuple[Any, ...] = ()
    keywords: dict[str, Any] = {}
    while True:
        if intrinsic := intrinsic_for(target) or generators.method_for(target):
            target = intrinsic
        elif (plain := without_numba(target)) is not target:
            target = plain
        elif isinstance(target, partial):
            target, args, keywords = target.func, (*target.args, *args), target.keywords | keywords
        elif isinstance(target, MethodType):
            target, args = target.__func__, (target.__self__, *args)
        elif _is_tensor_method(target):
            target, args = METHODS[target.__name__], (target.__self__, *args)
        elif not isinstance(target, FunctionType) and isinstance(getattr(target, "hybrid_source", None), Source):
            owner = () if target.hybrid_owner is None else (target.hybrid_owner,)
            return Callee(target.hybrid_source, (*owner, *args), keywords, target.hybrid_strict)
        elif signatures_of(target):
            return Callee(read_source(target), args, keywords)
        elif (inner := unwrapped(target)) is not target:
            target = inner
        elif not isinstance(target, type) and isinstance(method := type(target).__call__, FunctionType):
            target, args = method, (target, *args)
        elif _is_hashable(target) and target in _DEFINED_AS:
            target = _DEFINED_AS[target]
        else:
            return Callee(target if _is_hashable(target) else None, args, keywords)


def _is_hashable(target: Any) -> bool:
    with suppress(TypeError):
        return isinstance(hash(target), int)
    return False


def _is_tensor_method(target: Any) -> bool:
    is_bound = isinstance(target, BuiltinMethodType) and isinstance(target.__self__, np.ndarray | np.generic)
    return is_bound and target.__name__ in METHODS


def intrinsic_for(function: object) -> Callable[..., Any] | None:
    from_tvm = str(getattr(function, "__module__", "")).startswith("hybrid.frontends.tir")
    return _by_identity().get(id(function)) if from_tvm else None


@cache
def _by_identity() -> dict[int, Callable[..., Any]]:
    from hybrid.frontends.tir import expr, reducers
    from hybrid.frontends.tir import intrinsics as tvm_functions  # a plain kernel never loads these

    names = vars(expr) | vars(tvm_functions) | {"max": reducers.max, "min": reducers.min}
    return {id(names[name]): ours for name, ours in intrinsics.FROM_TVM.items() if name in names}
