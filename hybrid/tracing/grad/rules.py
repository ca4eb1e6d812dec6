"""Gradients that the user gives: a `bprop` function, or none at all."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hybrid.dispatch.kernel import RECORDER
from hybrid.errors import CompileError, ShapeError, Span, user_span
from hybrid.tracing.grad.arithmetic import converted, copied, filled, is_array, is_float
from hybrid.tracing.grad.tape import Tape
from hybrid.tracing.grad.tracked import Stored, Tracked, Version
from hybrid.tracing.jit import trees


class Differentiator(ABC):
    """A RECORDER that leaves gradients to another framework, which must then be told of the user's rules."""

    @abstractmethod
    def stopped(self, leaf: Any) -> Any: ...

    @abstractmethod
    def with_bprop(
        self, name: str, forward: Callable[..., Any], bprop: Callable[..., Any], inputs: Sequence[Any]
    ) -> Any: ...


def stop_gradient(value: Any) -> Any:
    """The same tensor, or tensors, taken as a constant by every differentiation that is under way."""
    tape = RECORDER.get()
    if isinstance(tape, Differentiator):
        return trees.map_leaves(tape.stopped, value)
    if not isinstance(tape, Tape):
        return value

    def stopped(leaf: Any) -> Any:
        if not (tape.owns(leaf) or tape.is_active(leaf)):
            return stop_gradient(leaf)
        stored = tape.version(leaf).stored
        outer = stop_gradient(stored.value)
        return _kind(leaf)(tape, Version(stored if outer is stored.value else Stored(outer)))

    with tape.outside():
        return trees.map_leaves(stopped, value)


