"""A function and its `bprop`, as a framework wants them: from flat lists of arrays to flat lists of arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hybrid.errors import CompileError, ShapeError, user_span
from hybrid.tracing.frameworks.framework import Arrays, Framework
from hybrid.tracing.jit import trees

ARRAY = object()


class Rule:
    """Both functions take and give the framework's arrays. `inputs` has ARRAY in the place of each."""

    def __init__(
        self, framework: Framework, name: str, forward: Callable[..., Any], bprop: Callable[..., Any], inputs: Arrays
    ) -> None:
        self._framework, self._name, self._span = framework, name, user_span()
        self._forward, self._bprop, self._inputs = forward, bprop, inputs
        self.outline: trees.Outline = None  # of the results

    def forward(self, arrays: Arrays) -> Arrays:
        results: list[Any] = []
        self.outline = trees.flatten(self._forward(*self._given(arrays)), results)
        if not all(map(self._framework.owns, results)):
            raise CompileError(
                f"{self._name} has a `bprop`, but returns what is no tensor", self._span, "Leave it out."
            )
        return results

    def backward(self, arrays: Arrays, results: Arrays, cotangents: Arrays) -> Arrays:
        out, dout = (trees.rebuild(self.outline, iter(each)) for each in (results, cotangents))
        returned = self._bprop(*self._given(arrays), out, dout)
        given = tuple(returned) if isinstance(returned, tuple | list) else (returned,)
        gradients: list[Any] = []
        for argument, gradient in zip(self._inputs, given, strict=False):
            leaves = trees.leaves_of(argument)
            parts = [None] * len(leaves) if gradient is None else trees.leaves_of(gradient)
            gradients += [part for leaf, part in zip(leaves, parts, strict=False) if leaf is ARRAY]
        if returned is None or len(gradients) != len(arrays) or len(given) > len(self._inputs):
            raise self._wrong(f"{0 if returned is None else len(given)} gradients for {len(self._inputs)} inputs")
        return list(map(self._fitted, gradients, arrays))

    def _given(self, arrays: Arrays) -> Any:
        remaining = iter(arrays)
        return trees.map_leaves(lambda leaf: next(remaining) if leaf is ARRAY else leaf, self._inputs)

    def _fitted(self, gradient: Any, array: Any) -> Any:
        shape, dtype = self._framework.type_of(array)
        if gradient is None or not dtype.is_float:
            return None
        gradient = gradient if self._framework.owns(gradient) else self._framework.constant(np.asarray(gradient))
        if tuple(gradient.shape) != shape:
            raise self._wrong(f"the shape {tuple(gradient.shape)} for an input whose shape is {shape}")
        return gradient

    def _wrong(self, what: str) -> ShapeError:
        remedy = "Return a tuple with one gradient for each input, in that input's shape."
        return ShapeError(f"the bprop of {self._name} gives {what}", self._span, remedy)
