"""Devices and targets, under TVM's names. The CPU and NVIDIA GPUs can be used."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hybrid.errors import DeviceError
from hybrid.runtime.cuda import device as gpus

# DLPack's number for each kind of device, with its own name and then those of the targets that run on it.
_KINDS = {
    1: ("cpu", "llvm", "c", "stackvm"),
    2: ("cuda", "gpu", "nvptx"),
    4: ("opencl", "cl"),
    7: ("vulkan",),
    8: ("metal",),
    9: ("vpi",),
    10: ("rocm",),
    11: ("opengl",),
    12: ("ext_dev",),
    14: ("hexagon",),
    15: ("webgpu",),
}
_NUMBERS = {name: number for number, names in _KINDS.items() for name in names}
_CPU, _CUDA = _NUMBERS["cpu"], _NUMBERS["cuda"]


@dataclass(frozen=True)
class Device:
    device_type: int
    device_id: int = 0

    @property
    def exist(self) -> bool:
        return self.device_type == _CPU or (self.device_type == _CUDA and not gpus.absence(self.device_id))

    @property
    def device_name(self) -> str | None:
        return gpu.name if (gpu := opened(self)) else None

    @property
    def compute_version(self) -> str | None:
        return "{}.{}".format(*gpu.capability) if (gpu := opened(self)) else None

    @property
    def multi_processor_count(self) -> int | None:
        return gpu.multiprocessors if (gpu := opened(self)) else None

    def sync(self) -> None:
        """Waits for the calls that have been made. One on the CPU ends only when its work has."""
        if gpu := opened(self):
            gpu.synchronize(gpus.DEFAULT_STREAM)

    def __repr__(self) -> str:
        return f"{_KINDS[self.device_type][0]}({self.device_id})"


def device(dev_type: Any, dev_id: int = 0) -> Device:
    """From a device's name or number, or from a target that runs on it, such as "llvm -mcpu=skylake"."""
    if isinstance(dev_type, Device):
        return dev_type
    if isinstance(dev_type, int) and dev_type in _KINDS:
        return Device(dev_type, dev_id)
    spelling = dev_type.get("kind") if isinstance(dev_type, Mapping) else dev_type
    name = str(spelling).strip().partition(" ")[0]
    if name not in _NUMBERS:
        raise DeviceError(f"{dev_type!r} is not a device or a target", remedy='Use "llvm" for the CPU, or "cuda".')
    return Device(_NUMBERS[name], dev_id)


def cpu(dev_id: int = 0) -> Device:
    return device("cpu", dev_id)


def cuda(dev_id: int = 0) -> Device:
    return device("cuda", dev_id)


def is_gpu(place: Any) -> bool:
    """`place` is a device, a target, or None for the CPU. One with no back end is refused."""
    kind = _CPU if place is None else device(place).device_type
    if kind not in (_CPU, _CUDA):
        remedy = 'Use the target "llvm" or "cuda". Thread bindings and barriers mean the same on both.'
        raise DeviceError(f"{device(place)} is not available: hybrid has no back end for it", remedy=remedy)
    return kind == _CUDA


def opened(place: Any) -> gpus.Device | None:
    """The runtime's GPU, or None for the CPU."""
    return gpus.find(device(place).device_id) if is_gpu(place) else None