def with_bprop(name: str, forward: Callable[..., Any], bprop: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """Gives `forward(*inputs)`, whose gradient is `bprop(*inputs, out, dout)` for every tape that is recording."""
    tape = RECORDER.get()
    if isinstance(tape, Differentiator):
        return tape.with_bprop(name, forward, bprop, inputs)
    if not isinstance(tape, Tape):
        return forward(*inputs)
    leaves: list[Any] = []
    outline = trees.flatten(tuple(inputs), leaves)
    versions = {at: tape.version(leaf) for at, leaf in enumerate(leaves) if is_array(leaf)}
    ours = {at for at in versions if tape.owns(leaves[at]) or versions[at].is_active}
    active = [at for at in versions if versions[at].is_active]
    written: dict[int, int] = {}  # the position of each such input among the results

    def as_constants(*given: Any) -> Any:
        values = trees.leaves_of(given)
        starts = {at: Version(Stored(values[at], is_exposed=True)) for at in ours}
        stand_ins = [_kind(leaves[at])(tape, starts[at]) if at in ours else each for at, each in enumerate(values)]
        returned = tape.run(forward, trees.rebuild(outline, iter(stand_ins)), {})
        places = {id(result): place for place, result in enumerate(trees.leaves_of(returned))}
        for at in (at for at in ours if stand_ins[at].version is not starts[at]):
            if id(stand_ins[at]) not in places:
                problem = f"{name} writes an input that it does not return, so its `bprop` does not cover that"
                raise CompileError(problem, user_span(), "Return the input too.")
            written[at] = places[id(stand_ins[at])]
        return trees.map_leaves(lambda leaf: _constant(tape, leaf, name), returned)

    with tape.outside():
        for at in versions if active else ():
            tape.save(leaves[at], versions[at])
        values = (versions[at].stored.value if at in ours else leaf for at, leaf in enumerate(leaves))
        made: list[Any] = []
        made_outline = trees.flatten(with_bprop(name, as_constants, bprop, trees.rebuild(outline, values)), made)
        results = {at: Version(Stored(v), bool(active) and is_float(v)) for at, v in enumerate(made) if is_array(v)}
        if active:
            given = trees.rebuild(outline, (versions.get(at, leaf) for at, leaf in enumerate(leaves)))
            out = trees.rebuild(made_outline, (results.get(at, leaf) for at, leaf in enumerate(made)))
            tape.steps.append(BpropStep(name, bprop, given, out, user_span()))
        made = [Tracked(tape, results[at]) if at in results else leaf for at, leaf in enumerate(made)]
        for at, place in written.items():
            tape.write(leaves[at], results[place])
            made[place] = leaves[at]
    return trees.rebuild(made_outline, iter(made))


def _kind(leaf: Any) -> type[Tracked]:
    return type(leaf) if isinstance(leaf, Tracked) else Tracked


def _constant(tape: Tape, result: Any, name: str) -> Any:
    """A result as an array that nothing else can change."""
    if isinstance(result, float | np.floating):
        return np.array(result)
    if not is_array(result):
        return result
    if tape.is_active(result):
        problem = f"{name} uses a tensor that is being differentiated, but is not among the inputs of its `bprop`"
        raise CompileError(problem, user_span(), "Pass that tensor or Parameter as a positional input.")
    stored = tape.version(result).stored
    with tape.outside():
        stored.protect()
    return stored.value


@dataclass(frozen=True)
class BpropStep:
    name: str
    bprop: Callable[..., Any]
    arguments: tuple[Any, ...]  # these two have a Version for each array
    out: Any
    span: Span | None

    @property
    def inputs(self) -> list[Version]:
        return [version for version in _versions_in(self.arguments) if version.is_active]

    @property
    def results(self) -> list[Version]:
        return _versions_in(self.out)

    def protect(self, seeded: Sequence[int]) -> None:
        for version in _versions_in((self.arguments, self.out)):
            version.stored.protect()

    def pull(self, cotangents: dict[int, Any]) -> list[Any]:
        """It runs on a tape of its own, which keeps the function from changing what it is given."""
        tape, results = Tape(), enumerate(self.results)
        douts = {each: cotangents[n] if n in cotangents else filled(each.stored.value, 0) for n, each in results}

        def tracked(tree: Any, value_of: Callable[[Version], Any]) -> Any:
            return trees.map_leaves(lambda v: tape.track(value_of(v), False) if isinstance(v, Version) else v, tree)

        arguments = *tracked((*self.arguments, self.out), lambda v: v.stored.value), tracked(self.out, douts.get)
        try:
            returned = tape.run(self.bprop, arguments, {})
        finally:
            tape.is_open = False
        given = tuple(returned) if isinstance(returned, tuple | list) else (returned,)
        needed = max(number for number, each in enumerate(self.arguments) if _versions_in(each)) + 1
        if returned is None or not needed <= len(given) <= len(self.arguments):
            found = "nothing" if returned is None else f"{len(given)} gradient{'s' * (len(given) != 1)}"
            raise self._wrong(f"{found} for {len(self.arguments)} input{'s' * (len(self.arguments) != 1)}")
        gradients: list[Any] = []
        for number, (argument, gradient) in enumerate(zip(self.arguments, given, strict=False)):
            versions = trees.leaves_of(argument)
            parts = [None] * len(versions) if gradient is None else trees.leaves_of(gradient)
            if len(parts) != len(versions):
                raise self._wrong(f"{len(parts)} gradients for input {number}, which has {len(versions)} parts")
            for version, part in zip(versions, parts, strict=True):
                if isinstance(version, Version) and version.is_active:
                    gradients.append(self._fitted(tape, part, version.stored.value, number, gradients))
        return gradients

    def _fitted(self, tape: Tape, gradient: Any, like: Any, number: int, earlier: Sequence[Any]) -> Any:
        if gradient is None:
            return filled(like, 0)
        stored = tape.version(gradient if is_array(gradient) else np.asarray(gradient)).stored
        if (shape := stored.value.shape) != like.shape:
            raise self._wrong(f"the shape {shape} for input {number}, whose shape is {like.shape}")
        value = converted(stored.value, np.dtype(like.dtype.name))
        is_shared = stored.is_exposed or any(value is each for each in earlier)
        return copied(value) if is_shared and value is stored.value else value

    def _wrong(self, what: str) -> ShapeError:
        remedy = "Return a tuple with one gradient for each input, in that input's shape."
        return ShapeError(f"the bprop of {self.name} gives {what}", self.span, remedy)


def _versions_in(tree: Any) -> list[Version]:
    return [leaf for leaf in trees.leaves_of(tree) if isinstance(leaf, Version)]
