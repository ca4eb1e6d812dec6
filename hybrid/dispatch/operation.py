"""A function with one nesting of its arguments: what a flat call runs. It keeps the function's specialisations."""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, lru_cache
from typing import Any, TypeVar

import numpy as np

from hybrid.dispatch import trees
from hybrid.dispatch.arguments import ArrayType, describe, leaf_key
from hybrid.dispatch.launcher import Launcher, unreadable_inputs
from hybrid.dispatch.shapes import Described, ShapeHistory, SizeClasses
from hybrid.dispatch.shortcuts import Shortcuts
from hybrid.driver import cache
from hybrid.driver.cache import Runnable, load, warn_about
from hybrid.errors import CompileError, ShapeError
from hybrid.frontends.script.source import Source
from hybrid.frontends.script.translate import translate
from hybrid.frontends.signature import Argument, NeedsValue, Result, Translation
from hybrid.ir.interpreter import evaluate
from hybrid.ir.traversal import touched
from hybrid.runtime import native
from hybrid.runtime.bounded import BoundedCache
from hybrid.runtime.cuda.array import first_device
from hybrid.runtime.cuda.device import Device

MOST_SPECIALISATIONS = 256
_MOST_LAUNCHERS = 4096
T = TypeVar("T")


@dataclass(frozen=True)
class Settings:
    """What all the operations of one kernel have alike."""

    source: Source
    parameters: tuple[str, ...]
    strict: bool
    copies_overlaps: bool  # an operand that overlaps a written one is copied first, as by NumPy's ufuncs
    shares_history: bool  # with other copies of the function, which changes only what is compiled


@dataclass(frozen=True)
class Derived(Translation):
    """Its program writes no input, and it returns every output as an array."""

    leaf_count: int = 0
    updated: tuple[int, ...] = ()  # the positions of the arguments that the function writes, whose new values come last
    function_returns: Result | tuple[Result, ...] | None = None
    residuals: int = 0  # its last outputs, which are for its backward pass
    whole: Derived | None = field(default=None, compare=False, repr=False)  # with the inputs that it does not read

    @cached_property
    def keeping(self) -> dict[tuple[int, ...], Operation | None]:
        """For each set of wanted gradients, the operation that also gives residuals, if any are worth it."""
        return {}


class Derivation:
    """One step from a program to another, such as its backward pass. It is plain data, which can be hashed.

    Any arrays that it adds follow the call's other leaves, and are dense. They are never described: their shapes
    follow from the others, and are checked.
    """

    def translated(self, translate: Callable[[Described], Translation], described: Described) -> Translation:
        """Has the steps before this one translate the arguments, as they should see them."""
        return translate(described)

    def derive(self, derived: Derived) -> Derived:
        """Its program has an input for every array of the call, in order."""
        raise NotImplementedError


class Specialisation:
    """The program for one description of the arguments, and its code on each device."""

    def __init__(self, whole: Translation) -> None:
        self.whole = whole
        self._executables: dict[Device | None, Runnable] = {}

    @cached_property
    def translation(self) -> Translation:
        """A derived program takes only the arrays that it reads, so that no others need be kept for it."""
        whole = self.whole
        if not isinstance(whole, Derived):
            return whole
        used = touched(whole.program.body)
        inputs = {b: at for b, at in zip(whole.program.inputs, whole.input_positions, strict=True) if b in used}
        program = replace(whole.program, inputs=(*inputs,))
        return replace(whole, program=program, input_positions=(*inputs.values(),), whole=whole)

    @cached_property
    def size_classes(self) -> SizeClasses:
        return SizeClasses(self.whole)

    def executable(self, device: Device | None) -> Runnable:
        if device not in self._executables:
            executable = load(self.translation.program, device)
            warn_about(executable.build)
            self._executables[device] = executable
        return self._executables[device]


