"""Set up .venv and run a development task.

python3 dev.py example             run examples/matmul.py
python3 dev.py test [pytest args]  install PyTorch, JAX, Dask and the CUDA compiler, and run the tests
python3 dev.py check               lint, type-check, and check the packaging
python3 dev.py names               write the list of public names, docs/names.txt, after adding one
python3 dev.py bench [args]        install PyTorch and JAX, and run the benchmark; --help lists its tables
python3 dev.py gpu-test [args]     run the GPU tests on a real GPU, at full sizes too
python3 dev.py gpu-bench [args]    time the workloads on a GPU, beside PyTorch
"""

from __future__ import annotations

import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = str(VENV / "bin" / "python")
LOCK = "requirements-dev.lock"
GPU_TESTS = ["tests/runtime/test_gpu_runtime.py", "tests/test_gpu_programs.py", "tests/fuzz/test_gpu_fuzz.py"]
GPU_TESTS += ["tests/fuzz/test_view_fuzz.py::test_views_and_updates_on_a_gpu"]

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
    "gpu-test": [[PYTHON, "-m", "pytest", "--hardware", "-rs", "tests/hardware", *GPU_TESTS]],
    "gpu-bench": [[PYTHON, "-m", "benchmarks", "launches", "gpu"]],
}
# PyTorch is large, and of no use to the GPU's tasks where there is no GPU.
_FOR_A_GPU = {"cuda", "torch"} if shutil.which("nvidia-smi") else {"cuda"}
EXTRAS = {
    "test": {"test"},
    "check": {"test"},
    "names": {"test"},
    "bench": {"bench"},
    "gpu-test": _FOR_A_GPU,
    "gpu-bench": _FOR_A_GPU,
}


def run(command: list[str]) -> None:
    print("+", " ".join(command).replace(f"{ROOT}/", ""), file=sys.stderr, flush=True)
    status = subprocess.call(command, cwd=ROOT)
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
    set_up(EXTRAS.get(task, set()))
    *first, last = TASKS[task]
    for command in [*first, last + extra]:
        run(command)


if __name__ == "__main__":
    main(sys.argv[1:])
