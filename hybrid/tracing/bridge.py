"""Runs a kernel, or a function made of kernels, on a framework's arrays. Each call becomes one of its operators.

That is a pure call, of a list of arrays. Batching or differentiating one gives another, so transformations nest freely.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from types import FunctionType, MethodType
from typing import Any, NoReturn

import numpy as np

from hybrid.array import views
from hybrid.array.tensor import Tensor
from hybrid.array.tracer import Trace, Tracer
from hybrid.dispatch import trees
from hybrid.dispatch.arguments import ArrayType
from hybrid.dispatch.call import Call, PythonCall, eagerly
from hybrid.dispatch.complex_numbers import Splitter, giving_pairs, is_complex, on_pairs
from hybrid.dispatch.kernel import Kernel
from hybrid.dispatch.operation import Derived, Operation, output_types, require_known_shapes
from hybrid.errors import CompileError, user_span
from hybrid.frontends.signature import ConstantArgument, Translation
from hybrid.ir.dtypes import INT64
from hybrid.tracing.derivations import Backward, Batched, pure_form
from hybrid.tracing.rules import GradientRule

ARRAY, NUMBER = "array", "number"  # the leaves that come with each call
Pattern = tuple[str | ConstantArgument, ...]
Arrays = Sequence[Any]
_NATIVE = (Tensor, np.ndarray)


@dataclass(frozen=True)
class PureCall:
    """Everything but the arrays. Those are the function's, in order, and then the derivations' own."""

    operation: Operation
    pattern: Pattern
    numbers: tuple[Any, ...] = field(compare=False)
    results: tuple[ArrayType, ...]
    is_current: Callable[[], bool]  # whether what the kernel captured is as it was when the first call was made
    spelling: str = ""  # of the numbers, where calls are compared: it tells 1 from 1.0, and 0.0 from -0.0

    def __repr__(self) -> str:
        return repr(self.operation)

    def on(self, arrays: Sequence[Any], numbers: Sequence[Any] | None = None) -> Call:
        if self.pattern.count(ARRAY) == len(self.pattern):
            return Call(self.operation, arrays)
        given = {ARRAY: iter(arrays), NUMBER: iter(self.numbers if numbers is None else numbers)}
        leaves = [next(given[leaf]) if isinstance(leaf, str) else leaf.value for leaf in self.pattern]
        return Call(self.operation, [*leaves, *given[ARRAY]])

    def translate(self, types: Sequence[ArrayType], numbers: Sequence[Any]) -> tuple[Translation, list[int]]:
        """For dense arrays. With it comes which array each of the program's inputs is."""
        leaves = self.on(types, numbers).leaves
        translation = self.operation.translate(leaves)
        positions = [at for at, leaf in enumerate(leaves) if isinstance(leaf, ArrayType)]
        return translation, list(map(positions.index, translation.input_positions))

    @property
    def float_results(self) -> tuple[int, ...]:
        return tuple(index for index, result in enumerate(self.results) if result.is_float)

    def batched(self, size: int, mapped: Sequence[bool]) -> PureCall:
        results = tuple(ArrayType((size, *each.shape), each.dtype) for each in self.results)
        return replace(self, operation=self.operation.then(Batched, size, tuple(mapped)), results=results)

    def backward(
        self, types: Sequence[ArrayType], wanted: Sequence[int], seeded: Sequence[int], reuse: bool
    ) -> PureCall:
        """Takes this call's arrays, its results if `reuse`, and a cotangent for each seeded one. Gives gradients."""
        operation = self.operation.then(Backward, tuple(wanted), tuple(seeded), reuse)
        return replace(self, operation=operation, results=tuple(types[index] for index in wanted))

    def tangent(self, types: Sequence[ArrayType], varying: Sequence[int], reuse: bool) -> PureCall:
        """Forward mode. A backward pass is linear in its cotangents, so its own backward pass is the transpose of it.

        Takes this call's arrays, its results if `reuse`, zeros like each float result, and a tangent for each varying
        array. Gives a tangent for each float result.
        """
        given = [*types, *(self.results if reuse else ())]
        cotangents = [self.results[index] for index in self.float_results]
        pullback = self.backward(types, varying, self.float_results, reuse)
        wanted = range(len(given), len(given) + len(cotangents))
        return pullback.backward([*given, *cotangents], wanted, range(len(varying)), reuse=False)

    def require_current(self, remedy: str) -> None:
        if not self.is_current():
            source = self.operation.settings.source
            problem = f"a value that {self.operation.name} captures has changed since it was called"
            raise source.error(source.tree, problem, remedy)


