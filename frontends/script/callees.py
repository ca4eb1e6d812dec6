"""What a call reaches, once methods, partials and decorators are taken apart. Compiled and plain Python share this."""

import sys
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import numpy as np

from hybrid.frontends.script import intrinsics, numpy_functions
from hybrid.frontends.script.source import Source, read_source
from hybrid.frontends.script.tvm_names import intrinsic_for
from hybrid.frontends.script.wrappers import unwrapped

_LIBRARIES = frozenset({*sys.stdlib_module_names, "numpy", "hybrid"})
_DEFINED_AS = intrinsics.DEFINED_AS | numpy_functions.DEFINED_AS


@dataclass(frozen=True)
class Callee:
    function: Any  # a Source where it is a kernel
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
        package = str(self.function.__globals__.get("__name__")).partition(".")[0]
        return package not in _LIBRARIES or self.is_ours

    @property
    def is_ours(self) -> bool:
        """Whether it is one of the library functions that we have written in the language."""
        function = self.function
        return function in intrinsics.WRITTEN_IN_THE_LANGUAGE or numpy_functions.is_written_in_the_language(function)


def callee_of(target: Any) -> Callee:
    args: tuple[Any, ...] = ()
    keywords: dict[str, Any] = {}
    while True:
        if intrinsic := intrinsic_for(target):
            target = intrinsic
        elif isinstance(target, partial):
            target, args, keywords = target.func, (*target.args, *args), target.keywords | keywords
        elif isinstance(target, MethodType):
            target, args = target.__func__, (target.__self__, *args)
        elif _is_tensor_method(target):
            target, args = numpy_functions.METHODS[target.__name__], (target.__self__, *args)
        elif not isinstance(target, FunctionType) and isinstance(getattr(target, "hybrid_source", None), Source):
            owner = () if target.hybrid_owner is None else (target.hybrid_owner,)
            return Callee(target.hybrid_source, (*owner, *args), keywords, target.hybrid_strict)
        elif (inner := unwrapped(target)) is not target:
            target = inner
        elif not isinstance(target, type) and isinstance(method := type(target).__call__, FunctionType):
            target, args = method, (target, *args)
        else:
            return Callee(_DEFINED_AS.get(target, target) if isinstance(target, Hashable) else None, args, keywords)


def _is_tensor_method(target: Any) -> bool:
    is_bound = isinstance(target, BuiltinMethodType) and isinstance(target.__self__, np.ndarray | np.generic)
    return is_bound and target.__name__ in numpy_functions.METHODS
