"""Runs a kernel, or a function made of kernels, on a framework's arrays. Each call becomes one of its operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NoReturn

import numpy as np

from hybrid.array.tensor import Tensor
from hybrid.dispatch.derived import Derived
from hybrid.dispatch.kernel import Kernel, leaves_for
from hybrid.dispatch.parts import pass_on_writes, prepare_writes, sources_of
from hybrid.errors import CompileError, user_span
from hybrid.frontends.signature import ConstantArgument, Result
from hybrid.ir.dtypes import INT64
from hybrid.ir.interpreter import evaluate
from hybrid.tracing.frameworks.calls import ArrayType, Call, Operation, Shape, Slot, StandIn
from hybrid.tracing.frameworks.derivations import Converted
from hybrid.tracing.frameworks.framework import Arrays, Framework
from hybrid.tracing.frameworks.rules import ARRAY, Rule
from hybrid.tracing.grad.kernels import Pure
from hybrid.tracing.grad.rules import Differentiator
from hybrid.tracing.jit import trees
from hybrid.tracing.jit.trace import handlers


class Held(StandIn):
    """What a function is given for one of the framework's arrays. A write moves it on to another."""

    def __init__(self, bridge: Bridge, array: Any) -> None:
        super().__init__(bridge.framework.type_of(array))
        self.bridge, self.array = bridge, array

    @property
    def shape(self) -> tuple[int, ...]:
        """Python may do anything with an extent, so a symbol that it looks at is tied to its value."""
        return tuple(map(int, self.kind.shape))


