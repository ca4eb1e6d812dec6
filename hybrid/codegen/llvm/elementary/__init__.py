"""Elementary functions of float32 and float64 scalars and vectors, emitted inline as LLVM IR.

Results are within 4 ULP over the whole range, except where the two terms of `logaddexp` cancel. On one target, a lane's
result does not depend on the length of the vector or on the other lanes (except in the sign and payload of a NaN).
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from weakref import WeakKeyDictionary

from llvmlite import ir

from hybrid.codegen.llvm.elementary import exponential, hyperbolic, trigonometric
from hybrid.codegen.llvm.elementary.lanes import Lanes, libm_call, outlined

# Each function of the operator table that is not here is a call of the C library, once for each lane.
_FUNCTIONS: dict[str, Callable[..., Lanes]] = {
    **{name: getattr(exponential, name) for name in ("exp", "exp2", "expm1", "tanh", "sigmoid", "erf")},
    **{name: getattr(exponential, name) for name in ("log", "log2", "log10", "log1p", "logaddexp")},
    **{name: getattr(trigonometric, name) for name in ("asin", "acos", "atan", "atan2")},
    **{name: getattr(hyperbolic, name) for name in ("sinh", "cosh", "asinh", "acosh", "atanh", "hypot", "cbrt")},
    **{name: partial(trigonometric.periodic, name) for name in trigonometric.PERIODIC},
    "pow": exponential.power,
}

# Past this, more copies would only crowd the instruction cache and slow LLVM, so the rest are calls.
_MOST_COPIES = 80
_copies: WeakKeyDictionary[ir.Module, Counter[str]] = WeakKeyDictionary()


def emit(name: str, builder: ir.IRBuilder, args: Sequence[ir.Value], features: frozenset[str]) -> ir.Value:
    """Emit the function `name` of `args`, which share one type, for a CPU with the given LLVM `features`.

    The builder must be at the end of its block. Functions that can call libm (sin, cos and tan among them) may leave
    it at the end of another.
    """
    function = _FUNCTIONS.get(name) or partial(libm_call, name)
    operands = [Lanes(builder, arg, features) for arg in args]
    (copies := _copies.setdefault(builder.module, Counter()))[name] += 1
    return (function(*operands) if copies[name] <= _MOST_COPIES else outlined(name, function, *operands)).value
