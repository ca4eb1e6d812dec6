"""The quick way to repeat a call on torch's tensors. Unless autograd records it, code is given their addresses."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from hybrid.dispatch.call import Call
from hybrid.dispatch.launcher import Launcher
from hybrid.dispatch.placement import Wrap
from hybrid.dispatch.shortcuts import MISSED, Direct, Shortcut, Shortcuts, Values, constants_among, is_direct
from hybrid.runtime.cuda.array import DeviceArray
from hybrid.runtime.foreign import torch_library

PLAIN = (torch.Tensor, torch.nn.Parameter)


def are_eager(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether nothing but autograd needs to know of a call on them, and their memory holds their values."""
    if not tensors or torch_library().is_watching():
        return False
    return all(type(each) in PLAIN and torch_library().is_in_memory(each) for each in tensors)


def learn(call: Call, launcher: Launcher, arrays: Sequence[Any], out: Sequence[Any]) -> None:
    """From a call that has run on these arrays, the long way."""
    memory, translation = (*arrays, *out), launcher.translation
    positions = [at for at, leaf in enumerate(call.given) if leaf is not memory[at]]
    written = [*translation.written, *range(len(arrays), len(memory))]

    def make() -> Shortcut:
        home = torch_library().home(launcher.device) if launcher.device else None
        direct = Direct(launcher, arrays, out, positions, home)
        return _Writing(direct, [at for at in written if at in positions]) if written else direct

    if any(isinstance(leaf, DeviceArray) for leaf in call.given) or positions[0] >= len(arrays):
        return  # it has another stream, or its results are not torch's
    if is_direct(launcher, arrays, out):
        add(call, positions, make, constants_among(translation, arrays))


def add(call: Call, positions: Sequence[int], make: Callable[[], Shortcut], compiled_in: Sequence[int]) -> None:
    """For the calls like this one, which has torch's tensors at these positions."""
    given, shortcuts = call.given, call.operation.shortcuts
    if all(type(given[at]) in PLAIN for at in positions):
        if not isinstance(table := shortcuts.get(shortcuts.fingerprint(given)), _OnTorch):
            table = _OnTorch(positions)
            shortcuts.add(given, lambda: table)
        if located := table.located(given):
            table.add(given, make, compiled_in, located[0])


class _OnTorch(Shortcuts):
    """Chooses by the tensors' layouts and places, and by which need gradients. The fingerprint has told all else."""

    def __init__(self, positions: Sequence[int]) -> None:
        super().__init__()
        self._positions, self._library = positions, torch_library()

    def located(self, values: Values) -> tuple[tuple[Any, ...], Values] | None:
        """Their layouts, and the values with each tensor as its address. None if in doubt."""
        if self._library.is_watching():
            return None
        layouts: tuple[Any, ...] = ()
        addresses, is_recording, ordinal = list(values), torch.is_grad_enabled(), None
        try:
            for at in self._positions:
                tensor = values[at]
                address = addresses[at] = tensor.data_ptr()
                if not address or tensor.is_neg():
                    return None
                if tensor.is_cuda:
                    layouts += (ordinal := tensor.get_device(),)
                elif not tensor.is_cpu:
                    return None
                layouts += (
                    tensor.dtype,
                    tensor.shape,
                    tensor.stride(),
                    address & 7,
                    is_recording and tensor.requires_grad,
                )
        except RuntimeError:  # it is sparse or nested, or has no memory of its own
            return None
        return layouts if ordinal is None else (layouts, self._library.stream(ordinal)), tuple(addresses)

    def run(self, values: Values, given: Values = (), wrap: Wrap | None = None) -> Any:
        if (located := self.located(values)) is None or (shortcut := self.get(located[0])) is None:
            return MISSED
        return shortcut.run(located[1], values, self._library)


class _Writing:
    """Tells autograd of the tensors that a call changes."""

    def __init__(self, direct: Direct, written: Sequence[int]) -> None:
        self._run, self._written, self._note_write = direct.run, written, torch_library().note_write

    def run(self, values: Values, given: Values = (), wrap: Wrap | None = None) -> Any:
        self._note_write([*map(given.__getitem__, self._written)])
        return self._run(values, given, wrap)
