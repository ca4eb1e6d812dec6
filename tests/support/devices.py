"""What the GPU tests share: moving arrays, and counting what runs."""

from contextlib import contextmanager

import numpy as np

import hybrid
from hybrid import Tensor
from hybrid.runtime.buffers import address
from hybrid.runtime.cuda.array import DeviceArray, layout_of
from hybrid.runtime.cuda.scripts import Script


def on_gpu(array, device="cuda"):
    """A Tensor there, with the array's own strides and offset in the memory that it views."""
    whole = array.base if isinstance(array.base, np.ndarray) else array
    memory = Tensor(whole.ravel("K")).to(device).storage()
    start = memory.address + address(array) - address(whole)
    layout = layout_of(array.dtype, array.shape, array.strides, True)
    return Tensor(DeviceArray(layout, start, memory.device, memory.stream, memory))


def view_of(tensor, index):
    """A Tensor that shares the memory of a dense one, as a NumPy view would."""
    host, memory = np.empty(tensor.shape, tensor.dtype), tensor.storage()
    part = host[index]
    layout = layout_of(part.dtype, part.shape, part.strides, True)
    start = memory.address + address(part) - address(host)
    return Tensor(DeviceArray(layout, start, memory.device, memory.stream, memory))


@contextmanager
def counted(monkeypatch):
    """Gives a profile, whose `kernels` counts the launches of the programs that ran on a GPU."""
    run = Script.run
    with hybrid.profile() as seen, monkeypatch.context() as patch:
        seen.kernels = 0

        def counting(script, *args):
            ran = run(script, *args)
            seen.kernels += ran * script.launches
            return ran

        patch.setattr(Script, "run", counting)
        yield seen


def calls_of(monkeypatch, device, *names):
    """A list that gets the name of each of these methods of the device, whenever one is called."""
    calls = []
    for name in names:
        method = getattr(device, name)
        monkeypatch.setattr(
            device, name, lambda *args, name=name, method=method: (calls.append(name), method(*args))[1]
        )
    return calls
