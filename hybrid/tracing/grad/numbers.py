"""Python floats that are being differentiated. Each is held as a float64 tensor of rank 0."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from hybrid.array.tensor import Tensor
from hybrid.dispatch.kernel import Kernel, translation_for
from hybrid.errors import CompileError, user_span
from hybrid.tracing.grad.arithmetic import converted, is_array, is_float, native
from hybrid.tracing.grad.steps import Call
from hybrid.tracing.grad.tracked import Tracked
from hybrid.tracing.jit.trees import leaves_of, map_leaves


def _among_numbers(operator: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: TrackedNumber, *others: Any) -> Any:
        result = operator(self, *others)
        if self.level.is_open and all(type(other) in (bool, int, float, TrackedNumber) for other in others):
            return TrackedNumber(result.level, result.version)
        return result

    return method


class TrackedNumber(Tracked):
    """Stands for a Python float: it takes the dtype of the tensors that it meets, and stays a number among numbers."""

    is_weak = True

    def __bool__(self) -> bool:
        return bool(self != 0)

    __add__, __radd__ = map(_among_numbers, (Tensor.__add__, Tensor.__radd__))
    __sub__, __rsub__ = map(_among_numbers, (Tensor.__sub__, Tensor.__rsub__))
    __mul__, __rmul__ = map(_among_numbers, (Tensor.__mul__, Tensor.__rmul__))
    __truediv__, __rtruediv__ = map(_among_numbers, (Tensor.__truediv__, Tensor.__rtruediv__))
    __floordiv__, __rfloordiv__ = map(_among_numbers, (Tensor.__floordiv__, Tensor.__rfloordiv__))
    __mod__, __rmod__ = map(_among_numbers, (Tensor.__mod__, Tensor.__rmod__))
    __pow__, __rpow__ = map(_among_numbers, (Tensor.__pow__, Tensor.__rpow__))
    __neg__, __pos__, __abs__ = map(_among_numbers, (Tensor.__neg__, Tensor.__pos__, Tensor.__abs__))


def is_taken_as_number(array: Any, kernel: Kernel) -> bool:
    """Indexing has already chosen a kernel that takes it as a tensor."""
    return isinstance(array, TrackedNumber) and not str(kernel.__module__).startswith("hybrid.ops.")


def with_numbers_as_tensors(kernel: Kernel, call: Call) -> Call:
    """A traced function would compile a number in. It gets a tensor of rank 0, in the dtype of its other floats."""
    if not any(isinstance(leaf, TrackedNumber) for leaf in leaves_of(call)):
        return call
    arrays = [leaf for leaf in leaves_of(call) if is_array(leaf) and not isinstance(leaf, TrackedNumber)]
    dtype = next((each.dtype for each in map(native, arrays) if is_float(each)), np.dtype("float32"))

    def as_tensor(leaf: Any) -> Any:
        return converted(Tracked(leaf.level, leaf.version), dtype) if isinstance(leaf, TrackedNumber) else leaf

    args, kwargs = map_leaves(as_tensor, call)
    try:
        translation_for(kernel, args, kwargs)
    except Exception as error:
        problem = f"{kernel.hybrid_source.tree.name} fails when a float that is being differentiated is a te tensor"
        remedy = "Only compute with the float, or keep it from being differentiated, as `lambda x: f(x, 0.5)` does."
        raise CompileError(problem, user_span(), remedy) from error
    return args, kwargs
