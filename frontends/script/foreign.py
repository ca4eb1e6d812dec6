"""Other libraries' names in a kernel: what Numba's mean, and what to write in place of those that mean nothing here."""

import dis
import sys
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from hybrid.frontends.arrays.catalogue import DEFINITIONS
from hybrid.frontends.arrays.declared import in_loop_of
from hybrid.frontends.arrays.primitives import elementwise
from hybrid.frontends.script import intrinsics

_TABLES = DEFINITIONS, intrinsics.OPERATOR_OF, intrinsics.DEFINED_AS
_DEBUGGING = ("print", "breakpoint", "set_trace")
_SAME_AS = {"cat": "concatenate", "clamp": "clip", "expit": "sigmoid", "gammaln": "lgamma", "unsqueeze": "expand_dims"}
_FORMULAS = {
    "relu": "np.maximum(x, 0)",
    "silu": "x / (1 + np.exp(-x))",
    "softplus": "np.logaddexp(x, 0)",
    "gelu": "x * (1 + erf(x * 0.5**0.5)) / 2",
    "leaky_relu": "np.where(x > 0, x, slope * x)",
    "elu": "np.where(x > 0, x, np.expm1(x))",
    "softmax": "e = np.exp(x - x.max(-1, keepdims=True)); e / e.sum(-1, keepdims=True)",
    "logsumexp": "m = x.max(); m + np.log(np.exp(x - m).sum())",
    "mm": "a @ b",
    "bmm": "a @ b",
    "linear": "x @ weight.T + bias",
}


def without_numba(value: Any) -> Any:
    """What one of Numba's names means in plain Python. Anything else is itself."""
    module = str((value if isinstance(value, type | FunctionType | MethodType) else type(value)).__module__)
    if not module.startswith("numba.") or (numba := sys.modules.get("numba")) is None:
        return value
    if value is numba.prange or value is numba.pndindex:
        return range if value is numba.prange else np.ndindex
    if value is numba.literal_unroll or value is numba.literally:
        return intrinsics.likely  # which gives its operand
    if (typed := sys.modules.get("numba.typed")) and value in (typed.List, typed.List.empty_list):
        return list if value is typed.List else typed_list
    if isinstance(value, numba.types.Number | numba.types.Boolean):
        return np.dtype(value.name).type
    return _vectorized(value, value._dispatcher.py_func) if type(value).__name__ == "DUFunc" else value


def typed_list(item_type: Any, allocated: int = 0) -> Any:
    return sys.modules["numba.typed"].List.empty_list(item_type)


def is_overloaded_stub(function: Any) -> bool:
    """Whether its text says nothing, and Numba has been told elsewhere what it means."""
    templates = sys.modules.get("numba.core.typing.templates")
    if templates is None or not isinstance(function, FunctionType):
        return False
    return _is_stub(function) and any(known is function for known, _ in templates.builtin_registry.globals)


def _is_stub(function: FunctionType) -> bool:
    """It never looks at its arguments."""
    return not any("FAST" in each.opname or "DEREF" in each.opname for each in dis.get_instructions(function))


def _vectorized(ufunc: Any, formula: Callable[..., Any]) -> Any:
    """With signatures, the operands are cast to the first that fits, as by any ufunc."""
    if not ufunc._frozen:
        return partial(elementwise, formula)
    return partial(in_loop_of, formula, ufunc.ufunc)


def remedy_for(function: Any, spelling: str) -> str:
    """For a function that a kernel cannot call. `spelling` is how the call names it."""
    name = spelling.rpartition(".")[2]
    if name in _DEBUGGING:
        return "Run the kernel with `.interpret(...)` to use it."
    if is_overloaded_stub(function) or type(function).__module__.startswith("numba."):
        return "Write it as a plain function. `x.view(dtype)` casts bits, and `popcount` counts them."
    name = _SAME_AS.get(name, name)
    if ".fft" in f".{getattr(function, '__module__', '')}.{spelling}":
        return "Take the transform outside the kernel, and pass in its result."
    for prefix, module in (("np.", np), ("np.linalg.", np.linalg), ("math.", sys.modules["math"])):
        ours = getattr(module, name, None)
        if callable(ours) and ours is not function and any(ours in table for table in _TABLES):
            return f"Use `{prefix}{name}`."
    if name in intrinsics.SUPPLIED:
        return f"Use `hybrid.{name}`."
    if name in _FORMULAS:
        return f"Write it as `{_FORMULAS[name]}`."
    return "Call it outside the kernel, and pass in its result."
