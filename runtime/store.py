"""Bytes on disk by key, for a cache: any failure is a miss, and a damaged entry is never returned.

An entry is written under another name and then renamed, and it starts with a digest of its key and contents. Entries
hold machine code, so only files that nobody but this user could have written are read.
"""

import hashlib
import os
import re
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import platformdirs

MOST_BYTES = 512 << 20
_OURS = re.compile(r"[0-9a-f]{64}\.(entry|\w+\.partial)")
_ABANDONED = 3600  # seconds after which a partial file's writer is taken to have died
_DIGEST_BYTES = 32


def folder() -> Path:
    return Path(os.environ.get("HYBRID_CACHE_DIR") or platformdirs.user_cache_dir("hybrid")).expanduser() / "compiled"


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
            _trim(home)


def _trim(home: Path) -> None:
    files = []
    for entry in os.scandir(home):
        if _OURS.fullmatch(entry.name):
            with suppress(OSError):  # another process may be trimming too
                files.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    total = sum(size for _, size, _ in files)
    for used, size, path in sorted(files):
        if total > MOST_BYTES or (path.endswith(".partial") and used < time.time() - _ABANDONED):
            Path(path).unlink(missing_ok=True)
            total -= size
