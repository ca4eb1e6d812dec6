"""Set up .venv and run a development task.

python3 dev.py example             run examples/matmul.py
python3 dev.py test [pytest args]  install PyTorch, JAX, Dask and the CUDA compiler, and run the tests
python3 dev.py check               lint, type-check, and check the packaging
python3 dev.py names               write the list of public names, docs/names.txt, after adding one
python3 dev.py bench [args]        install PyTorch and JAX, and run the benchmark; --help lists its tables
python3 dev.py gpu-test [args]     run the GPU tests on a real GPU, at full sizes too
python3 dev.py gpu-bench [args]    time the workloads on a GPU, beside PyTorch

The last two use the Python that runs this, with its own CUDA and PyTorch, if it has what they need. They then need no
network.
"""

from __future__ import annotations

import ctypes
import hashlib
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = str(VENV / "bin" / "python")
LOCK = "requirements-dev.lock"
# The basic tests come first, and the slowest last. --hardware leaves out those that use no device.
GPU_TESTS = ["tests/runtime/test_gpu_runtime.py", "tests/test_gpu_programs.py"]
GPU_TESTS += ["tests/runtime/test_device_copies.py", "tests/fuzz/test_gpu_fuzz.py", "tests/fuzz/test_view_fuzz.py"]
_SLOWEST = ["tests/hardware/test_sizes.py", "tests/hardware/test_sanitizers.py"]
GPU_TESTS += sorted({f"tests/hardware/{path.name}" for path in ROOT.glob("tests/hardware/test_*.py")} - set(_SLOWEST))
GPU_TESTS += _SLOWEST
GPU_OPTIONS = "--hardware -v -rfEs --tb=short -n auto --maxschedchunk 1"
GPU_OPTIONS += " -o faulthandler_timeout=130 -o faulthandler_exit_on_timeout=true"  # for a kernel that never ends
GPU_TABLES = ["launches", "gpu"]  # unless the first argument names another, or a row

# The user's arguments go to a task's last command.
TASKS = {
    "example": [[PYTHON, "examples/matmul.py"]],
    "test": [[PYTHON, "-m", "pytest", "-n", "auto", "--dist", "worksteal"]],
    "check": [
        [PYTHON, "-m", "ruff", "check"],
        [PYTHON, "-m", "ruff", "format", "--check"],
        [PYTHON, "-m", "mypy", "--strict", "-p", "hybrid"],
        [str(VENV / "bin" / "lint-imports"), "--no-cache"],
        [PYTHON, ".ci/check_package.py"],
    ],
    "names": [[PYTHON, "-m", "tests.support.public_names"]],
    "bench": [[PYTHON, "-m", "benchmarks"]],
    "gpu-test": [[PYTHON, "-m", "pytest", *GPU_OPTIONS.split(), *GPU_TESTS]],
    "gpu-bench": [[PYTHON, "-m", "benchmarks"]],
}
EXTRAS = {"test": {"test"}, "check": {"test"}, "names": {"test"}, "bench": {"bench"}}
_TO_COMPILE = ["astor", "islpy", "ml_dtypes", "numba", "numba_cuda", "platformdirs"]
GPU_MODULES = {"gpu-test": [*_TO_COMPILE, "pytest", "xdist"], "gpu-bench": _TO_COMPILE}


def gpu_extras() -> set[str]:
    """Those that suit the driver. The index's PyTorch is large, and needs a driver for CUDA 13."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return {"cuda"}
    return {"cuda12"} if version.value < 13000 else {"cuda", "torch"}


def run(command: list[str]) -> None:
    print("+", " ".join(command).replace(f"{ROOT}/", ""), file=sys.stderr, flush=True)
    status = subprocess.call(command, cwd=ROOT, env=os.environ | {"PYTHONUNBUFFERED": "1"})
    if status:
        sys.exit(status)


def set_up(extras: set[str]) -> None:
    """Install the lock and the project, unless .venv already holds this version of them."""
    # A virtual environment does not survive a move, so its location is part of its identity.
    home = VENV / "created-at"
    if not (Path(PYTHON).exists() and home.exists() and home.read_bytes() == bytes(ROOT)):
        run([sys.executable, "-m", "venv", "--clear", str(VENV)])
        home.write_bytes(bytes(ROOT))
    digest = hashlib.sha256((ROOT / LOCK).read_bytes() + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    stamp = VENV / "installed"
    version, *installed = stamp.read_text().split() if stamp.exists() else [""]
    if version == digest and extras <= set(installed):
        return
    wanted = sorted(extras.union(installed) if version == digest else extras)
    stamp.unlink(missing_ok=True)
    run([PYTHON, "-m", "pip", "install", "--quiet", "-r", LOCK, "-e", f".[{','.join(wanted)}]" if wanted else "."])
    stamp.write_text(" ".join([digest, *wanted]))


def main(arguments: list[str]) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"hybrid needs Python 3.11 or later, and this is {sys.version.split()[0]}. Try: python3.11 dev.py")
    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__)
        return
    if not arguments or arguments[0] not in TASKS:
        sys.exit(__doc__)
    task, *extra = arguments
    *first, last = TASKS[task]
    if task not in GPU_MODULES:
        set_up(EXTRAS.get(task, set()))
    elif missing := [name for name in GPU_MODULES[task] if not find_spec(name)]:
        print(f"This Python lacks {', '.join(missing)}, so .venv is used.", file=sys.stderr)
        set_up(gpu_extras())
    else:
        last = [sys.executable, *last[1:]]
    if task == "gpu-bench" and (not extra or extra[0].startswith("-")):
        extra = GPU_TABLES + extra
    for command in [*first, last + extra]:
        run(command)


if __name__ == "__main__":
    main(sys.argv[1:])
