"""The disk cache: any failure is a miss, and a damaged entry is never returned.

An entry is written under another name and then renamed, and it starts with a digest of its key and contents. Entries
hold machine code, so only files that nobody but this user could have written are read.
"""

import hashlib
import importlib.metadata
import os
import pickle
import re
import stat
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

import platformdirs

from hybrid.runtime import host, native

T = TypeVar("T")
SOURCES = ("errors.py", "ir", "analysis", "codegen", "runtime")  # what turns generated source into machine code
MOST_BYTES = 512 << 20
_OURS = re.compile(r"[0-9a-f]{64}\.(entry|\w+\.partial)")
_ABANDONED = 3600  # seconds after which a partial file's writer is taken to have died
_DIGEST_BYTES = 32
_room: dict[Path, int] = {}  # the bytes that may be written to each folder before it is listed again


def folder() -> Path:
    return Path(os.environ.get("HYBRID_CACHE_DIR") or platformdirs.user_cache_dir("hybrid")).expanduser() / "compiled"


def remembered(key: str, make: Callable[[], T]) -> T:
    if (stored := read(key)) is None:
        write(key, pickle.dumps(value := make()))
        return value
    with native.collector_paused():
        return pickle.loads(stored)  # type: ignore[no-any-return]


def key_of(content: str, sources: tuple[str, ...] = SOURCES) -> str:
    """It changes with the content, the processor, the libraries that compile, and these parts of our own source."""
    parts = (_toolchain(), *map(_source_digest, sources), content.encode(errors="backslashreplace"))
    return hashlib.sha256(b"".join(parts)).hexdigest()


@cache
def _toolchain() -> bytes:
    versions = [importlib.metadata.version(name) for name in ("numba", "llvmlite", "islpy", "numpy")]
    return repr((versions, sys.version, host.target())).encode()


@cache
def _source_digest(name: str) -> bytes:
    path = Path(__file__).parents[1] / name
    files = sorted(path.rglob("*.py")) if path.is_dir() else [path]
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).digest()


def _digest(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def read(key: str) -> bytes | None:
    try:
        with (folder() / f"{key}.entry").open("rb") as file:
            status = os.fstat(file.fileno())
            if status.st_uid != os.geteuid() or status.st_mode & 0o022:
                return None
            digest, payload = file.read(_DIGEST_BYTES), file.read()
            with suppress(OSError):
                os.utime(file.fileno())  # entries leave in the order of their last use
    except OSError:
        return None
    return payload if digest == _digest(key, payload) else None


def write(key: str, payload: bytes) -> None:
    with suppress(OSError):
        home = folder()
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, partial = tempfile.mkstemp(".partial", f"{key}.", home)
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(_digest(key, payload) + payload)
            os.replace(partial, home / f"{key}.entry")
        finally:
            Path(partial).unlink(missing_ok=True)
            _trim(home, len(payload))


def sizes() -> list[int]:
    """Of the entries, in bytes."""
    return [status.st_size for path, status in _own_files(folder()) if path.suffix == ".entry"]


def clear() -> tuple[list[int], list[OSError]]:
    """Removes every entry, but not one that is being written. Gives their sizes, and the errors that it met."""
    removed, failures = [], []
    for path, status in _own_files(folder()):
        if path.suffix == ".entry" or _is_abandoned(path, status):
            try:
                path.unlink(missing_ok=True)
                removed.append(status.st_size)
            except OSError as error:
                failures.append(error)
    return removed, failures


def _trim(home: Path, added: int) -> None:
    """Listing a full folder takes longer than a small compile, so it is done only as often as it must be."""
    if (room := _room.get(home, 0) - added) > 0:
        _room[home] = room
        return
    files = _own_files(home)
    total = sum(status.st_size for _, status in files)
    for path, status in sorted(files, key=lambda file: file[1].st_mtime):
        if total > MOST_BYTES or _is_abandoned(path, status):
            path.unlink(missing_ok=True)
            total -= status.st_size
    _room[home] = min(MOST_BYTES - total, MOST_BYTES // 64)  # other processes may be writing too


def _own_files(home: Path) -> list[tuple[Path, os.stat_result]]:
    """The folder may hold anything else. We make no links or folders in it, whatever their names."""
    files = []
    with suppress(FileNotFoundError), os.scandir(home) as entries:
        for entry in entries:
            if _OURS.fullmatch(entry.name):
                with suppress(FileNotFoundError):  # another process has removed it
                    files.append((Path(entry.path), entry.stat(follow_symlinks=False)))
    return [(path, status) for path, status in files if stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()]


def _is_abandoned(path: Path, status: os.stat_result) -> bool:
    return path.suffix == ".partial" and status.st_mtime < time.time() - _ABANDONED
