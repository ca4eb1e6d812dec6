"""The quick way to repeat a call on NumPy arrays and numbers.

Most of what a call checks follows from its arguments' types, dtypes, shapes and strides. Once a call has passed, any
other with the same fingerprint is checked only for what can still differ: the function's captured values, the values
that were compiled in, and overlap. Whatever is in doubt goes the long way, which also raises every error about it.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from inspect import Parameter
from operator import itemgetter
from typing import Any

import numpy as np

from hybrid.dispatch.call import BoundCall
from hybrid.dispatch.placement import PLAIN
from hybrid.frontends.signature import Result, identity_of
from hybrid.runtime import buffers
from hybrid.runtime.arrays import needs_copy
from hybrid.runtime.buffers import Array
from hybrid.runtime.executable import Executable

MISSED: Any = object()
_MOST_SHORTCUTS = 4096
_KNOWN_TYPES = PLAIN | {np.dtype(code).type for code in np.typecodes["AllInteger"] + "efd"}


class _Shortcut:
    """Its positions count through the values that were given, then the new outputs, and then `_constants`."""

    def __init__(
        self, call: BoundCall, given: Sequence[Any], places: Sequence[int], defaults: Sequence[Any], out_count: int
    ) -> None:
        """`places` says where each parameter's value is, among `given` followed by `defaults`."""
        assert isinstance(call.executable, Executable)
        translation, program = call.translation, call.translation.program
        self._executable, self._extents = call.executable, call.extents
        self._is_current, self._fill = translation.is_current, call.executable.entry.fill
        kinds = zip(call.extents.output_shapes, program.outputs, strict=True)
        self._makers = [] if out_count else [buffers.maker(shape, output.dtype.numpy) for shape, output in kinds]
        self._constants = (*defaults, *translation.constants)
        end = len(given) + len(self._makers)
        places = [place if place < len(given) else place + len(self._makers) for place in places]
        outputs = range(end - len(program.outputs), end)
        arrays = [*(places[at] for at in translation.input_positions), *outputs]
        scalars = [places[at] for at in translation.scalar_positions]
        self._slots = call.executable.slots(
            (*arrays, *scalars, *range(end + len(defaults), end + len(self._constants))),
            reaches={at: _reach(given[at]) for at in arrays if at < len(given)},
            written={*(places[at] for at in call.written_positions), *(outputs if out_count else ())},
        )

        def picker(result: Result) -> Callable[[Sequence[Any]], Any]:
            at = (places if result.kind == "argument" else outputs)[result.index]
            return partial(_scalar_at, at) if result.kind == "scalar" and not out_count else itemgetter(at)

        returns = translation.returns
        if isinstance(returns, tuple):
            self._result: Callable[[Sequence[Any]], Any] = partial(_several, [*map(picker, returns)])
        else:
            self._result = picker(returns) if returns else _nothing

    def run(self, values: tuple[Any, ...]) -> Any:
        if not self._is_current():
            return MISSED
        for make in self._makers:
            values += (make(),)
        values += self._constants
        frame = self._extents.frame.copy()
        if not self._fill(frame, self._slots, values):
            return MISSED
        self._executable.run_frame(frame, self._extents, values)
        return self._result(values)


def _scalar_at(position: int, values: Sequence[Any]) -> Any:
    return values[position][()]


def _several(pickers: Sequence[Callable[[Sequence[Any]], Any]], values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([pick(values) for pick in pickers])


def _nothing(_: Sequence[Any]) -> None:
    return None


def _reach(array: Array) -> tuple[int, int]:
    """Where its bytes start and end, counted from its address."""
    steps = [(extent - 1) * stride for extent, stride in zip(array.shape, array.strides, strict=True)]
    return sum(min(step, 0) for step in steps), sum(max(step, 0) for step in steps) + array.itemsize


class Shortcuts:
    _fingerprint: Callable[[tuple[Any, ...]], bytes]  # loaded by the first call that runs on the CPU

    def __init__(self, parameters: Mapping[str, Parameter]) -> None:
        self._parameters = parameters
        self.forget()

    def forget(self) -> None:
        self._known: dict[Hashable, _Shortcut] = {}
        self._tried: dict[Hashable, BoundCall] = {}  # whether or not a shortcut came of it
        self._compiled_in: dict[Hashable, tuple[int, ...]] = {}  # the positions whose values are part of the key

    def run(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], out: Any) -> Any:
        """The call's result, or MISSED if nothing has run."""
        if not self._known:
            return MISSED
        given, key = self._spelled(args, kwargs, out)
        if self._compiled_in and (positions := self._compiled_in.get(key)):
            key = _with_values(key, positions, given)
        shortcut = self._known.get(key)
        return MISSED if shortcut is None else shortcut.run(given)

    def learn(
        self, call: BoundCall, leaves: Sequence[Any], args: tuple[Any, ...], kwargs: Mapping[str, Any], out: Any
    ) -> None:
        """From a call that has succeeded the long way, with `leaves` as what its translation's positions count."""
        if not isinstance(call.executable, Executable) or call.copies_inputs:
            return
        if not _KNOWN_TYPES.issuperset(map(type, (*args, *kwargs.values()))):
            return
        self._fingerprint = call.executable.entry.fingerprint
        given, key = self._spelled(args, kwargs, out)
        if self._tried.get(key) is call:
            return
        if len(self._tried) >= _MOST_SHORTCUTS or len(self._known) >= _MOST_SHORTCUTS:
            self.forget()
        self._tried[key] = call
        targets = given[len(args) + len(kwargs) :]
        names = [*[*self._parameters][: len(args)], *kwargs]
        defaults = {name: each.default for name, each in self._parameters.items() if name not in names}
        names, values = [*names, *[""] * len(targets), *defaults], [*given, *defaults.values()]
        places = [names.index(name) for name in self._parameters]
        is_spelled_plainly = len(names) == len(values) and [id(values[at]) for at in places] == [*map(id, leaves)]
        if (
            is_spelled_plainly
            and all(type(value) in _KNOWN_TYPES - {np.ndarray} for value in defaults.values())
            and all(type(each) is np.ndarray and each.flags.c_contiguous and not needs_copy(each) for each in targets)
            and self._fingerprint(given)
        ):
            at_run_time = {places[at] for at in call.translation.scalar_positions}
            numbers = (at for at, value in enumerate(given) if type(value) is not np.ndarray and value is not None)
            if positions := tuple(at for at in numbers if at not in at_run_time):
                self._compiled_in[key] = positions
                key = _with_values(key, positions, given)
            self._known[key] = _Shortcut(call, given, places, [*defaults.values()], len(targets))

    def _spelled(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], out: Any) -> tuple[tuple[Any, ...], Hashable]:
        """All that a call was given, and its key."""
        if out is None and not kwargs:
            return args, self._fingerprint(args)
        given = (*args, *kwargs.values(), *(() if out is None else out if type(out) is tuple else (out,)))
        return given, (self._fingerprint(given), len(args), out is None, *kwargs)


def _with_values(key: Hashable, positions: tuple[int, ...], values: Sequence[Any]) -> Hashable:
    return key, positions, *[identity_of(values[at]) for at in positions]
