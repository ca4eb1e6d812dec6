"""Names for the Python functions that kernels reach through `call_packed` and `call_extern`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from hybrid.compat.modules.ndarray import NDArray
from hybrid.errors import HybridError
from hybrid.runtime.external import FUNCTIONS

Function = Callable[..., Any]


class RegistryError(HybridError, ValueError, RuntimeError):
    """A name is taken, or is not known. TVM raises a RuntimeError for the one and a ValueError for the other."""


@dataclass(frozen=True)
class _Packed:
    function: Function

    def __call__(self, *args: Any) -> Any:
        return self.function(*(NDArray(arg) if isinstance(arg, np.ndarray) else arg for arg in args))


def register_func(func_name: str | Function, f: Function | None = None, override: bool = False) -> Any:
    """Call it with a name and a function, or use it as a decorator, with a name or without."""
    if callable(func_name):
        return register_func(func_name.__name__, func_name, override)
    if not isinstance(func_name, str) or not (f is None or callable(f)):
        raise RegistryError("register_func takes a name and a function")
    if f is None:
        return partial(register_func, func_name, override=override)
    if func_name in FUNCTIONS and not override:
        raise RegistryError(f"`{func_name}` is already registered", remedy="Pass override=True to replace it.")
    FUNCTIONS[func_name] = _Packed(f)
    return f


def get_global_func(name: str, allow_missing: bool = False) -> Function | None:
    """The function as kernels see it: NumPy arrays reach it as NDArrays."""
    if name not in FUNCTIONS and not allow_missing:
        raise RegistryError(f"no function is registered as `{name}`", remedy="Register it with `register_func`.")
    return FUNCTIONS.get(name)