class _Held(Tracer):
    """Python may do anything with an extent, so a symbol is tied to its value only once Python looks at it."""

    traced_by: Bridge

    def __init__(self, trace: Bridge, value: Any, is_scalar: bool = False) -> None:
        self.traced_by, self.value, self.is_scalar = trace, value, is_scalar

    @cached_property
    def _array(self) -> views.Ghost:  # type: ignore[override]
        return self.traced_by.ghost_of(self.value)


class Bridge(Trace, ABC):
    """A tracer's value is one of the framework's arrays. A subclass says what only its framework can."""

    hides_values = True

    def __init__(self, protected: str = "") -> None:
        """`protected` names what has a `bprop`, if the function is a part of that. It may then write no argument."""
        super().__init__()
        self._protected = protected
        self._arguments: dict[int, tuple[Any, Tracer]] = {}

    @abstractmethod
    def is_array(self, leaf: Any) -> bool:
        """Whether it is one of the framework's."""

    @abstractmethod
    def type_of(self, array: Any) -> ArrayType: ...

    @abstractmethod
    def constant(self, array: Any) -> Any:
        """A NumPy array or a Tensor, as one of the framework's."""

    @abstractmethod
    def apply(self, call: PureCall, arrays: Arrays, written: Sequence[int]) -> Arrays:
        """The call's results. The last are the `written` arrays' new values, or those arrays themselves."""

    @abstractmethod
    def assigned(self, argument: Any, new: Any) -> Any:
        """What stands for an argument once it has been given this value."""

    @abstractmethod
    def stopped(self, array: Any) -> Any:
        """The same values, with no gradient."""

    @abstractmethod
    def with_gradient(
        self, forward: Callable[[Arrays], Arrays], backward: Callable[[Arrays, Arrays, Arrays], Arrays], arrays: Arrays
    ) -> Arrays:
        """`forward(arrays)`, whose gradients are `backward(arrays, results, cotangents)`. One may be None."""

    @abstractmethod
    def key(self, generator: Any) -> Any:
        """The framework's array of two uint32, for one call."""

    def captured(self, array: Any) -> Any:
        """A NumPy array that a kernel captures, as one of the framework's."""
        return self.constant(array)

    def require_shapes(self, translation: Derived, arrays: Arrays) -> None:
        """Refuses results whose lengths depend on data, unless the call is made at once."""
        require_known_shapes(translation, "a framework that traces or transforms it")

    def is_number(self, leaf: Any) -> bool:
        return type(leaf) is float or (type(leaf) is int and INT64.holds(leaf))

    def is_weak(self, array: Any) -> bool:
        """Whether it stands for a Python number."""
        return False

    def example(self, number: Any) -> Any:
        """A value that an extent or a number can have, if it is a symbol."""
        return number

    def as_operator(self, call: PureCall, types: Sequence[ArrayType], compiled_in: Sequence[Any]) -> PureCall:
        """The call with the results that the framework would have. Its own are those for the examples."""
        return call

    def ghost_of(self, array: Any) -> views.Ghost:
        kind = self.type_of(array)
        return views.ghost(kind.dtype, tuple(map(int, kind.shape)))

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The function is given tracers for the framework's arrays, and its own tensors become such arrays."""
        splitter = Splitter()
        given = splitter.split((args, kwargs), lambda leaf: self.is_array(leaf) and is_complex(leaf))
        return splitter.returned(self.run_real(partial(on_pairs, function), *given))

    def run_call(self, call: Call) -> Any:
        """Of a kernel that has been given the framework's arrays, outside any bridge."""
        return Splitter(call.given).joined(self.run_real(partial(giving_pairs, _made, call), call.given, {}))

    def run_real(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The same, for one that takes and gives any complex arrays in pairs."""
        args, kwargs = trees.map_leaves(self._held, (args, kwargs))
        with self:
            results, treedef = trees.flatten(function(*args, **kwargs))
            arrays = [self._array(self.read(leaf)) if isinstance(leaf, Tensor) else leaf for leaf in results]
        if any(
            held.value is not array and not any(held is x for x in results) for array, held in self._arguments.values()
        ):
            problem = "JAX's arrays never change, so a write to an argument that is not returned would be lost"
            raise CompileError(problem, user_span(), "Return the arguments that it writes, and use those.")
        return trees.unflatten(treedef, arrays)

    def contents(self, tracer: Tracer) -> NoReturn:
        remedy = "Only kernels and `ops` become the framework's operators. Compute this with them, or outside."
        raise CompileError("Python asks for the contents of a tensor that a framework holds", user_span(), remedy)

    def device_of(self, tracer: Tracer) -> str:
        return "cpu"

    def described(self, operation: Operation, leaves: Sequence[Any]) -> tuple[PureCall, Derived, dict[int, Any]]:
        """With its translation, and the framework's array for each position that has one."""
        leaves = [
            self.captured(x) if at in operation.roaming and type(x) is np.ndarray else x for at, x in enumerate(leaves)
        ]
        arrays = {at: self._array(x) for at, x in enumerate(leaves) if isinstance(x, _NATIVE) or self.is_array(x)}
        numbers = {at: leaf for at, leaf in enumerate(leaves) if self.is_number(leaf)}
        types = {at: self.type_of(array) for at, array in arrays.items()}
        examples = list(map(self.example, leaves))
        for at, kind in types.items():
            examples[at] = ArrayType(tuple(map(self.example, kind.shape)), kind.dtype)
        weak = tuple([at for at, array in arrays.items() if self.is_weak(array)])
        _, operation, translation = pure_form(operation, weak, lambda form: form.translate(examples))
        self.require_shapes(translation, [*arrays.values()])
        kinds = dict.fromkeys(arrays, ARRAY) | dict.fromkeys(numbers, NUMBER)
        pattern = tuple([kinds.get(at) or ConstantArgument(leaf) for at, leaf in enumerate(leaves)])
        call = PureCall(operation, pattern, (*numbers.values(),), output_types(translation), translation.is_current)
        compiled_in = [number for at, number in numbers.items() if at not in translation.scalar_positions]
        return self.as_operator(call, [*types.values()], compiled_in), translation, arrays

    def pure(self, call: Call, leaves: list[Any]) -> tuple[Derived, Callable[[], list[Tracer]]]:
        with eagerly():
            made, translation, arrays = self.described(call.operation, leaves)
        targets = [call.leaves[at] for at in translation.updated]
        for target in (*targets, *(call.out or ())):
            self._require_writable(translation.program.name, target)
        # A function's own tensors just move on, since an earlier call's backward pass may need their old values.
        is_seen = bool(targets) and all(map(self._is_argument, targets))
        written = [[*arrays].index(at) for at in translation.updated if is_seen]

        def run() -> list[Tracer]:
            with eagerly():
                return [_Held(self, result) for result in self.apply(made, [*arrays.values()], written)]

        return translation, run

    def rebind(self, target: Any, new: Tracer) -> None:
        is_changed = self._is_argument(target) and target.value is not new.value
        target.value = self.assigned(target.value, new.value) if is_changed else new.value

    def call_python(self, call: PythonCall) -> NoReturn:
        problem = f"{call.name} is plain Python, which cannot be a framework's operator"
        raise CompileError(problem, user_span(), "Write it as a kernel, or call it outside.")

    def draw_key(self, generator: Any) -> Tracer:
        return _Held(self, self.key(generator))

    def stop_gradient(self, leaf: Any) -> Any:
        return _Held(self, self.stopped(self._array(self.read(leaf))), getattr(leaf, "is_scalar", False))

    def custom_gradient(self, rule: GradientRule, inputs: Sequence[Any]) -> Any:
        leaves, treedef = trees.flatten(tuple(inputs))
        held = {at: self._array(self.read(leaf)) for at, leaf in enumerate(leaves) if isinstance(leaf, Tracer)}
        floats = [at for at, array in held.items() if self.type_of(array).is_float]
        constants, positions, kind = (
            [None if at in held else leaf for at, leaf in enumerate(leaves)],
            [*held],
            type(self),
        )
        nesting: trees.TreeDef = None
        returned: list[Any] = []  # for each result: whether it is a scalar, and its position if it is an input

        def given(arrays: Arrays) -> Any:
            own = dict(zip(positions, arrays, strict=True))
            return trees.unflatten(treedef, (own.get(at, leaf) for at, leaf in enumerate(constants)))

        def noted(*arguments: Any) -> Any:
            places, results = {id(x): at for at, x in enumerate(trees.leaves_of(arguments))}, rule.forward(*arguments)
            returned[:] = [(getattr(x, "is_scalar", False), places.get(id(x))) for x in trees.leaves_of(results)]
            return results

        def forward(arrays: Arrays) -> Arrays:
            nonlocal nesting
            results, nesting = trees.flatten((bridge := kind(rule.name)).run_real(noted, given(arrays), {}))
            if not all(map(bridge.is_array, results)):
                raise CompileError(
                    f"{rule.name} has a `bprop`, but returns what is no tensor", rule.span, "Leave it out."
                )
            return results

        def backward(arrays: Arrays, results: Arrays, cotangents: Arrays) -> Arrays:
            out, dout = (trees.unflatten(nesting, each) for each in (results, cotangents))
            made = (bridge := kind(rule.name)).run_real(rule.gradients, (floats, given(arrays), out, dout), {})
            gradients = {at: bridge._array(each) for at, each in zip(floats, made, strict=True) if each is not None}
            return list(map(gradients.get, positions))

        with eagerly():
            results = self.with_gradient(forward, backward, [*held.values()])
        made = [_Held(self, result, is_scalar) for result, (is_scalar, _) in zip(results, returned, strict=True)]
        for result, (_, at) in zip(made, returned, strict=True):
            if at in held:
                self.note_passed_through(rule.name, result, leaves[at])
        return trees.unflatten(nesting, made)

    def _held(self, leaf: Any) -> Any:
        if not self.is_array(leaf):
            return leaf
        if id(leaf) not in self._arguments:
            self._arguments[id(leaf)] = leaf, _Held(self, leaf)
        return self._arguments[id(leaf)][1]

    def _is_argument(self, tensor: Any) -> bool:
        return any(held is tensor for _, held in self._arguments.values())

    def _array(self, tensor: Any) -> Any:
        if self.owns(tensor):
            return tensor.value
        if isinstance(tensor, Tracer) and tensor.traced_by.hides_values:
            remedy = "Pass it in as a positional argument."
            raise CompileError("this tensor belongs to another call, or to no input of a `bprop`", user_span(), remedy)
        return tensor if self.is_array(tensor) else self.constant(tensor)

    def _require_writable(self, name: str, target: Any) -> None:
        if not (self.owns(target) and self.owns(target.root)):
            remedy = "Pass it in as one of the framework's arrays."
            raise CompileError(f"{name} writes an array that the framework does not hold", user_span(), remedy)
        if self._protected and self._is_argument(target.root):
            problem = f"{name} writes an argument of {self._protected} or of its `bprop`"
            raise CompileError(problem, user_span(), "Write to a new tensor.")


def _made(call: Call, *given: Any) -> Any:
    return call.on(given).dispatch()


def operator_of(function: Any) -> Callable[..., Any]:
    """A plain function, Numba's too, or source text is a kernel's. All else that can be called is made of kernels."""
    is_plain = isinstance(function, FunctionType | MethodType) or hasattr(function, "py_func")
    return Kernel(function) if is_plain or not callable(function) else function
