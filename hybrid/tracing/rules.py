"""Gradients that the user gives: a `bprop` function, or none at all."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np

from hybrid.dispatch import trees
from hybrid.dispatch.call import INTERCEPTOR, handler_for
from hybrid.dispatch.complex_numbers import IN_PAIRS, Splitter, on_pairs
from hybrid.errors import ShapeError, Span
from hybrid.frontends.arrays.bits import without_gradient
from hybrid.frontends.script.intrinsics import DEFINED_AS
from hybrid.runtime.arrays import Operand


def stop_gradient(value: Any) -> Any:
    """A copy of the tensor, or tensors, that every differentiation which is under way takes as a constant."""
    if handler := handler_for([value], {}):
        return handler(stop_gradient, [value], {})
    interceptor = INTERCEPTOR.get()
    stopped = interceptor.stop_gradient if interceptor else methodcaller("copy")
    parts = Splitter().split(value)
    return Splitter().joined(
        trees.map_leaves(lambda x: stopped(x) if isinstance(x, Operand | np.ndarray) else x, parts)
    )


DEFINED_AS[stop_gradient] = without_gradient  # inside a kernel


@dataclass(frozen=True)
class GradientRule:
    """A function whose gradient is `bprop(*inputs, out, dout)`."""

    name: str
    forward: Callable[..., Any]
    bprop: Callable[..., Any]
    span: Span | None

    def __call__(self, *inputs: Any) -> Any:
        if (interceptor := INTERCEPTOR.get()) is None:
            return self.forward(*inputs)
        rule, splitter = replace(self, forward=partial(on_pairs, self.forward)), Splitter()
        return splitter.joined(interceptor.custom_gradient(rule, splitter.split(inputs)))

    def gradients(self, wanted: Collection[int], inputs: Sequence[Any], out: Any, dout: Any) -> list[Any]:
        """For the inputs' leaves at these positions, in order: an array of the leaf's shape, or None for zeros."""
        returned = on_pairs(self.bprop, *inputs, out, dout)
        returned = (returned,) if isinstance(returned, IN_PAIRS) else returned
        given = list(returned) if isinstance(returned, tuple | list) else [] if returned is None else [returned]
        leaves = list(map(trees.leaves_of, inputs))
        left_out = [leaf for each in leaves[len(given) :] for leaf in each]
        if not 0 < len(given) <= len(inputs) or any(getattr(leaf, "has_memory", True) is False for leaf in left_out):
            found = f"{len(given)} gradient{'s' * (len(given) != 1)}" if given else "nothing"
            raise self._wrong(f"{found} for {len(inputs)} input{'s' * (len(inputs) != 1)}")
        pairs: list[tuple[int, Any, Any]] = []
        for number, (own, gradient) in enumerate(zip(leaves, given, strict=False)):
            items = [None] * len(own) if gradient is None else trees.leaves_of(gradient)
            if len(items) != len(own):
                raise self._wrong(f"{len(items)} gradients for input {number}, which has {len(own)} parts")
            pairs += [(number, *pair) for pair in zip(own, items, strict=True)]
        return [self._fitted(*pairs[position]) for position in wanted]

    def _fitted(self, number: int, leaf: Any, gradient: Any) -> Any:
        if gradient is not None and (isinstance(gradient, np.generic) or not hasattr(gradient, "shape")):
            gradient = np.asarray(gradient)
        if gradient is not None and (shape := tuple(gradient.shape)) != leaf.shape:
            raise self._wrong(f"the shape {shape} for input {number}, whose shape is {leaf.shape}")
        return gradient

    def _wrong(self, what: str) -> ShapeError:
        remedy = "Return a tuple with one gradient for each input, in that input's shape."
        return ShapeError(f"the bprop of {self.name} gives {what}", self.span, remedy)
