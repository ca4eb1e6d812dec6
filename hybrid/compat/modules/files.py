"""The file of an exported module: a line that names the format, a digest, and the pickled programs.

It holds no machine code, so it loads on any processor.
"""

import dataclasses
import hashlib
import pickle
from collections.abc import Sequence
from pathlib import Path

from hybrid.compat.modules.signature import Signature
from hybrid.errors import HybridError
from hybrid.ir import nodes

_MAGIC = b"hybrid module "
_FORMAT = 1
_DIGEST_BYTES = 32


def _header() -> bytes:
    """A pickle means the same only to nodes with the same fields, so those are part of the version."""
    classes = [each for _, each in sorted(vars(nodes).items()) if dataclasses.is_dataclass(each)]
    fields = [[field.name for field in dataclasses.fields(each)] for each in classes]
    return _MAGIC + f"{_FORMAT}.{hashlib.sha256(repr(fields).encode()).hexdigest()[:8]}".encode()


def write(path: Path, signatures: Sequence[Signature]) -> None:
    payload = pickle.dumps([(each.name, each.program, each.parameters, each.on_gpu) for each in signatures])
    path.write_bytes(_header() + b"\n" + hashlib.sha256(payload).digest() + payload)


def read(path: Path) -> list[Signature]:
    header, _, rest = path.read_bytes().partition(b"\n")
    digest, payload = rest[:_DIGEST_BYTES], rest[_DIGEST_BYTES:]
    remedy = "Build the module again, and write it with export_library."
    if not header.startswith(_MAGIC):
        raise HybridError(f"{path} was not written by hybrid's export_library", remedy=remedy)
    if header != _header():
        raise HybridError(f"{path} was written by a version of hybrid with another format", remedy=remedy)
    if digest != hashlib.sha256(payload).digest():
        raise HybridError(f"{path} is damaged", remedy=remedy)
    return [Signature(*parts) for parts in pickle.loads(payload)]