class Bridge(Differentiator):
    """It is the RECORDER while one function runs."""

    def __init__(self, framework: Framework, protected: str = "") -> None:
        """`protected` names what has a `bprop`, if the function is a part of that. It may then write no argument."""
        self.framework, self._protected = framework, protected
        self._arguments: dict[int, tuple[Any, Held]] = {}

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        args, kwargs = trees.map_leaves(self._held, (args, kwargs))
        with handlers(self, _ignore):
            returned = function(*args, **kwargs)
        return trees.map_leaves(lambda leaf: self._array(leaf) if isinstance(leaf, Tensor) else leaf, returned)

    @property
    def has_written(self) -> bool:
        """Whether an argument has a new value that it did not get in place."""
        return any(held.array is not array for array, held in self._arguments.values())

    def __call__(self, kernel: Kernel, args: Sequence[Any], kwargs: dict[str, Any], out: Any) -> Any:
        if out is not None:
            remedy = "Use the array that is returned."
            raise CompileError("`out=` cannot be used in a call that a framework records", user_span(), remedy)
        with handlers(None, None):
            operation, tensors, numbers = self._taken_apart(kernel, args, kwargs)
            arrays = list(map(self._array, tensors))
            call, translation, written = self._call(operation, arrays, numbers)
            for index in written:
                self._require_writable(translation.program.name, tensors[index], tensors)
            if parts := [tensors[index] for index in written if sources_of(tensors[index])]:
                with handlers(self, _ignore):
                    prepare_writes(translation.program.name, tensors, parts)
                arrays = list(map(self._array, tensors))
            # A function's own tensors just move on, since an earlier call's backward pass may need their old values.
            is_seen = any(self._is_argument(tensors[index]) for index in written)
            results = self.framework.apply(call, arrays, written if is_seen else ())
        count = len(results) - len(written)
        for index, result in zip(written, results[count:], strict=True):
            tensors[index].array = result
        pass_on_writes(parts)
        made = [Held(self, result) for result in results[:count]]

        def value(result: Result) -> Any:
            return (leaves_for(kernel, args, kwargs) if result.kind == "argument" else made)[result.index]

        returns = translation.function_returns
        return tuple(map(value, returns)) if isinstance(returns, tuple) else returns and value(returns)

    def python(self, function: Callable[..., Any], inputs: Arrays, types: Sequence[Any], name: str) -> NoReturn:
        problem = f"{name} is plain Python, which cannot be a framework's operator"
        raise CompileError(problem, user_span(), "Write it as a kernel, or call it outside.")

    def stopped(self, leaf: Any) -> Any:
        return Held(self, self.framework.stopped(self._array(leaf))) if isinstance(leaf, Held) else leaf

    def with_bprop(self, name: str, forward: Callable[..., Any], bprop: Callable[..., Any], inputs: Arrays) -> Any:
        def on_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *args: Bridge(self.framework, protected=name).run(function, args, {})

        pattern = trees.map_leaves(lambda leaf: ARRAY if isinstance(leaf, Held) else leaf, tuple(inputs))
        rule = Rule(self.framework, name, on_arrays(forward), on_arrays(bprop), pattern)
        arrays = [self._array(leaf) for leaf in trees.leaves_of(tuple(inputs)) if isinstance(leaf, Held)]
        with handlers(None, None):
            results = self.framework.with_gradient(rule.forward, rule.backward, arrays)
        return trees.rebuild(rule.outline, map(partial(Held, self), results))

    def _held(self, leaf: Any) -> Any:
        if not self.framework.owns(leaf):
            return leaf
        if id(leaf) not in self._arguments:
            self._arguments[id(leaf)] = leaf, Held(self, leaf)
        return self._arguments[id(leaf)][1]

    def _is_argument(self, tensor: Any) -> bool:
        return any(held is tensor for _, held in self._arguments.values())

    def _array(self, tensor: Any) -> Any:
        if not isinstance(tensor, Held):
            return tensor if self.framework.owns(tensor) else self.framework.constant(tensor)
        if tensor.bridge is not self:
            remedy = "Pass it in as a positional argument."
            raise CompileError("this tensor belongs to another call, or to no input of a `bprop`", user_span(), remedy)
        return tensor.array

    def _require_writable(self, name: str, target: Any, tensors: Sequence[Any]) -> None:
        if not isinstance(target, Held):
            remedy = "Pass it in as one of the framework's arrays."
            raise CompileError(f"{name} writes an array that the framework does not hold", user_span(), remedy)
        if sum(tensor is target for tensor in tensors) > 1:
            raise CompileError(f"{name} writes a tensor that it is given twice", user_span(), "Pass a copy of one.")
        if self._protected and self._is_argument(target):
            problem = f"{name} writes an argument of {self._protected} or of its `bprop`"
            raise CompileError(problem, user_span(), "Write to a new tensor.")

    def _taken_apart(
        self, kernel: Kernel, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Operation, list[Any], list[Any]]:
        """With its arrays in the order of the function's parameters, and its numbers."""
        leaves: list[Any] = []
        outline = trees.flatten((tuple(args), kwargs), leaves)
        marks = {
            at: StandIn(ArrayType((), INT64))
            for at, leaf in enumerate(leaves)
            if isinstance(leaf, Tensor | np.ndarray) or self.framework.owns(leaf)
        }
        places = {id(mark): at for at, mark in marks.items()}
        marked = leaves_for(kernel, *trees.rebuild(outline, (marks.get(at, leaf) for at, leaf in enumerate(leaves))))
        arrays = [places.get(id(leaf), -1) for leaf in marked if isinstance(leaf, Tensor | np.ndarray)]
        if sorted(arrays) != list(marks):
            source, remedy = kernel.hybrid_source, "Pass each array itself, or in a tuple."
            raise source.error(source.tree, "an array is the default of a parameter, or is in a dict", remedy)
        numbers = [at for at, leaf in enumerate(leaves) if self.framework.is_number(leaf)]
        slots = {at: Slot(kind is arrays, index) for kind in (arrays, numbers) for index, at in enumerate(kind)}
        pattern = tuple(slots.get(at) or ConstantArgument(leaf) for at, leaf in enumerate(leaves))
        identity = kernel.hybrid_source, kernel.hybrid_strict, id(kernel.hybrid_owner), kernel._declared_kind
        operation = Operation(kernel, identity, outline, pattern, getattr(kernel, "derivations", ()))
        return operation, [leaves[at] for at in arrays], [leaves[at] for at in numbers]

    def _call(self, operation: Operation, arrays: Arrays, numbers: Sequence[Any]) -> tuple[Call, Derived, list[int]]:
        """With its translation, and the arrays that it writes."""
        framework, types = self.framework, list(map(self.framework.type_of, arrays))
        weak = tuple(index for index, array in enumerate(arrays) if framework.is_weak(array))
        weak = weak if weak and operation.kernel.func_type == "hybrid" else ()
        examples = [ArrayType(tuple(map(framework.example, shape)), dtype) for shape, dtype in types]
        values = list(map(framework.example, numbers))
        try:
            translation, leaves, _ = operation.then(Pure(weak, None)).translate(examples, values)
        except CompileError as error:
            if not weak or error.span is None:  # without a line, it says that a number's value is needed
                raise
            weak = ()  # the function wants them as tensors of rank 0
            translation, leaves, _ = operation.then(Pure(weak, None)).translate(examples, values)
        assert isinstance(translation, Derived)

        positions = [position for position, leaf in enumerate(leaves) if isinstance(leaf, StandIn)]
        written = list(map(positions.index, translation.written_positions))
        operation, outputs = operation.then(Pure(weak, tuple(written))), translation.program.outputs
        dtypes = tuple(framework.result_dtype(output.dtype) for output in outputs)
        if dtypes != tuple(output.dtype for output in outputs):
            operation = operation.then(Converted(dtypes))
        shapes: Sequence[Shape] = [tuple(evaluate(extent, {}) for extent in output.shape) for output in outputs]
        call = Call(operation, tuple(numbers), tuple(map(ArrayType, shapes, dtypes)), translation.is_current)

        fixed = [leaf for position, leaf in enumerate(leaves) if position not in translation.scalar_positions]
        compiled_in = [n for n, value in zip(numbers, values, strict=True) if any(value is leaf for leaf in fixed)]
        shapes = framework.general_shapes(call, types, compiled_in)
        return replace(call, results=tuple(map(ArrayType, shapes, dtypes))), translation, written


def _ignore(tensor: Tensor) -> None:
    """A Tensor that is not held is a constant, so Python may read it."""


def operator_of(function: Any) -> Callable[..., Any]:
    """A plain function, or source text, is taken to be a kernel's. Whatever else can be called is made of kernels."""
    return Kernel(function) if isinstance(function, FunctionType | MethodType) or not callable(function) else function
