"""What `UserDefined`, `Custom` and `CustomOp` have in common: one way in, and one check of what they declare."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from hybrid.array.tensor import Tensor
from hybrid.dispatch.arguments import ArrayType
from hybrid.dispatch.call import INTERCEPTOR
from hybrid.dispatch.frameworks import handler_for
from hybrid.dispatch.kernel import Kernel, bind, is_symbolic, result_types
from hybrid.errors import user_span
from hybrid.frontends.signature import identity_of
from hybrid.runtime.bounded import BoundedCache
from hybrid.tracing.rules import GradientRule

Types = ArrayType | tuple[ArrayType, ...]
_ARRAYS = (Tensor, np.ndarray)
_MOST_SIGNATURES = 256


class Operator:
    # The cache lives outside `__dict__`, so it is no part of a pickle, a copy, or what a trace depends on.
    __slots__ = ("__dict__", "__weakref__", "_agreed")
    _agreed: BoundedCache[Hashable, tuple[Callable[[], bool], object]]

    bprop: Callable[..., Any] | None = None

    def get_bprop(self) -> Callable[..., Any] | None:
        """`bprop(*inputs, out, dout)`, which gives the inputs' gradients in place of the automatic ones."""
        return self.bprop

    def __call__(self, /, *inputs: Any, **attrs: Any) -> Any:
        if handler := handler_for(inputs, attrs):
            return handler(self, inputs, attrs)
        if INTERCEPTOR.get() is None or (bprop := self.get_bprop()) is None:
            return self._run(*inputs, **attrs)
        return GradientRule(self._title(), partial(self._run, **attrs), bprop, user_span())(*inputs)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def _title(self) -> str:
        raise NotImplementedError

    def _run(self, /, *inputs: Any, **attrs: Any) -> Any:
        raise NotImplementedError

    def _require_declared(
        self, kernel: Kernel, args: Sequence[Any], kwargs: Mapping[str, Any], check: Callable[[Types], None]
    ) -> None:
        """Gives `check` what a call would make, before it is made, unless one like it has passed."""
        key = id(kernel), _signature(args), (kwargs and _signature([*kwargs.items()])) or ()
        try:
            if (agreed := self._agreed.get(key)) and agreed[0]():
                return
        except AttributeError:
            self._agreed = BoundedCache(_MOST_SIGNATURES)
        if not is_symbolic(call := bind(kernel, args, kwargs)):
            types, translation = result_types(call, compiled=INTERCEPTOR.get() is None)
            check(types)
            constants = [leaf for leaf in call.leaves if not hasattr(leaf, "shape")]  # which keeps their ids in use
            self._agreed[key] = translation.is_current, (kernel, constants)


def _signature(values: Sequence[Any]) -> Hashable:
    return tuple([(x.shape, x.dtype) if isinstance(x, _ARRAYS) else _other(x) for x in values])


def _other(value: Any) -> Hashable:
    if isinstance(value, tuple | list | dict):
        return type(value), _signature([*value.items()] if isinstance(value, dict) else value)
    return (tuple(value.shape), value.dtype) if hasattr(value, "__dlpack__") else identity_of(value)
