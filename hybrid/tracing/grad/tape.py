"""Runs a function's kernel calls as they come, and notes those that a gradient must go back through."""

from __future__ import annotations

import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from types import FrameType
from typing import Any, NoReturn

import numpy as np

from hybrid.array import indexing
from hybrid.array.tensor import Tensor
from hybrid.array.tracer import Trace, Tracer
from hybrid.dispatch import trees
from hybrid.dispatch.call import Call, PythonCall, eagerly
from hybrid.dispatch.operation import Derived, require_known_shapes
from hybrid.dispatch.placement import storage_of
from hybrid.errors import CompileError, user_span
from hybrid.runtime.cuda.array import Storage
from hybrid.tracing.derivations import pure_form, with_residuals
from hybrid.tracing.grad.aliases import Aliases, share_memory
from hybrid.tracing.grad.steps import (
    KernelStep,
    Step,
    Stored,
    Version,
    converted,
    copied,
    filled,
    is_array,
    is_float,
    native,
    translation_of,
    values_of,
)
from hybrid.tracing.rules import GradientRule, stop_gradient

_ESCAPE = "Python asks for the contents of a tensor that is being differentiated"
_ONLY_KERNELS = (
    "Only kernels and `ops` are differentiated, so its gradient would be lost. Compute this with them, "
    'make it an `ops.Custom(func_type="pyfunc")` with a `bprop`, or apply `ops.stop_gradient` first.'
)
_NO_ALIASES = Aliases(None, ())


class Number(Tracer):
    """Stands for a Python float: it takes the dtype of the tensors that it meets, and stays a number among numbers."""

    is_weak = True

    def __bool__(self) -> bool:
        return bool(self != 0)


def _among_numbers(operator: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Number, *others: Any) -> Any:
        result = operator(self, *others)
        if self.traced_by.is_open and all(type(other) in (bool, int, float, Number) for other in others):
            return Number(result.traced_by, result.value, result, is_scalar=True)
        return result

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "pos", "abs"):
    for _method in {f"__{_name}__", f"__r{_name}__"}.intersection(dir(Tensor)):
        setattr(Number, _method, _among_numbers(getattr(Tensor, _method)))