class Operation:
    """It compares by identity. That of a traced function is a subclass."""

    is_traced = False

    def __init__(
        self, settings: Settings, treedef: trees.TreeDef, origin: tuple[Operation, Derivation] | None = None
    ) -> None:
        self.settings, self.treedef, self.origin = settings, treedef, origin
        self.name: str = settings.source.tree.name
        self.shortcuts = Shortcuts()
        counts = map(trees.leaf_count, treedef[2] if treedef else ())
        self._names = [name for name, count in zip(settings.parameters, counts, strict=True) for _ in range(count)]
        self._by_value = frozenset[int]()  # the positions of the numbers that some call has needed as constants
        # In place of a specialisation there may be the positions of the numbers whose values the frontend needs.
        self._specialisations = BoundedCache[Hashable, Specialisation | frozenset[int]](MOST_SPECIALISATIONS)
        self._launchers = BoundedCache[Hashable, Launcher](_MOST_LAUNCHERS)
        self._derived: dict[Hashable, Operation] = {}
        self.derivations: tuple[Derivation, ...] = (*origin[0].derivations, origin[1]) if origin else ()
        shared = settings.shares_history and (ast.dump(settings.source.tree), treedef, self.derivations)
        self._history = _shared_history(shared) if shared else ShapeHistory()

    def then(self, kind: Callable[..., Derivation], *settings: Hashable) -> Operation:
        """The operation that a derivation with these settings makes of this one."""
        if (derived := self._derived.get(key := (kind, settings))) is None:
            origin = self, kind(*settings)
            derived = self._derived.setdefault(key, type(self)(self.settings, self.treedef, origin))
        return derived

    def translate(self, leaves: Sequence[Any], by_value: Collection[int] = (), in_place: bool = False) -> Translation:
        """For these very shapes, and for dense arrays unless `in_place`. Nothing is compiled, and no array needs data.

        A number is left to run time unless its position is in `by_value`, or the program's structure depends on it.
        """
        with native.COMPILER_LOCK:
            translation = self._exactly(self._specialise, leaves, frozenset(by_value), in_place).translation
        if self.origin and not translation.program.sizes:  # or else the arguments stand for many shapes
            _require_inputs(translation, (), leaves)
        return translation

    def launcher(self, leaves: Sequence[Any]) -> Launcher:
        """The compiled code for leaves that have each array as its memory, all on one device."""
        launcher = self._launchers.get(self._key(leaves))
        if launcher is None or not launcher.translation.is_current():
            with native.COMPILER_LOCK:
                launcher = self._new_launcher(leaves)
                self._launchers[self._key(leaves)] = launcher  # by now the key may have more values in it
        return launcher

    def translation_for(self, leaves: Sequence[Any]) -> Translation:
        """What `launcher` would compile."""
        with native.COMPILER_LOCK:
            return self._chosen(leaves, lambda specialisation, _: specialisation.translation)

    def _new_launcher(self, leaves: Sequence[Any]) -> Launcher:
        return self._chosen(leaves, lambda specialisation, sizes: self._launcher_of(specialisation, sizes, leaves))

    def _chosen(self, leaves: Sequence[Any], use: Callable[[Specialisation, Sequence[int]], T]) -> T:
        try:
            while True:
                general, sizes = self._history.generalise(self._describe(leaves, by_value := self._by_value))
                if sizes and not self._is_tuned(leaves) and self._serves(general, sizes, leaves):
                    with suppress(CompileError, ShapeError):  # exact shapes may compile, or will say what is wrong
                        return use(self._specialise(general), sizes)
                exact = self._exactly(self._specialise, leaves, frozenset(), in_place=True)
                if self._by_value == by_value:  # or else the history has to be told of this call again
                    return use(exact, ())
        except (CompileError, ShapeError) as error:
            raise error.with_traceback(None) from None  # the message has the user's line; our frames would bury it

    def _serves(self, general: Described, sizes: Sequence[int], leaves: Sequence[Any]) -> bool:
        """False where the kernel needs exact shapes, to compile or to say what is wrong with them."""
        by_value = self._by_value
        try:
            classes = self._of_function(general).size_classes
        except (CompileError, ShapeError, NeedsValue):
            return False
        served = classes.serves(sizes, lambda: self._exactly(self._of_function, leaves, frozenset(), True).whole)
        return served and self._by_value == by_value

    def _exactly(
        self,
        find: Callable[[Described], Specialisation],
        leaves: Sequence[Any],
        by_value: frozenset[int],
        in_place: bool,
    ) -> Specialisation:
        """As on a new kernel, only the numbers that this call needs become constants."""
        while True:
            try:
                return find(self._describe(leaves, by_value, in_place))
            except NeedsValue as need:
                by_value |= need.positions
                if in_place:
                    self._by_value |= need.positions

    def _specialise(self, described: Described) -> Specialisation:
        known = self._specialisations.get(described)
        if isinstance(known, frozenset):
            raise NeedsValue(set(known))
        if known is None or not known.whole.is_current():
            try:
                known = self._specialisations[described] = Specialisation(self._translate(described))
            except NeedsValue as need:
                self._specialisations[described] = frozenset(need.positions)
                raise
        return known

    def _translate(self, described: Described) -> Translation:
        if self.origin is None:
            nested = trees.unflatten(self.treedef, described, plain=True)
            return self._run_frontend(dict(zip(self.settings.parameters, nested, strict=True)))
        parent, derivation = self.origin
        before = derivation.translated(lambda each: parent._specialise(each).whole, described)
        if not isinstance(before, Derived):
            parts = {each.name: getattr(before, each.name) for each in fields(Translation)}
            before = Derived(**parts, leaf_count=len(described))
        after = derivation.derive(before)
        return replace(after, returns=tuple(Result("output", number) for number in range(len(after.program.outputs))))

    def _of_function(self, described: Described) -> Specialisation:
        """The function's own, even where another program is derived from it."""
        if self.origin is None:
            return self._specialise(described)
        parent, derivation = self.origin
        found: list[Specialisation] = []

        def noted(arguments: Described) -> Translation:
            found.append(parent._of_function(arguments))
            return found[0].whole

        derivation.translated(noted, described)
        return found[0]

    def _run_frontend(self, arguments: dict[str, Argument]) -> Translation:
        return translate(self.settings.source, arguments, self.settings.strict)

    def _launcher_of(self, specialisation: Specialisation, sizes: Sequence[int], leaves: Sequence[Any]) -> Launcher:
        return self._bound(specialisation.translation, specialisation, sizes, leaves)

    def _bound(self, translation: Translation, code: Specialisation, sizes: Sequence[int], leaves: Any) -> Launcher:
        if self.origin:
            _require_inputs(translation, sizes, leaves)
        device = first_device(leaves)
        return Launcher(translation, code.executable(device), sizes, device, unreadable_inputs(translation, leaves))

    def _key(self, leaves: Sequence[Any]) -> Hashable:
        by_value = self._by_value
        return tuple([leaf_key(leaf, position in by_value) for position, leaf in enumerate(leaves)])

    def _describe(self, leaves: Sequence[Any], by_value: Collection[int], in_place: bool = True) -> Described:
        span = self._span
        named = enumerate(zip(leaves, self._names, strict=False))
        return tuple([describe(leaf, at, at in by_value, in_place, name, span) for at, (leaf, name) in named])

    @cached_property
    def _span(self) -> Any:
        return self.settings.source.span(self.settings.source.tree)

    def _is_tuned(self, leaves: Sequence[Any]) -> bool:
        return cache.is_tuned_for(self.settings.source.tree, leaves)

    def __repr__(self) -> str:
        return " of ".join([*(type(step).__name__ for step in self.derivations[:0:-1]), self.name])


@lru_cache(maxsize=MOST_SPECIALISATIONS)
def _shared_history(_: Hashable) -> ShapeHistory:
    return ShapeHistory()


def output_types(translation: Translation) -> tuple[ArrayType, ...]:
    """Of a translation for exact shapes."""
    outputs = translation.program.outputs
    return tuple(ArrayType(tuple(evaluate(n, {}) for n in output.shape), output.dtype.numpy) for output in outputs)


def _require_inputs(translation: Translation, sizes: Sequence[int], leaves: Sequence[Any]) -> None:
    program = translation.program
    values = {var.name: size for (var, _), size in zip(program.sizes, sizes, strict=True)}
    for buffer, position in zip(program.inputs, translation.input_positions, strict=True):
        wanted, leaf = ArrayType(tuple(evaluate(n, values) for n in buffer.shape), buffer.dtype.numpy), leaves[position]
        found = ArrayType.of(leaf) if hasattr(leaf, "shape") and not isinstance(leaf, np.generic) else repr(leaf)
        if found != wanted:
            problem = f"{program.name} needs an array of {wanted} for `{buffer.name}`, but is given {found}"
            raise ShapeError(problem, program.span, "Give it the shape and dtype of the result that it belongs to.")
