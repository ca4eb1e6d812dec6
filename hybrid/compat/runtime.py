"""What TVM's programs use around a build: targets, dtypes as objects, and temporary folders."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from contextvars import ContextVar
from functools import partial
from types import SimpleNamespace
from typing import Any, Self

from hybrid.compat.ndarray import cpu, device
from hybrid.errors import DeviceError
from hybrid.frontends.tir.datatypes import lanes_of, spelled

_ENTERED: ContextVar[tuple[Scoped, ...]] = ContextVar("entered", default=())

__version__ = "0.8.0"
int8, int32, float32, handle = "int8", "int32", "float32", "handle"
cl, opencl, metal, rocm, vulkan = (partial(device, name) for name in ("cl", "opencl", "metal", "rocm", "vulkan"))

_TYPE_CODES = {"int": 0, "uint": 1, "bool": 1, "float": 2, "handle": 3, "bfloat": 4}


class Scoped:
    """A setting that holds inside a `with` block."""

    @classmethod
    def _innermost(cls) -> Self | None:
        return next((each for each in _ENTERED.get() if isinstance(each, cls)), None)

    def __enter__(self) -> Self:
        _ENTERED.set((self, *_ENTERED.get()))
        return self

    def __exit__(self, *_: object) -> None:
        _ENTERED.set(_ENTERED.get()[1:])


class Target(Scoped):
    """From a string such as "llvm -mcpu=skylake", a dict with a "kind", or another target.

    Code is always made for this machine, whatever options a target has.
    """

    def __init__(self, target: Any, host: Any = None) -> None:
        self.attrs: dict[str, Any]
        if isinstance(target, Mapping):
            self.attrs = dict(target)
            name, host = self.attrs.pop("kind", None), host or self.attrs.pop("host", None)
        else:
            name, *options = str(target).split() or [""]
            pairs = (option.lstrip("-").partition("=") for option in options)
            self.attrs = {key: value or "1" for key, _, value in pairs}
        found = device(name)
        self.kind, self.target_name = SimpleNamespace(name=name, device_type=found.device_type), name
        self.keys = ["cpu"] if found == cpu() else [name, "gpu"]
        self.host: Target | None = getattr(target, "host", None) if host is None else Target(host)
        self.mcpu = self.attrs.get("mcpu", "")
        self.max_num_threads = int(self.attrs.get("max_num_threads", 1024))
        self.thread_warp_size = int(self.attrs.get("thread_warp_size", 1 if found == cpu() else 32))

    @staticmethod
    def current(allow_none: bool = True) -> Target | None:
        """The target of the innermost `with` block."""
        if not (Target._innermost() or allow_none):
            raise DeviceError("there is no current target", remedy="Use one in a `with` block.")
        return Target._innermost()

    def __repr__(self) -> str:
        return " ".join([self.kind.name, *(f"-{key}={value}" for key, value in self.attrs.items())])


create, current_target = Target, Target.current


def cuda(model: str = "unknown", *options: object, **named: object) -> Target:
    return Target(f"cuda -model={model}")


def arm_cpu(model: str = "unknown", options: object = None) -> Target:
    return Target(f"llvm -device=arm_cpu -model={model}")


def enabled(target: object) -> bool:
    """Whether programs can be built for a target, and run."""
    try:
        return device(target).exist
    except DeviceError:
        return False


class DataType(str):
    """A dtype's name, which also knows its parts."""

    def __init__(self, type_str: object) -> None:
        name = spelled(type_str)
        kind, *width = re.findall(r"\d+|[a-w]+", name)
        self.type_code, self.lanes = _TYPE_CODES[kind], lanes_of(name)
        self.bits = 1 if kind == "bool" else int(width[0]) if width else 64


class TempDirectory:
    """A folder that lasts until it is removed, or this object is."""

    def __init__(self) -> None:
        self.temp_dir = tempfile.mkdtemp()
        self.remove = weakref.finalize(self, shutil.rmtree, self.temp_dir, ignore_errors=True)

    def relpath(self, name: str) -> str:
        return os.path.join(self.temp_dir, name)

    def listdir(self) -> list[str]:
        return os.listdir(self.temp_dir)


tempdir = TempDirectory
