"""One run of a function on a tape: its arguments and results as the user nests them, in the user's kinds of array."""

from collections.abc import Callable, Collection, Sequence
from functools import partial, reduce
from itertools import islice
from typing import Any

import numpy as np

from hybrid.array.tensor import Tensor
from hybrid.dispatch.kernel import RECORDER
from hybrid.errors import CompileError, ShapeError, user_span
from hybrid.runtime.foreign import library_of
from hybrid.tracing.grad import steps
from hybrid.tracing.grad.arithmetic import accumulate, converted, filled, is_array, is_float, native
from hybrid.tracing.grad.numbers import TrackedNumber
from hybrid.tracing.grad.tape import Tape
from hybrid.tracing.grad.tracked import Tracked, Version
from hybrid.tracing.jit import trees

_CONSTANTS = (int, float, str, bytes, np.generic, np.dtype, type(None))


class Recording:
    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        wanted: Collection[int],
        weights: Sequence[Tensor] = (),
    ) -> None:
        """Gradients are wanted for the arguments at some positions, and for Tensors that the function reaches."""
        if not callable(function):
            problem = f"a {type(function).__name__} is not a function, so it has no gradient"
            raise CompileError(problem, user_span(), "Pass the function first, and then its arguments.")
        tape = Tape()
        self._args, self._weights = args, weights
        # A weight's gradient is the sum over its names: itself, and each argument that it is passed as.
        names = {id(weight): [tape.watch(weight, True)] for weight in weights if is_float(weight)}

        def tracked(is_wanted: bool, leaf: Any) -> Any:
            stand_in = _tracked(tape, is_wanted or id(leaf) in names, leaf)
            if id(leaf) in names:
                names[id(leaf)].append(stand_in.version)
            return stand_in

        given = [trees.map_leaves(partial(tracked, n in wanted), arg) for n, arg in enumerate(args)]
        keywords = trees.map_leaves(partial(tracked, False), kwargs)
        self._sources = [  # for each leaf, the versions that its gradient is summed from
            [leaf.version] if n in wanted and tape.is_active(leaf) else []
            for n, arg in enumerate(given)
            for leaf in trees.leaves_of(arg)
        ]
        self._sources += [names.get(id(weight), []) for weight in weights]
        try:
            self._returned = tape.run(function, given, keywords)
        finally:
            tape.is_open = False
        self.steps, tape.steps = tape.steps, []
        self._results = [_ending(tape, leaf) for leaf in trees.leaves_of(self._returned)]
        others = (x for x in trees.leaves_of((args, kwargs, weights)) if is_array(x) and not isinstance(x, np.ndarray))
        self._first = next(others, None)  # the results are of its kind

    def results(self) -> Any:
        """What the function returned. The caller may change these."""
        leaves: list[Any] = []
        outline = trees.flatten(self._returned, leaves)
        for position, (leaf, version) in enumerate(zip(leaves, self._results, strict=True)):
            if version and (version.is_active or isinstance(leaf, Tracked)):
                version.stored.is_exposed = True
                is_scalar = isinstance(leaf, Tracked) and leaf.is_scalar and self._first is None
                like = 0.0 if leaf.is_weak else np.float64() if is_scalar else self._first
                leaves[position] = _as_kind_of(like, version.stored.value)
        return trees.rebuild(outline, iter(leaves))

    def protect(self) -> None:
        """Copies whatever the backward pass reads and the caller could change."""
        self.steps = steps.protect(self.steps, filter(None, self._results))

    def require_a_source(self) -> None:
        if not any(self._sources):
            remedy = "Pass floats or float arrays, alone or in tuples, lists and dicts. For Parameters, use `ops.grad`."
            raise ShapeError("no argument whose gradient is wanted holds a float", user_span(), remedy)

    def require_one_number(self) -> None:
        (first, *others) = self._results or [None]
        value = first.stored.value if first else np.asarray(self._returned if not others else None)
        if others or value.size != 1 or not is_float(value):
            found = trees.map_leaves(lambda x: f"{x.dtype} {x.shape}" if is_array(x) else repr(x), self._returned)
            remedy = "Reduce it to one, as with `.sum()`, or use `vjp`."
            raise ShapeError(f"`grad` needs a function that gives one float, not {found}", user_span(), remedy)

    def ones(self) -> list[Any]:
        values = (version.stored.value if version and version.is_active else None for version in self._results)
        return [None if v is None else filled(v, 1) if v.shape else np.ones((), v.dtype.name) for v in values]

    def cotangents(self, given: Any) -> list[Any]:
        """From one that is nested like the results, to one for each of their leaves. None stands for zeros."""
        pairs = zip(_matched(given, self._returned), self._results, strict=True)
        return [_fitted(cotangent, version) if version else None for cotangent, version in pairs]

    def gradients(self, cotangents: Sequence[Any], is_last: bool = False) -> list[Any]:
        """For each argument, nested as it is, and then for each weight."""
        pairs = zip(self._results, cotangents, strict=True)
        seeds = [(version, each) for version, each in pairs if version and each is not None]
        sources = [version for versions in self._sources for version in versions]
        terms = iter(steps.pull_back(self.steps if is_last else list(self.steps), seeds, sources))
        counts = map(len, self._sources)

        def gradient(leaf: Any) -> Any:
            return _as_kind_of(leaf, reduce(accumulate, islice(terms, count))) if (count := next(counts)) else None

        return list(trees.map_leaves(gradient, [*self._args, *self._weights]))


