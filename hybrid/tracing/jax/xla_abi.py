"""XLA's foreign function interface, as the C header that jaxlib ships describes it."""

import ctypes
import re
from functools import cache
from pathlib import Path
from typing import Any

import jax

from hybrid.errors import HybridError

MAJOR_VERSION = 0  # XLA raises it when a struct changes in any way but growing

_PREFIX = "XLA_FFI_"
_NUMBERS = {"size_t": ctypes.c_size_t, "int": ctypes.c_int, "int64_t": ctypes.c_int64, "uint32_t": ctypes.c_uint32}


class Header:
    """Names are given without XLA's prefix."""

    def __init__(self, text: str) -> None:
        text = re.sub(r"//.*", "", text).replace(_PREFIX, "")
        self._text = re.sub(r"_API_STRUCT_FIELD\((\w+)\);", r"void* \1;", text)
        self.version = self.constant("API_MAJOR"), self.constant("API_MINOR")
        if self.version[0] != MAJOR_VERSION:
            raise _unsupported(f"it has version {self.version[0]}, and hybrid knows {MAJOR_VERSION}")

    def constant(self, name: str) -> int:
        return int(self._find(rf"\b{name}\s*=?\s*(\d+)", name))

    def size(self, struct: str) -> int:
        return ctypes.sizeof(self._type(struct))

    def offset(self, struct: str, *path: str) -> int:
        """Of a field, or of a field of that, in bytes."""
        kind, offset = self._type(struct), 0
        for name in path:
            if name not in (fields := dict(kind._fields_)):
                raise _unsupported(f"{kind.__name__} has no field {name}")
            kind, offset = fields[name], offset + getattr(kind, name).offset
        return offset

    def _type(self, name: str) -> Any:
        if name.endswith("*"):
            return ctypes.c_void_p
        if name in _NUMBERS:
            return _NUMBERS[name]
        if re.search(rf"typedef enum \{{[^}}]*\}} {name};", self._text):
            return ctypes.c_int
        if alias := re.search(rf"typedef (\w+) {name};", self._text):
            return self._type(alias[1])
        body = self._find(rf"struct {name} \{{([^}}]*)\}}", name)
        fields = [(field, self._type(kind)) for kind, field in re.findall(r"(\w+\**)\s+(\w+);", body)]
        if len(fields) != body.count(";"):
            raise _unsupported(f"{name} has a field of an unknown form")
        return type(name, (ctypes.Structure,), {"_fields_": fields})

    def _find(self, pattern: str, name: str) -> str:
        if (found := re.search(pattern, self._text)) is None:
            raise _unsupported(f"it does not define {name}")
        return found[1]


@cache
def header() -> Header:
    try:
        return Header(Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h").read_text())
    except OSError as error:
        raise _unsupported(f"its header cannot be read ({error})") from None


def _unsupported(reason: str) -> HybridError:
    problem = f"the foreign function interface of JAX {jax.__version__} is not supported: {reason}"
    return HybridError(problem, remedy="Upgrade hybrid, or install a release of jax and jaxlib from 0.10 to 0.12.")
