"""The quick way to repeat a call.

Most of what a call checks follows from its arguments' types, dtypes, shapes and strides. Once a call has passed, any
other with the same fingerprint is checked only for what can still differ: the function's captured values, the values
that were compiled in, and overlap. Whatever is in doubt goes the long way, which also raises every error about it.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, Protocol, cast

import numpy as np

from hybrid.dispatch import placement
from hybrid.dispatch.arguments import ARRAYS
from hybrid.dispatch.launcher import Launcher
from hybrid.dispatch.placement import Wrap
from hybrid.dispatch.results import returned
from hybrid.errors import OutOfRoom
from hybrid.frontends.signature import Result, Translation, identity_of
from hybrid.runtime.arrays import Operand, needs_copy
from hybrid.runtime.bounded import BoundedCache
from hybrid.runtime.cuda.array import ALLOCATORS, DeviceArray, Home, Storage
from hybrid.runtime.cuda.device import DEFAULT_STREAM
from hybrid.runtime.entry import entry

MISSED: Any = object()
_MOST_SHORTCUTS = 4096
_NUMBERS = frozenset({int, float, *(np.dtype(code).type for code in np.typecodes["AllInteger"] + "efd")})
_OWN_IDENTITY = frozenset({int, bool, str, type(None)})  # among values of one of these types, `==` misses nothing

Values = tuple[Any, ...]


class Shortcut(Protocol):
    def run(self, values: Values, given: Values = (), wrap: Wrap | None = None) -> Any:
        """The call's result, or MISSED if nothing has run.

        `values` are its leaves and then its `out`. With `wrap`, they stand for those of `given`, which are no NumPy
        arrays, and nor are the results.
        """


class Shortcuts(BoundedCache[Hashable, Shortcut]):
    def __init__(self) -> None:
        super().__init__(_MOST_SHORTCUTS)
        self.fingerprint: Callable[[Values], bytes] = lambda _: b""  # it is compiled, so it waits until it is of use

    def add(
        self, values: Values, make: Callable[[], Shortcut], compiled_in: Sequence[int] = (), key: Any = None
    ) -> None:
        """For the calls that have this fingerprint, or else this key, and these values at some positions."""
        self.fingerprint = entry().fingerprint
        if not (key := key or self.fingerprint(values)):
            return
        if not compiled_in:
            self[key] = make()
            return
        if not (isinstance(table := self.get(key), _ByValue) and table.positions == compiled_in):
            table = self[key] = _ByValue(compiled_in, values)
        table[table.key(values)] = make()

    def learn(self, launcher: Launcher, leaves: Sequence[Any], out: Sequence[Any], given: Values) -> None:
        """From a call that has succeeded the long way. `given` has the leaves and `out` as the caller gave them."""
        if not is_direct(launcher, leaves, out):
            return
        values = (*leaves, *out)
        tensors = [at for at, leaf in enumerate(given) if leaf is not values[at]]
        are_ours = all(isinstance(given[at], Operand) for at in tensors)
        if launcher.device is None or (are_ours and _are_pooled(values)):
            self.add(values, partial(Direct, launcher, leaves, out), constants_among(launcher.translation, leaves))
        if tensors and are_ours and tensors[0] < len(leaves):
            self.add(given, partial(_OnTensors, self, tensors, given[tensors[0]].wrap))


def is_direct(launcher: Launcher, leaves: Sequence[Any], out: Sequence[Any]) -> bool:
    """Whether compiled code can take these values as they are."""
    translation, kind = launcher.translation, DeviceArray if launcher.device else np.ndarray
    return (
        not launcher.copied
        and not (launcher.device and launcher.has_data_lengths)
        and not (translation.capacities and (translation.written or out))
        and not (out and any(result.is_complex for result in translation.results))
        and all(type(leaf) is kind for leaf in (*leaves, *out) if isinstance(leaf, ARRAYS))
        and all(type(leaves[at]) in _NUMBERS for at in translation.scalar_positions)
        and all(each.flags.c_contiguous and not needs_copy(each) for each in out)
    )


def constants_among(translation: Translation, leaves: Sequence[Any]) -> list[int]:
    """The positions of the values that are compiled in."""
    others = (at for at, leaf in enumerate(leaves) if leaf is not None and not isinstance(leaf, ARRAYS))
    return [at for at in others if at not in translation.scalar_positions]


class Direct:
    """Its positions count through the given values, then the new outputs, and then the program's constants."""

    def __init__(
        self,
        launcher: Launcher,
        leaves: Sequence[Any],
        out: Sequence[Any],
        addresses: Collection[int] = (),
        home: Home | None = None,
    ) -> None:
        """The arrays at the positions in `addresses` are given as integers. A GPU's are by default hybrid's own."""
        launcher, home = launcher.current, home or launcher.home(())
        translation, bound = launcher.translation, cast(Any, launcher.executable).bound
        self.translation, self._is_current, self._constants = translation, translation.is_current, translation.constants
        self._makers = () if out else launcher.makers(home)
        outputs = range(len(leaves), end := len(leaves) + len(launcher.output_types))
        arrays, given = (*translation.input_positions, *outputs), (*leaves, *out)
        written = {*translation.written, *(outputs if out else ())}
        self._launch = (partial(bound, home=home) if home else bound)(
            launcher.extents,
            (*arrays, *translation.scalar_positions, *range(end, end + len(self._constants))),
            reaches={at: _reach(given[at]) for at in arrays if written and at < len(given)},
            written=written,
            addresses=addresses,
        )

        self._returns, self._plain = translation.returns, _plain_place(translation, outputs, bool(out))
        self._first_output, self._has_out = len(leaves), bool(out)
        # The kind of the result, if that is the only output and needs only to be wrapped. Tensors' operators have such.
        only = translation.returns if len(outputs) == 1 and not out else None
        self._new_array = (
            only.kind if isinstance(only, Result) and only.kind in ("output", "scalar") and not only.is_complex else ""
        )
        self._kept = [leaves[at] for at in constants_among(translation, leaves)]  # it may be found by their ids
        self._kept += [each.flags for each in given if isinstance(each, DeviceArray)]

    def run(self, values: Values, given: Values = (), wrap: Wrap | None = None) -> Any:
        if not self._is_current():
            return MISSED
        for make in self._makers:
            values += (make(),)
        try:
            if not self._launch(values + self._constants):
                return MISSED
        except OutOfRoom:  # it has written no argument, and the long way will find more room
            return MISSED
        if wrap is None and self._plain is not None:
            return values[self._plain]
        if wrap and self._new_array:
            return wrap(values[-1], self._new_array == "scalar")
        first, given = self._first_output, given or values
        return returned(self._returns, given, values[first:], given[first:] if self._has_out else None, wrap)