class Tape(Trace):
    """A tracer's value is a Version. A write changes no memory of an argument: it moves the tracer on to another.

    Tapes nest. The values that one stores belong to whatever was intercepting when it began.
    """

    def __init__(self, aliases: Aliases) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.hides_values = bool(self.outer and self.outer.hides_values)
        self.is_read_elsewhere = False  # another thread has used a weight
        self._aliases, self._thread = aliases, threading.get_ident()
        self._frame: FrameType | None = None
        self._unseen: tuple[str, str] | None = None  # while code runs that the tape does not see: why it has no weights
        # Tensors that the function reaches by itself, such as Parameters, are known by their identity.
        self._watched: dict[int, tuple[Tensor, Version]] = {}
        self._exposed: dict[int, list[Stored]] = defaultdict(list)  # by the identity of their array's base
        self._given: list[tuple[Tensor, Any]] = []  # each argument's tracer, with the caller's array
        self._stale: set[int] = set()  # the identities of those whose memory has been written by another name
        self.changed: set[int] = set()  # the identities of the arrays that it has seen written

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """No view is left among the results."""
        outermost, self._frame = self._frame, self._frame or sys._getframe()
        try:
            with self:
                return trees.map_leaves(self.read, function(*args, **kwargs))
        except ValueError as error:
            if type(error) is ValueError and isinstance(error.__cause__, CompileError):
                raise error.__cause__ from None  # NumPy hides a refusal when it assigns an element
            raise
        finally:
            self._frame = outermost

    def finish(self) -> list[Step]:
        """Gives up the steps and all else, since a tracer that is kept keeps its tape."""
        steps, self.steps, self._aliases = self.steps, [], _NO_ALIASES
        self._given, self._watched, self.untouchable = [], {}, {}
        self._exposed.clear()
        return steps

    def track(self, array: Any, is_active: bool, kind: type[Tracer] = Tracer) -> Tracer:
        """What stands for an argument. Its memory is never written."""
        if self.hides_values:
            self._refuse_renamed_weights([array])
        is_scalar = kind is Number or (type(array) is not np.ndarray and getattr(array, "is_scalar", False))
        tracer = kind(self, Version(self._stored(array), is_active), array, is_scalar)
        self._given.append((tracer, array))
        return tracer

    def watch(self, tensor: Tensor, is_active: bool) -> Version:
        if id(tensor) not in self._watched:
            self._watched[id(tensor)] = tensor, Version(self._stored(tensor), is_active)
        return self._watched[id(tensor)][1]

    def protect(self, array: Any) -> None:
        """Before an argument or a weight can change under us."""
        for stored in self._exposed.pop(id(_root(array)), ()):
            stored.protect()

    def is_active(self, leaf: Any) -> bool:
        leaf = _root(leaf)
        return (self.owns(leaf) or id(leaf) in self._watched) and self.version(leaf).is_active

    def version(self, array: Any) -> Version:
        """Of an array that the tape does not follow as a view."""
        if self.owns(array):
            return array.value  # type: ignore[no-any-return]
        if id(array) in self._watched or (isinstance(array, Tensor) and array.owns_memory):
            return self.watch(array, is_active=False)
        return Version(Stored(native(array), is_exposed=True))

    def follows(self, leaf: Any) -> bool:
        return (
            isinstance(leaf, Tensor) and leaf.base is not None and (self.owns(leaf) or id(leaf.base) in self._watched)
        )

    def snapshot(self, tracer: Tracer) -> Tracer | None:
        return type(tracer)(self, tracer.value, tracer) if self.is_open and tracer.base is None else None

    def contents(self, tracer: Tracer) -> Storage:
        """Read-only, since a backward pass may need it. A tracer that outlives the function gets a copy."""
        if self.is_open and self.is_active(tracer):
            _refuse()
        with self.outside():
            if not (self.is_open or self.hides_values) and isinstance(root := tracer.root, Tracer):
                if not root.has_memory:
                    root.value, root.has_memory = (
                        Version(Stored(Tensor.wrap(storage_of(root.value.stored.value).copy()))),
                        True,
                    )
                return storage_of(root.value.stored.value)  # type: ignore[no-any-return]
            return _read_only(storage_of(self.version(tracer.root).stored.value))

    def device_of(self, tracer: Tracer) -> str:
        return str(tracer.value.stored.value.device)

    def show(self, tracer: Tracer, specification: str) -> str:
        if self.hides_values:
            return super().show(tracer, specification)
        with self.outside():
            value = Tensor(self.version(tracer.root).stored.value)
            for step in tracer.steps():
                value = step.read(value)
            return format(value, specification) if specification else f"Tracked({value!r})"

    def call(self, call: Call) -> Any:
        given = call.given
        if self.hides_values:
            self._refuse_renamed_weights(given)
        if call.operation.is_traced and not call.operation.origin:
            call = self._for_tracing(call)
        if self._stale and any(id(_root(leaf)) in self._stale for leaf in given):
            _refuse("this uses a tensor whose memory was written through another argument or weight", "Pass a copy.")
        for leaf in given:
            if self.owns(leaf) or (key := id(_root(leaf))) in self._exposed or key in self._watched:
                return super().call(call)
        with self.outside():
            return call.dispatch()

    def pure(self, call: Call, leaves: list[Any]) -> tuple[Derived, Callable[[], list[Tracer]]]:
        """Being pure, the call can be made at once."""
        numbers: tuple[int, ...] = ()
        saved, versions, inputs = list(leaves), {}, {}
        with self.outside():
            for at, leaf in enumerate(leaves):
                if (is_ours := isinstance(leaf, Tracer) and leaf.traced_by is self) or is_array(leaf):
                    versions[at] = version = leaf.value if is_ours else self.version(leaf)
                    saved[at], numbers = version.stored, (*numbers, at) if type(leaf) is Number else numbers
            values = values_of(saved)
            form, fixed, translation = pure_form(call.operation, numbers, lambda each: translation_of(each, values))
            if self.hides_values:
                require_known_shapes(translation, "`jit`, and a framework that traces it,")
            for number, (at, version) in enumerate(versions.items()):
                if version.is_active and at in translation.input_positions:
                    inputs[number] = version
            results, tracers, is_active, wanted = [], [], False, (*inputs,)
            keeping = with_residuals(fixed, translation, wanted) if wanted and not self.outer else None
            made = Call(keeping or (fixed if self.outer else form), values).dispatch()
            count = len(translation.program.outputs)
            for value in made[:count]:
                results.append(result := Version(Stored(value), bool(inputs) and is_float(value)))
                tracers.append(Tracer(self, result, value))
                saved.append(result.stored)
                is_active |= result.is_active
            if is_active:
                for at, version in versions.items():
                    if version.stored.is_exposed:
                        self._save(leaves[at], version)
                step = KernelStep(fixed, translation, saved, wanted, [*inputs.values()], results, keeping, made[count:])
                self.steps.append(step)
        return translation, lambda: tracers

    def write(self, target: Any, new: Tracer) -> None:
        if new.value.is_active and isinstance(target, Tensor) and not self.owns(target.root):
            with self.outside():
                self.watch(target.root, is_active=False)  # so that its views are followed
        super().write(target, new)

    def rebind(self, target: Any, new: Tracer) -> None:
        version = new.value
        self._note_aliases(target)
        if self.owns(target):
            target.value = version
            return
        if version.is_active and not isinstance(target, Tensor):
            problem = "a value that is being differentiated is written to an array that is no Tensor or argument"
            _refuse(problem, "Make that array a Tensor or an argument, or write `total = total + x` for `total += x`.")
        with self.outside():
            self._release(target)
            if version.is_active and self._aliases.has_another_name(target, self._frame):
                problem = (
                    "a value that is being differentiated is written to a Tensor whose memory another array shares"
                )
                _refuse(problem, "Write to a Tensor with memory of its own, such as `Tensor(array.copy())`.")
            indexing.write("assign", target, ..., version.stored.value)
        if version.is_active:
            self._watched[id(target)] = target, version

    def call_python(self, call: PythonCall) -> list[Any]:
        if any(map(self.is_active, call.leaves)):
            remedy = "Give it a `bprop`, write it as a kernel, or apply `ops.stop_gradient` to its inputs."
            _refuse(f"{call.name} is plain Python, which cannot be differentiated", remedy)
        leaves = [self.read(leaf) if self.owns(leaf) else leaf for leaf in call.leaves]
        is_ours = list(map(self.owns, leaves))

        def guarded(*arrays: Any) -> list[Any]:
            ours = iter(is_ours)
            with self._without_weights(_ESCAPE, _ONLY_KERNELS):
                results = call.function(*trees.map_leaves(lambda x: _read_only(x) if next(ours) else x, arrays))
            return [result.copy() for result in results or ()]  # the function may keep them

        with self.outside():
            for leaf in leaves:
                self._release(leaf)
            values = [leaf.value.stored.value if self.owns(leaf) else leaf for leaf in leaves]
            made = replace(call, function=guarded, leaves=values).dispatch()
        return [Tracer(self, Version(Stored(result)), result) for result in made]

    def stop_gradient(self, leaf: Any) -> Any:
        if not (self.owns(leaf) or self.is_active(leaf)):
            with self.outside():
                return stop_gradient(leaf)
        stored = self.version(leaf := self.read(leaf)).stored
        with self.outside():
            outer = stop_gradient(stored.value) if self.outer else stored.value
        version = Version(stored if outer is stored.value else Stored(outer))
        return _kind(leaf)(self, version, leaf, leaf.is_scalar)

    def custom_gradient(self, rule: GradientRule, inputs: Sequence[Any]) -> Any:
        given, treedef = trees.flatten(tuple(inputs))
        leaves = [self.read(leaf) if self.owns(leaf) or self.is_active(leaf) else leaf for leaf in given]
        with self.outside():
            versions = {
                at: self.version(leaf) for at, leaf in enumerate(leaves) if is_array(leaf) and not self.follows(leaf)
            }
        ours = [at for at in versions if self.owns(leaves[at]) or versions[at].is_active]
        active = [at for at in versions if versions[at].is_active]
        written: dict[int, int] = {}  # the position of each such input among the results
        passed: dict[int, int] = {}
        scalars: set[int] = set()

        def on_constants(*arguments: Any) -> Any:
            values = trees.leaves_of(arguments)
            starts = {at: Version(Stored(values[at], is_exposed=True)) for at in ours}
            for at, start in starts.items():
                values[at] = _kind(leaves[at])(self, start, values[at], leaves[at].is_scalar)
            returned = self.run(rule.forward, trees.unflatten(treedef, values), {})
            places = {id(result): place for place, result in enumerate(trees.leaves_of(returned))}
            scalars.update(places[id(x)] for x in trees.leaves_of(returned) if getattr(x, "is_scalar", False))
            for at in ours:
                is_written = values[at].value is not starts[at]
                if id(values[at]) in places:
                    (written if is_written else passed)[at] = places[id(values[at])]
                elif is_written:
                    problem = f"{rule.name} writes an input that it does not return, so its `bprop` does not cover that"
                    _refuse(problem, "Return the input too.")
            return trees.map_leaves(partial(self._constant, rule.name), returned)

        with self.outside():
            for at in versions if active else ():
                self._save(leaves[at], versions[at])
            values = (versions[at].stored.value if at in ours else leaf for at, leaf in enumerate(leaves))
            made, made_treedef = trees.flatten(replace(rule, forward=on_constants)(*trees.unflatten(treedef, values)))
        results = {at: Version(Stored(v), bool(active) and is_float(v)) for at, v in enumerate(made) if is_array(v)}
        if active:
            arguments = trees.unflatten(treedef, (versions.get(at, leaf) for at, leaf in enumerate(leaves)))
            out = trees.unflatten(made_treedef, (results.get(at, leaf) for at, leaf in enumerate(made)))
            self.steps.append(BpropStep(rule, arguments, out))
        made = [Tracer(self, results[at], x, at in scalars) if at in results else x for at, x in enumerate(made)]
        for at, place in passed.items():
            self.note_passed_through(rule.name, made[place], given[at])
        for at, place in written.items():
            self.write(given[at], made[place])
            made[place] = given[at]
        return trees.unflatten(made_treedef, made)

    def note_read(self, tensor: Tensor) -> None:
        if self.is_active(tensor):
            _refuse()
        with self.outside():
            self._release(tensor)
            tensor.storage()  # tells whatever is intercepting outside

    def note_eager_read(self, tensor: Tensor) -> None:
        if id(tensor) in self._watched and self.is_active(tensor):
            if threading.get_ident() != self._thread:
                self.is_read_elsewhere = True
            elif self._unseen:
                _refuse(*self._unseen)

    @contextmanager
    def _without_weights(self, problem: str, remedy: str) -> Iterator[None]:
        before, self._unseen = self._unseen, (problem, remedy)
        try:
            with eagerly():
                yield
        finally:
            self._unseen = before

    def _constant(self, name: str, result: Any) -> Any:
        """A result of a function that has a `bprop`, as an array that nothing else can change."""
        if isinstance(result, float | np.floating):
            return np.array(result)
        if not is_array(result):
            return result
        if self.is_active(result):
            problem = f"{name} uses a tensor that is being differentiated, but is not among the inputs of its `bprop`"
            _refuse(problem, "Pass that tensor or Parameter as a positional input.")
        stored = self.version(result).stored
        stored.protect()
        return stored.value

    def _note_aliases(self, target: Any) -> None:
        """Each argument has values of its own here, so the others that share its memory will not see a write."""
        named = [*self._given, *((tensor, tensor) for tensor, _ in self._watched.values())]
        for own in (array for name, array in named if name is target):
            self._stale.update(id(name) for name, other in named if name is not target and share_memory(own, other))

    def _stored(self, array: Any) -> Stored:
        stored = Stored(array, is_exposed=True)
        if type(array) is np.ndarray:
            self._exposed[id(array)].append(stored)
        elif isinstance(array, Tracer) and isinstance(array.traced_by, Tape) and array.traced_by.is_open:
            stored.protect()  # which copies nothing, unless it is a view
        else:
            self._exposed[id(_root(array))].append(stored)
        return stored

    def _save(self, array: Any, version: Version) -> None:
        """Nothing would show if NumPy changed an array that the function reaches by itself, so that is copied."""
        if not self.owns(array) and id(array) not in self._watched:
            version.stored.protect()

    def _release(self, array: Any) -> None:
        """Before an array is written, or given to Python, which may write it."""
        self.protect(array)
        self.changed.add(id(_root(array)))
        self._watched.pop(id(_root(array)), None)

    def _for_tracing(self, call: Call) -> Call:
        """A traced function would compile in a number, and whatever it captures."""
        name, leaves = call.operation.name, call.leaves
        if any(isinstance(leaf, Number) for leaf in leaves):
            arrays = (native(leaf) for leaf in leaves if is_array(leaf) and not isinstance(leaf, Number))
            dtype = next((each.dtype for each in arrays if is_float(each)), np.dtype("float32"))
            leaves = [converted(_as_tensor(leaf), dtype) if isinstance(leaf, Number) else leaf for leaf in leaves]
            try:
                call.operation.translate(leaves)
            except Exception as error:
                problem = f"{name} fails when a float that is being differentiated is a te tensor"
                remedy = (
                    "Only compute with the float, or keep it from being differentiated, as `lambda x: f(x, 0.5)` does."
                )
                raise CompileError(problem, user_span(), remedy) from error
        if any(version.is_active for _, version in self._watched.values()):
            with self._without_weights(
                f"{name} captures a tensor that is being differentiated", "Pass it as an argument."
            ):
                call.operation.translate(list(map(native, leaves))).is_current()  # which reads all that it captures
        return replace(call, leaves=leaves)

    def _refuse_renamed_weights(self, leaves: Sequence[Any]) -> None:
        """A graph will be run on other arguments too, so a use of one cannot count as a use of a weight."""
        for leaf in leaves:
            watched = self._watched.get(getattr(_root(leaf), "argument_id", 0)) if isinstance(leaf, Tracer) else None
            if watched and watched[1].is_active:
                problem = "a weight whose gradient is wanted is used as an argument of a graph"
                _refuse(problem, "Use the Parameter itself, or ask for the argument's gradient.")