def _tracked(tape: Tape, is_wanted: bool, leaf: Any) -> Any:
    if is_wanted and isinstance(leaf, float | np.generic) and is_float(array := np.asarray(leaf)):
        return tape.track(array, True, Tracked if isinstance(leaf, np.generic) else TrackedNumber)
    if not is_array(leaf) or native(leaf).dtype.kind not in "biufV":
        return leaf
    kind = TrackedNumber if isinstance(leaf, TrackedNumber) else Tracked
    return tape.track(leaf, is_wanted and is_float(native(leaf)), kind)


def _ending(tape: Tape, result: Any) -> Version | None:
    if is_array(result):
        return tape.version(result)
    if not isinstance(result, _CONSTANTS):  # it might hold a tensor, whose gradient would be lost
        remedy = "Return tensors and numbers, in tuples, lists and dicts."
        raise CompileError(f"a differentiated function returns a {type(result).__name__}", user_span(), remedy)
    return None


def _as_kind_of(like: Any, value: Any) -> Any:
    """Inside a graph or another tape, every array is a Tensor."""
    if RECORDER.get() is not None or isinstance(like, Tensor):
        return value if isinstance(value, Tensor) else Tensor(value)
    if library := library_of(like):
        return library(value.storage() if isinstance(value, Tensor) else value)
    array = np.asarray(value)
    return array[()] if isinstance(like, np.generic) else float(array) if isinstance(like, float) else array


def _matched(given: Any, results: Any) -> list[Any]:
    if given is None:
        return [None] * len(trees.leaves_of(results))
    if isinstance(results, dict) and isinstance(given, dict) and given.keys() == results.keys():
        return [leaf for key in results for leaf in _matched(given[key], results[key])]
    if not isinstance(results, tuple | list | dict):
        return [given]
    if not isinstance(results, dict) and isinstance(given, tuple | list) and len(given) == len(results):
        return [leaf for pair in zip(given, results, strict=True) for leaf in _matched(*pair)]
    problem = f"the function gives {_nesting(results)}, but its cotangent is {_nesting(given)}"
    raise ShapeError(problem, user_span(), "Nest the cotangents as the results are nested. None stands for zeros.")


def _nesting(tree: Any) -> str:
    if isinstance(tree, dict):
        return f"a dict of {', '.join(map(repr, tree))}"
    return f"a {type(tree).__name__} of {len(tree)}" if isinstance(tree, tuple | list) else "one value"


def _fitted(cotangent: Any, version: Version) -> Any:
    like = version.stored.value
    if cotangent is None or not is_float(like):  # an array of zeros would make NaN of an infinite factor
        return None
    if isinstance(cotangent, tuple | list) and len(cotangent) == 1 and is_array(cotangent[0]):
        cotangent = cotangent[0]
    if isinstance(cotangent, TrackedNumber):
        cotangent = Tracked(cotangent.level, cotangent.version)
    array = native(cotangent) if is_array(cotangent) else np.asarray(cotangent)
    if array.shape != like.shape or array.dtype.kind not in "biufV":
        problem = f"a result has the shape {like.shape}, but its cotangent is {array.dtype} {array.shape}"
        raise ShapeError(problem, user_span(), "Give each result a cotangent of its own shape.")
    return converted(array, np.dtype(like.dtype.name)) if version.is_active else None