def _plain_place(translation: Translation, outputs: range, has_out: bool) -> int | slice | None:
    """Where the result is among a call's values, if it needs no more than that."""
    returns = translation.returns
    if (
        outputs
        and type(returns) is tuple
        and returns == tuple(Result("output", number) for number in range(len(outputs)))
    ):
        return slice(outputs.start, outputs.stop)
    if isinstance(returns, Result) and not (returns.is_complex or returns.is_trimmed):
        if returns.kind == "argument":
            return returns.index
        if returns.kind == "output" or has_out:
            return outputs[returns.index]
    return None


def _reach(array: Storage) -> tuple[int, int]:
    """Where its bytes start and end, counted from its address."""
    steps = [(extent - 1) * stride for extent, stride in zip(array.shape, array.strides, strict=True)]
    return sum(min(step, 0) for step in steps), sum(max(step, 0) for step in steps) + array.itemsize


class _ByValue(BoundedCache[Hashable, Shortcut]):
    """Chooses by the values that were compiled in. Their types are in the fingerprint."""

    def __init__(self, positions: Sequence[int], values: Values) -> None:
        super().__init__(_MOST_SHORTCUTS)
        self.positions = positions
        self.key: Callable[[Values], Hashable] = itemgetter(*positions)
        if not all(type(values[at]) in _OWN_IDENTITY or isinstance(values[at], np.dtype) for at in positions):
            self.key = lambda values: tuple([identity_of(values[at]) for at in positions])

    def run(self, values: Values, given: Values = (), wrap: Wrap | None = None) -> Any:
        shortcut = self.get(self.key(values))
        return MISSED if shortcut is None else shortcut.run(values, given, wrap)


class _OnTensors:
    """Looks again, with each Tensor as its memory."""

    def __init__(self, shortcuts: Shortcuts, positions: Sequence[int], wrap: Wrap) -> None:
        self._find, self._fingerprint = shortcuts.get, shortcuts.fingerprint
        self._positions, self._wrap = positions, wrap

    def run(self, values: Values, given: Values = (), wrap: Wrap | None = None) -> Any:
        arrays = list(values)
        for at in self._positions:
            arrays[at] = arrays[at].storage()
        shortcut = self._find(self._fingerprint(memory := tuple(arrays)))
        if shortcut is None or (placement.TARGET and type(memory[self._positions[0]]) is not DeviceArray):
            return MISSED
        return shortcut.run(memory, values, self._wrap)


def _are_pooled(values: Values) -> bool:
    """Whether a call on these has its results in hybrid's own memory, and needs only the default stream."""
    for each in values:
        if isinstance(each, DeviceArray) and (
            type(each) is not DeviceArray or each.stream != DEFAULT_STREAM or type(each.owner) in ALLOCATORS
        ):
            return False
    return True


def repeatable(launcher: Launcher, inputs: Sequence[Any]) -> Callable[[Values], Sequence[Storage]]:
    """A quicker `run`, for a program that only reads its leaves and returns its outputs. Their layouts never change."""
    if launcher.copied:
        return launcher.run
    direct = Direct(launcher, inputs, ()).run
    return (
        direct if launcher.device is None else lambda arrays: (direct if _are_pooled(arrays) else launcher.run)(arrays)
    )
