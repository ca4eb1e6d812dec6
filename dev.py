"""Set up .venv and run a development task.

python3 dev.py example             run examples/matmul.py
python3 dev.py test [pytest args]  run the tests
python3 dev.py check               lint, type-check, and check the packaging
python3 dev.py bench [args]        install PyTorch and JAX, and run the benchmarks
"""

from __future__ import annotations

import hashlib
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = str(VENV / "bin" / "python")
LOCK = "requirements-dev.lock"

# The user's arguments go to a task's last command.
TASKS = {
    "example": [[PYTHON, "examples/matmul.py"]],
    "test": [[PYTHON, "-m", "pytest", "-n", "auto"]],
    "check": [
        [PYTHON, "-m", "ruff", "check"],
        [PYTHON, "-m", "ruff", "format", "--check"],
        [PYTHON, "-m", "mypy", "--strict", "-p", "hybrid"],
        [str(VENV / "bin" / "lint-imports")],
        [PYTHON, ".ci/check_package.py"],
    ],
    "bench": [[PYTHON, "-m", "benchmarks"]],
}


def run(command: list[str]) -> None:
    print("+", " ".join(command).replace(f"{ROOT}/", ""), file=sys.stderr, flush=True)
    status = subprocess.call(command, cwd=ROOT)
    if status:
        sys.exit(status)


def set_up(bench: bool) -> None:
    """Install the lock and the project, unless .venv already holds this version of them."""
    # A virtual environment does not survive a move, so its location is part of its identity.
    home = VENV / "created-at"
    if not (Path(PYTHON).exists() and home.exists() and home.read_bytes() == bytes(ROOT)):
        run([sys.executable, "-m", "venv", "--clear", str(VENV)])
        home.write_bytes(bytes(ROOT))
    digest = hashlib.sha256((ROOT / LOCK).read_bytes() + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    stamp = VENV / "installed"
    if stamp.exists() and stamp.read_text() in ([f"{digest} bench"] if bench else [digest, f"{digest} bench"]):
        return
    stamp.unlink(missing_ok=True)
    run([PYTHON, "-m", "pip", "install", "--quiet", "-r", LOCK, "-e", ".[bench]" if bench else "."])
    stamp.write_text(f"{digest} bench" if bench else digest)


def main(arguments: list[str]) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"hybrid needs Python 3.11 or later, and this is {sys.version.split()[0]}. Try: python3.11 dev.py")
    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__)
        return
    if not arguments or arguments[0] not in TASKS:
        sys.exit(__doc__)
    task, *extra = arguments
    set_up(bench=task == "bench")
    *first, last = TASKS[task]
    for command in [*first, last + extra]:
        run(command)


if __name__ == "__main__":
    main(sys.argv[1:])
