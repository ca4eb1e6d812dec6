"""The steps that a tape records, and going back through them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from hybrid.dispatch.kernel import RECORDER, Kernel, compiled_translation, leaves_for, translation_for
from hybrid.errors import CompileError, HybridError
from hybrid.frontends.signature import Translation
from hybrid.tracing.grad.arithmetic import accumulate, copied, filled
from hybrid.tracing.grad.kernels import backward_of
from hybrid.tracing.grad.tracked import Stored, Version
from hybrid.tracing.jit.trees import leaves_of, map_leaves

Call = tuple[Sequence[Any], dict[str, Any]]  # arguments and keywords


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


def values_in(tree: Any) -> Any:
    return map_leaves(lambda leaf: leaf.value if isinstance(leaf, Stored) else leaf, tree)


def translation_of(kernel: Kernel, call: Call) -> Translation:
    return compiled_translation(kernel, *call) if RECORDER.get() is None else translation_for(kernel, *call)[0]


@dataclass
class KernelStep:
    kernel: Kernel  # in its pure form
    translation: Translation
    call: Call  # with a Stored for each array
    wanted: Sequence[int]
    inputs: Sequence[Version]
    results: Sequence[Version]
    is_protected: bool = False

    def protect(self, seeded: Sequence[int]) -> None:
        for stored in self._exposed(seeded):
            stored.protect()
        self.is_protected = True

    def pull(self, cotangents: dict[int, Any]) -> Sequence[Any]:
        if not self.translation.is_current():
            program, remedy = self.translation.program, "Pass that value as an argument."
            problem = f"a value that {program.name} captures has changed since the call that is being differentiated"
            raise CompileError(problem, program.span, remedy)
        if self.is_protected and self._exposed([*cotangents]):  # code for other sizes may read other arrays
            raise HybridError("this pullback needs an array that may have changed", remedy="Call `vjp` again.")
        back, call = self._backward(cotangents)
        args, kwargs = values_in(call)
        return tuple(back(*args, **kwargs))

    def _backward(self, cotangents: dict[int, Any]) -> tuple[Kernel, Call]:
        (args, kwargs), results = self.call, tuple(result.stored for result in self.results)
        return backward_of(self.kernel, self.wanted, cotangents), ((*args, results, (*cotangents.values(),)), kwargs)

    def _exposed(self, seeded: Sequence[int]) -> list[Stored]:
        """Of what the backward pass reads."""
        back, call = self._backward({number: self.results[number].stored.value for number in seeded})
        exposed = [leaf for leaf in leaves_of(call) if isinstance(leaf, Stored) and leaf.is_exposed]
        if not exposed:
            return []
        args, kwargs = values_in(call)
        leaves, positions = leaves_for(back, args, kwargs), translation_of(back, (args, kwargs)).input_positions
        read = {id(leaves[at]) for at in positions if at < len(leaves) - len(seeded)}
        return [stored for stored in exposed if id(stored.value) in read]


def protect(steps: Sequence[Step], ends: Iterable[Version]) -> list[Step]:
    """The steps that lead to the ends, made safe against later changes to any array."""
    needed, kept = set(ends), []
    for step in reversed(steps):
        if seeded := [number for number, result in enumerate(step.results) if result in needed]:
            step.protect(seeded)
            needed.update(step.inputs)
            kept.append(step)
    return kept[::-1]


def pull_back(steps: list[Step], seeds: Iterable[tuple[Version, Any]], sources: Sequence[Version]) -> list[Any]:
    """A new array for each source. It empties the list, so that each saved array goes as soon as it has been used."""
    totals: dict[Version, Any] = {}

    def add(terms: Iterable[tuple[Version, Any]]) -> None:
        for version, term in terms:
            totals[version] = accumulate(totals[version], term) if version in totals else term

    seeds = list(seeds)
    add(seeds)
    taken = {id(seed) for _, seed in seeds}
    while steps:
        step = steps.pop()
        if cotangents := {number: totals.pop(each) for number, each in enumerate(step.results) if each in totals}:
            add(zip(step.inputs, step.pull(cotangents), strict=True))
    gradients = []
    for source in sources:
        total = totals[source] if source in totals else filled(source.stored.value, 0)
        gradients.append(copied(total) if id(total) in taken else total)
        taken.add(id(total))
    return gradients
