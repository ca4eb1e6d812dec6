"""The small things that TVM's programs use around a build."""

import os
import re
import shutil
import tempfile
import weakref
from functools import partial

from hybrid.compat.modules.devices import device
from hybrid.errors import DeviceError
from hybrid.frontends.tir.datatypes import lanes_of, spelled

__version__ = "0.8.0"
int8, int32, float32, handle = "int8", "int32", "float32", "handle"
cl, opencl, metal, rocm, vulkan = (partial(device, name) for name in ("cl", "opencl", "metal", "rocm", "vulkan"))

_TYPE_CODES = {"int": 0, "uint": 1, "bool": 1, "float": 2, "handle": 3, "bfloat": 4}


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
