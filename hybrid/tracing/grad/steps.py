"""The steps that a tape records, and going back through them. Its own arithmetic is kernels too, so it is traced."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from hybrid.array.functions import launch
from hybrid.array.tensor import Tensor
from hybrid.array.tracer import Tracer
from hybrid.dispatch.call import INTERCEPTOR, Call
from hybrid.dispatch.operation import Operation
from hybrid.dispatch.placement import foreign_library, place
from hybrid.dispatch.shortcuts import Direct
from hybrid.errors import CompileError, HybridError
from hybrid.frontends.signature import Translation
from hybrid.ir.dtypes import is_bfloat16
from hybrid.tracing.derivations import Backward

_SMALL = 4096  # elements. Copying so few is quicker than finding out whether they are read
_NATIVE = (np.ndarray, Tensor)
_SMALLEST_COMPILED = 1 << 18  # elements. NumPy copies or fills fewer before threads would have started


@dataclass(eq=False, slots=True)
class Stored:
    """An array that a backward pass may need. We never write to it, but if it is exposed someone else might."""

    value: Any
    is_exposed: bool = False

    def protect(self) -> None:
        if self.is_exposed:
            same = self.value.traced_by.snapshot(self.value) if isinstance(self.value, Tracer) else None
            self.value, self.is_exposed = copied(self.value) if same is None else same, False


@dataclass(eq=False, slots=True)
class Version:
    """A tensor between two writes."""

    stored: Stored
    is_active: bool = False  # it depends on something whose gradient is wanted


class Step(Protocol):
    @property
    def inputs(self) -> Sequence[Version]:
        """Only the active ones."""

    @property
    def results(self) -> Sequence[Version]: ...

    def protect(self, seeded: Sequence[int]) -> None:
        """Copies what is exposed, if the backward pass from these results reads it."""

    def pull(self, cotangents: dict[int, Any]) -> Sequence[Any]:
        """From the cotangents of some results, by their numbers, to a new array for each input."""


def values_of(leaves: Iterable[Any]) -> list[Any]:
    return [leaf.value if type(leaf) is Stored else leaf for leaf in leaves]


def translation_of(operation: Operation, leaves: Sequence[Any]) -> Translation:
    """That of the code that a call would now run."""
    if INTERCEPTOR.get():
        return operation.translate(leaves)
    shortcut = operation.shortcuts.get(operation.shortcuts.fingerprint(tuple(leaves)))
    if type(shortcut) is Direct and shortcut.translation.is_current():
        return shortcut.translation
    return operation.launcher(place(leaves, operation.roaming)[0]).translation


@dataclass(slots=True)
class KernelStep:
    operation: Operation  # in its pure form
    translation: Translation
    saved: Sequence[Any]  # its leaves and then its results, with a Stored for each array
    wanted: tuple[int, ...]
    inputs: Sequence[Version]
    results: Sequence[Version]
    keeping: Operation | None = None  # what was called in its place, if that gave residuals
    residuals: Sequence[Any] = ()
    has_exposed: bool = False  # some were left unprotected, as not being read

    def protect(self, seeded: Sequence[int]) -> None:
        for leaf in self.saved:
            if type(leaf) is Stored and leaf.is_exposed:
                if type(leaf.value) is np.ndarray and leaf.value.size <= _SMALL and not INTERCEPTOR.get():
                    leaf.value, leaf.is_exposed = leaf.value.copy(), False
                else:
                    self.has_exposed = True
        for stored in self._exposed(seeded) if self.has_exposed else ():
            stored.protect()

    def pull(self, cotangents: dict[int, Any]) -> Sequence[Any]:
        if not self.translation.is_current():
            program, remedy = self.translation.program, "Pass that value as an argument."
            problem = f"a value that {program.name} captures has changed since the call that is being differentiated"
            raise CompileError(problem, program.span, remedy)
        if self.has_exposed and self._exposed([*cotangents]):  # code for other sizes may read other arrays
            raise HybridError("this pullback needs an array that may have changed", remedy="Call `vjp` again.")
        return self._backward(cotangents).dispatch()  # type: ignore[no-any-return]

    def forward(self) -> Call:
        """The call that was made."""
        return Call(self.keeping or self.operation, values_of(self.saved[: -len(self.results)]))

    def backward_from(self, seeded: Sequence[int]) -> Call:
        """Not to be run: the results stand in for their cotangents."""
        return self._backward({number: self.results[number].stored.value for number in seeded})

    def _backward(self, cotangents: dict[int, Any]) -> Call:
        """Residuals have no gradients, so a call that may be differentiated in its turn does without them."""
        operation, leaves, reuse = self.operation, values_of(self.saved), True
        if self.keeping and INTERCEPTOR.get():
            leaves, reuse = leaves[: -len(self.results)], False
        elif self.keeping:
            operation, leaves = self.keeping, [*leaves, *self.residuals]
        return Call(operation.then(Backward, self.wanted, (*cotangents,), reuse), [*leaves, *cotangents.values()])

    def _exposed(self, seeded: Sequence[int]) -> list[Stored]:
        """Of what the backward pass reads."""
        saved = self.saved
        if not (exposed := [at for at, leaf in enumerate(saved) if type(leaf) is Stored and leaf.is_exposed]):
            return []
        call = self.backward_from(seeded)
        read = set(translation_of(call.operation, call.leaves).input_positions)
        if self.keeping:  # a later call may have to do without the residuals
            arguments = range(len(saved) - len(self.results))
            read = {*arguments, *(() if INTERCEPTOR.get() else read)}
        return [saved[at] for at in exposed if at in read]


def leading_to(steps: Sequence[Step], ends: Iterable[Version]) -> Iterator[tuple[Step, list[int]]]:
    """From last to first, each with the numbers of the results that get a cotangent."""
    needed = set(ends)
    for step in reversed(steps):
        if seeded := [number for number, result in enumerate(step.results) if result in needed]:
            needed.update(step.inputs)
            yield step, seeded


def protect(steps: Sequence[Step], ends: Iterable[Version]) -> list[Step]:
    """The steps that lead to the ends, made safe against later changes to any array."""
    kept = []
    for step, seeded in leading_to(steps, ends):
        step.protect(seeded)
        kept.append(step)
    return kept[::-1]


def pull_back(steps: list[Step], ends: Sequence[Version | None], seeds: Sequence[Any]) -> dict[Version | None, Any]:
    """The gradient of each version that no step made, where that is not zero.

    It empties the list, so that each saved array goes as soon as it has been used.
    """
    totals: dict[Version | None, Any] = {}
    versions, terms = ends, seeds
    while True:
        for version, term in zip(versions, terms, strict=True):
            if term is not None:
                totals[version] = accumulate(totals[version], term) if version in totals else term
        if not steps:
            return totals
        step, versions, terms = steps.pop(), (), ()
        if cotangents := {number: totals.pop(each) for number, each in enumerate(step.results) if each in totals}:
            versions, terms = step.inputs, step.pull(cotangents)


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, _NATIVE) or ((library := foreign_library(leaf)) is not None and not library.is_key(leaf))


def is_float(array: Any) -> bool:
    return array.dtype.kind == "f" or is_bfloat16(array.dtype)


def native(array: Any) -> Any:
    """A NumPy array or a Tensor with the same memory."""
    return Tensor(library.borrow(array)) if (library := foreign_library(array)) else array


def converted(value: Any, dtype: np.dtype[Any]) -> Any:
    return value if value.dtype == dtype else launch("convert", np.array, value, dtype=dtype.name)


def copied(value: Any) -> Any:
    if _is_small(value):
        return Tensor.wrap(value.storage().copy()) if isinstance(value, Tensor) else value.copy()
    return launch("copy", np.array, value)


def filled(like: Any, number: int) -> Any:
    return (
        np.full(like.shape, number, like.dtype.name) if _is_small(like) else launch("fill", np.full_like, like, number)
    )


def _is_small(value: Any) -> bool:
    return INTERCEPTOR.get() is None and value.size < _SMALLEST_COMPILED and value.device == "cpu"


def accumulate(total: Any, term: Any) -> Any:
    return launch("accumulate", np.add, total, term)
