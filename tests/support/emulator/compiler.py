"""Builds the stand-in library, once for each version of its source, and each kernel."""

import ctypes
import fcntl
import hashlib
import itertools
import subprocess
import tempfile
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
_FLAGS = ["-shared", "-fPIC", "-fno-plt", "-pipe", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off"]
_NUMBERS = itertools.count()


def _run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stderr[:3000]}")


@cache
def library():
    from cuda.pathfinder import find_nvidia_header_directory

    sources = sorted(HERE.glob("*.cpp"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources + sorted(HERE.glob("*.h"))))
    path = ROOT / ".emulator" / digest.hexdigest()[:16] / "libcuda.so.1"
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path.with_name("lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            options = ["-std=c++17", "-O1", "-fno-semantic-interposition", "-Wl,-soname,libcuda.so.1", *_FLAGS]
            headers = find_nvidia_header_directory("cudart")
            whole = "".join(f'#include "{source}"\n' for source in sources)  # so the standard headers are read once
            unfinished = path.with_name("unfinished")
            _run("c++", *options, "-I", headers, "-x", "c++", "-", "-ldl", "-o", unfinished, input=whole)
            unfinished.rename(path)
    return path


def compile_kernel(source):
    """The address of its `Kernel`. It is not optimised, since most kernels take longer to compile than to run."""
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/kernel{next(_NUMBERS)}.so"
        options = ["-O0", "-nostdlib", "-Werror=implicit-function-declaration", *_FLAGS]
        _run("cc", *options, "-I", HERE, "-x", "c", "-", "-x", "none", library(), "-o", path, input=source)
        return ctypes.addressof(ctypes.c_char.in_dll(ctypes.CDLL(path), "kernel"))