@dataclass(frozen=True)
class BpropStep:
    rule: GradientRule
    arguments: tuple[Any, ...]  # these two have a Version for each array
    out: Any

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
        tape, results = Tape(Aliases(self.rule.bprop, ())), enumerate(self.results)
        douts = {each: cotangents[n] if n in cotangents else filled(each.stored.value, 0) for n, each in results}

        def tracked(tree: Any, value_of: Callable[[Version], Any]) -> Any:
            return trees.map_leaves(
                lambda v: tape.track(native(value_of(v)), False) if isinstance(v, Version) else v, tree
            )

        wanted = [at for at, leaf in enumerate(trees.leaves_of(self.arguments)) if getattr(leaf, "is_active", False)]
        given = *tracked((self.arguments, self.out), lambda v: v.stored.value), tracked(self.out, douts.get)
        gradients: list[Any] = []
        for version, gradient in zip(self.inputs, tape.run(self.rule.gradients, (wanted, *given), {}), strict=True):
            like = version.stored.value
            stored = Stored(filled(like, 0)) if gradient is None else tape.version(gradient).stored
            value = converted(stored.value, np.dtype(like.dtype.name))
            is_shared = stored.is_exposed or any(value is each for each in gradients)
            gradients.append(copied(value) if is_shared and value is stored.value else value)
        return gradients


def _versions_in(tree: Any) -> list[Version]:
    return [leaf for leaf in trees.leaves_of(tree) if isinstance(leaf, Version)]


def _root(leaf: Any) -> Any:
    return leaf.base if isinstance(leaf, Tensor) and leaf.base is not None else leaf


def _kind(leaf: Any) -> type[Tracer]:
    return Number if isinstance(leaf, Number) else Tracer


def _as_tensor(number: Number) -> Tracer:
    return Tracer(number.traced_by, number.value, number)


def _read_only(array: Storage) -> Storage:
    """Python gets only copies of what is on a GPU."""
    if isinstance(array, np.ndarray):
        array = array.view()
        array.flags.writeable = False
    return array


def _refuse(problem: str = _ESCAPE, remedy: str = _ONLY_KERNELS) -> NoReturn:
    raise CompileError(problem, user_span(), remedy)
