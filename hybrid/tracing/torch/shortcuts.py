"""The quick way to repeat a call on torch's CPU tensors. Unless autograd records it, code is given their addresses."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from hybrid.dispatch.call import Call
from hybrid.dispatch.launcher import Launcher
from hybrid.dispatch.placement import Wrap
from hybrid.dispatch.shortcuts import MISSED, Direct, Shortcut, Shortcuts, Values, constants_among, is_direct
from hybrid.runtime.foreign import torch_library

PLAIN = (torch.Tensor, torch.nn.Parameter)


def are_eager(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether nothing but autograd needs to know of a call on them, and their memory holds their values."""
    if not tensors or torch_library().is_watching():
        return False
    return all(type(each) in PLAIN and torch_library().is_in_memory(each) for each in tensors)


def learn(call: Call, launcher: Launcher, arrays: Sequence[Any]) -> None:
    """From a call that has run on these arrays, the long way."""
    positions = [at for at, leaf in enumerate(call.leaves) if leaf is not arrays[at]]
    if not launcher.translation.written and is_direct(launcher, arrays, ()):
        add(
            call,
            positions,
            partial(Direct, launcher, arrays, (), positions),
            constants_among(launcher.translation, arrays),
        )


def add(call: Call, positions: Sequence[int], make: Callable[[], Shortcut], compiled_in: Sequence[int]) -> None:
    """For the calls like this one, which has torch's tensors at these positions."""
    given, shortcuts = call.given, call.operation.shortcuts
    if call.out is None and all(type(given[at]) in PLAIN for at in positions):
        if not isinstance(table := shortcuts.get(shortcuts.fingerprint(given)), _OnTorch):
            table = _OnTorch(positions)
            shortcuts.add(given, lambda: table)
        if located := table.located(given):
            table.add(given, make, compiled_in, located[0])


class _OnTorch(Shortcuts):
    """Chooses by the tensors' layouts, and by which need gradients. The fingerprint has told all else."""

    def __init__(self, positions: Sequence[int]) -> None:
        super().__init__()
        self._positions, self._library = positions, torch_library()

    def located(self, values: Values) -> tuple[tuple[Any, ...], Values] | None:
        """Their layouts, and the values with each tensor as its address. None if in doubt."""
        if self._library.is_watching():
            return None
        layouts: tuple[Any, ...] = ()
        addresses, is_recording = list(values), torch.is_grad_enabled()
        try:
            for at in self._positions:
                tensor = values[at]
                address = addresses[at] = tensor.data_ptr()
                if not (tensor.is_cpu and address) or tensor.is_neg():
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
        return layouts, tuple(addresses)

    def run(self, values: Values, given: Values = (), wrap: Wrap | None = None) -> Any:
        if (located := self.located(values)) is None or (shortcut := self.get(located[0])) is None:
            return MISSED
        return shortcut.run(located[1], values, self._library)
