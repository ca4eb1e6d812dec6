"""Check that the wheel holds every source file, and that it and a git URL each work outside the checkout."""

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
INSTALLED_AS = {"hybrid": "hybrid", "frontends": "hybrid/frontends", "runtime": "hybrid/runtime"}
TYPED_PROGRAM = "typed_program.py"  # an editor must find no fault with it

RUN_EXAMPLE = """
import pathlib, runpy, sys
runpy.run_path("matmul.py", run_name="__main__")
assert "hybrid" in sys.modules, "the example did not import hybrid"
for name, module in list(sys.modules.items()):
    if name.partition(".")[0] == "hybrid" and getattr(module, "__file__", None):
        path = pathlib.Path(module.__file__).resolve()
        assert path.is_relative_to(pathlib.Path(sys.prefix).resolve()), f"{name} was imported from {path}"
"""


def run(*command: str | Path, cwd: Path, **settings: str) -> str:
    """Return a command's output, or exit with it if the command fails."""
    # Inherited, these would point Python and git back at the checkout.
    leaks = {"PYTHONPATH", "GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE"}
    environment = {name: value for name, value in os.environ.items() if name not in leaks} | settings
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def copy_tracked_files(source: Path) -> list[str]:
    """Copy the tracked files into a new repository, so that its URL includes edits not yet committed."""
    names = [name for name in run("git", "ls-files", "-z", cwd=ROOT).split("\0") if name]
    names = [name for name in names if os.path.lexists(ROOT / name)]
    for name in names:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(ROOT / name, source / name, follow_symlinks=False)
    run("git", "init", cwd=source)
    run("git", "add", "--force", ".", cwd=source)
    author = ["-c", "user.name=check", "-c", "user.email=check@example.invalid", "-c", "commit.gpgsign=false"]
    run("git", *author, "commit", "-m", "Tracked files", cwd=source)
    return names


def check_contents(wheel: Path, tracked: list[str]) -> None:
    expected = set()
    for name in tracked:
        folder, _, rest = name.partition("/")
        if folder in INSTALLED_AS and not (ROOT / name).is_symlink():
            expected.add(f"{INSTALLED_AS[folder]}/{rest}")
    with zipfile.ZipFile(wheel) as archive:
        found = {name for name in archive.namelist() if not name.partition("/")[0].endswith(".dist-info")}
    # Every expected name starts with hybrid/, so equality also rules out a second top-level name.
    problems = [f"missing from the wheel: {name}" for name in sorted(expected - found)]
    problems += [f"unexpected in the wheel: {name}" for name in sorted(found - expected)]
    if problems:
        sys.exit("\n".join([*problems, "See `packages` and `package-data` in pyproject.toml."]))
    print(f"The wheel holds all {len(expected)} source files, and nothing else.", flush=True)


def check_installs(requirements: dict[str, str], source: Path, scratch: Path) -> None:
    python = scratch / "env" / "bin" / "python"
    pip = [sys.executable, "-m", "pip", "--python", str(python)]
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=scratch)
    shutil.copy(source / "examples" / "matmul.py", scratch)
    shutil.copy(source / "tests" / "support" / TYPED_PROGRAM, scratch)
    for kind, requirement in requirements.items():
        run(*pip, "install", "--no-compile", "-c", source / "requirements-dev.lock", requirement, cwd=scratch)
        # An empty cache makes the installed compiler do the work.
        run(python, "-I", "-c", RUN_EXAMPLE, cwd=scratch, HYBRID_CACHE_DIR=tempfile.mkdtemp(dir=scratch))
        if kind == "wheel":
            run(python, "-I", "-m", "hybrid", "selftest", cwd=scratch, HYBRID_CACHE_DIR=tempfile.mkdtemp(dir=scratch))
            run(sys.executable, "-m", "mypy", "--strict", "--python-executable", python, TYPED_PROGRAM, cwd=scratch)
        run(*pip, "uninstall", "--yes", "hybrid-script", cwd=scratch)
        print(f"The {kind} installs and runs the example.", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder).resolve()
        source = scratch / "source"
        tracked = copy_tracked_files(source)
        if "examples/matmul.py" not in tracked:
            sys.exit("examples/matmul.py is not tracked: `git add` it.")
        run(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", source, cwd=scratch)
        (wheel,) = (scratch / "dist").glob("*.whl")
        check_contents(wheel, tracked)
        check_installs({"wheel": str(wheel), "git URL": f"git+{source.as_uri()}"}, source, scratch)


if __name__ == "__main__":
    main()
