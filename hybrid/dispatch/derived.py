"""Kernels whose program is made from another kernel's, such as its backward pass. They are called like any other."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from hybrid.dispatch import arguments
from hybrid.dispatch.call import BoundCall
from hybrid.dispatch.dispatch import Dispatcher
from hybrid.dispatch.kernel import Kernel
from hybrid.dispatch.shapes import Arguments
from hybrid.dispatch.tracing import TracedVariants, TracingDispatcher, interpret_program
from hybrid.dispatch.variants import MOST_VARIANTS, Variants, remember
from hybrid.errors import CompileError, ShapeError
from hybrid.frontends.signature import Argument, Result, Translation
from hybrid.ir.interpreter import evaluate
from hybrid.ir.traversal import touched
from hybrid.runtime import native


@dataclass(frozen=True)
class Derived(Translation):
    """Its program writes no input, and it returns every output as an array."""

    next_position: int = 0  # the first that no argument has
    written_positions: tuple[int, ...] = ()  # of the arguments that the function writes, whose new values come last
    function_returns: Result | tuple[Result, ...] | None = None

    @staticmethod
    def of(translation: Translation, described: Arguments) -> Derived:
        parts = {field.name: getattr(translation, field.name) for field in fields(Translation)}
        return Derived(**parts, next_position=sum(1 for _ in each_argument(tuple(described.values()))))


def each_argument(argument: Argument) -> Iterator[Argument]:
    if isinstance(argument, tuple):
        for item in argument:
            yield from each_argument(item)
    else:
        yield argument


class Derivation:
    """One step from a program to another. It is plain data, which can be hashed and pickled."""

    extra_parameters: ClassVar[int] = 0  # each is a tuple of dense arrays, given after the positional arguments

    def translated(self, translate: Callable[[Arguments], Translation], described: Arguments) -> Translation:
        """Has the frontend run, through the steps before this one, on the arguments as they should see them."""
        return translate(described)

    def derive(self, derived: Derived, described: Arguments) -> Derived:
        """Its program has an input for every array of the call, in order."""
        raise NotImplementedError


class _DerivedVariants(Variants):
    """The extra arguments are never described: their shapes follow from the others, and are checked."""

    derivations: tuple[Derivation, ...]
    shared: dict[Hashable, Translation]

    def translate_exactly(self, values: Sequence[Any], *args: Any, **kwargs: Any) -> Translation:
        translation = super().translate_exactly(values, *args, **kwargs)
        if not translation.program.sizes:  # or else the arguments stand for many shapes
            _require_inputs(translation, (), arguments.leaves_of(values))
        return translation

    def _describe(self, values: Sequence[Any], *args: Any, **kwargs: Any) -> Arguments:
        return super()._describe(values[: len(self._parameters)], *args, **kwargs)

    def _run_frontend(self, described: Arguments) -> Translation:
        translate: Callable[[Arguments], Translation] = self._translate_once
        for derivation in self.derivations:
            translate = partial(derivation.translated, translate)
        return translate(described)

    def _translate(self, described: Arguments) -> Translation:
        derived = Derived.of(self._run_frontend(described), described)
        for derivation in self.derivations:
            derived = derivation.derive(derived, described)
        used = touched(derived.program.body)
        inputs = {b: at for b, at in zip(derived.program.inputs, derived.input_positions, strict=True) if b in used}
        program = replace(derived.program, inputs=(*inputs,))
        returns = tuple(Result("output", number) for number in range(len(program.outputs)))
        return replace(derived, program=program, input_positions=(*inputs.values(),), returns=returns)

    def _translate_once(self, described: Arguments) -> Translation:
        """A backward pass starts from the very program that ran, even if tracing again would give another."""
        known = self.shared.get(key := (type(self), *described.items()))
        if known is None or not known.is_current():
            known = super()._translate(described)
            with native.COMPILER_LOCK:
                remember(self.shared, key, known, MOST_VARIANTS)
        return known

    def _bind(self, values: Sequence[Any], leaves: Sequence[Any], *args: Any) -> BoundCall:
        call = super()._bind(values, leaves, *args)
        _require_inputs(call.translation, call.extents.sizes, leaves)
        return call


def _require_inputs(translation: Translation, sizes: Sequence[int], leaves: Sequence[Any]) -> None:
    program = translation.program
    values = {var.name: size for (var, _), size in zip(program.sizes, sizes, strict=True)}
    for buffer, position in zip(program.inputs, translation.input_positions, strict=True):
        shape, leaf = tuple(evaluate(n, values) for n in buffer.shape), leaves[position]
        is_array = hasattr(leaf, "shape") and not isinstance(leaf, np.generic)
        if not is_array or leaf.shape != shape or leaf.dtype.newbyteorder("=") != buffer.dtype.numpy:
            found = f"{leaf.dtype} {leaf.shape}" if is_array else repr(leaf)
            problem = f"{program.name} needs a {buffer.dtype} array {shape} for `{buffer.name}`, but is given {found}"
            raise ShapeError(problem, program.span, "Give it the shape and dtype of the result that it belongs to.")


class _DerivedDispatcher(Dispatcher):
    variants_type = _DerivedVariants

    def follow(self, derivations: tuple[Derivation, ...], shared: dict[Hashable, Translation]) -> None:
        assert isinstance(self._variants, _DerivedVariants)
        self._variants.derivations, self._variants.shared = derivations, shared
        self._extras = sum(derivation.extra_parameters for derivation in derivations)
        if self._extras:
            self._positional_count = -1

    def interpret(self, owner: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return interpret_program(self, owner, args, kwargs)

    def declare(self, owner: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        raise CompileError("te tensors have no gradients", remedy="Call it on arrays.")

    def values(self, owner: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        count = len(args) - self._extras
        return [*super().values(owner, args[:count], kwargs), *args[count:]]


class _DerivedTracedVariants(_DerivedVariants, TracedVariants):
    pass


class _DerivedTracingDispatcher(_DerivedDispatcher, TracingDispatcher):
    variants_type = _DerivedTracedVariants


class DerivedKernel(Kernel):
    """Making one costs little: its compiled code is kept by the kernel that it comes from."""

    derivations: tuple[Derivation, ...]

    @staticmethod
    def of(kernel: Kernel, derivation: Derivation) -> DerivedKernel:
        derivations = (*getattr(kernel, "derivations", ()), derivation)
        derived = object.__new__(DerivedKernel)
        dispatchers = kernel._derived_dispatchers.setdefault(derivations, {})
        vars(derived).update(vars(kernel), derivations=derivations, _dispatchers=dispatchers)
        return derived

    def _new_dispatcher(self) -> Dispatcher:
        make = _DerivedDispatcher if self.func_type == "hybrid" else _DerivedTracingDispatcher
        dispatcher = make(self.hybrid_source, self.func_type, self.hybrid_strict, self.hybrid_owner is not None)
        dispatcher.follow(self.derivations, self._derived_translations)
        return dispatcher

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"derivations": self.derivations}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.derivations = state["derivations"]

    def __repr__(self) -> str:
        return f"<{' of '.join(map(repr, reversed(self.derivations)))} of {super().__repr__()[1:]}"
