import compileall
import gc
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import ml_dtypes  # noqa: F401 (NumPy then knows "bfloat16" by name)
import pytest

ROOT = Path(__file__).parents[1]
# Idle threads that spin would take cores from the other tests.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def pytest_addoption(parser):
    parser.addoption("--hardware", action="store_true", help="run only the GPU tests, and on a real GPU")
    parser.addoption(
        "--emulator", action="store_true", help="run the simulator's tests, and full sizes, on the emulator"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "emulated(wanted=True): the `gpu` fixture gives the emulator, not the simulator")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--hardware"):
        config.hook.pytest_deselected(items=[item for item in items if "gpu" not in item.fixturenames])
        items[:] = [item for item in items if "gpu" in item.fixturenames]
        for item in items:  # that machine's PyTorch, JAX and CuPy are not those of the lock, and warn of other things
            item.add_marker(pytest.mark.filterwarnings("default"))


def pytest_sessionstart(session):
    """The tests start many processes that write no bytecode, and each would compile our source again."""
    if not hasattr(session.config, "workerinput"):
        for folder in ("hybrid", "frontends", "runtime"):
            compileall.compile_dir(ROOT / folder, quiet=2)
    gc.set_threshold(50_000)  # by default, going over PyTorch's and JAX's objects takes a tenth of the run


@pytest.fixture
def gpu(request, monkeypatch):
    """The device that `cuda` means during the test: with --hardware a real one, and otherwise the simulator.

    For a test that is marked `emulated`, the emulator takes the simulator's place.
    """
    from hybrid import context
    from hybrid.runtime.cuda import device

    mark = request.node.get_closest_marker("emulated")
    if request.config.getoption("--hardware"):
        monkeypatch.setenv("NUMBA_ENABLE_CUDASIM", "0")
    elif all(mark.args) if mark else request.config.getoption("--emulator"):
        request.getfixturevalue("emulator")
    else:
        monkeypatch.setenv("NUMBA_ENABLE_CUDASIM", "1")
    if reason := device.absence():
        pytest.skip(reason)
    yield (found := device.find())
    context.reset_context()
    if request.config.getoption("--hardware"):
        _leave_if_faulted(found, request.config)


def _leave_if_faulted(gpu, config):
    """After a kernel's fault a process can no longer use the GPU. xdist starts another for the remaining tests."""
    from hybrid import DeviceError

    try:
        gpu.synchronize(None)
    except DeviceError as error:
        if hasattr(config, "workerinput"):
            os._exit(1)
        pytest.exit(str(error), 1)


@pytest.fixture
def emulator(request, monkeypatch):
    """`cuda` means the emulator, as an H100 or in the `Pose` that is this fixture's parameter."""
    from tests.support.emulator.device import Pose
    from tests.support.emulator.fixtures import emulating

    if request.config.getoption("--hardware"):
        pytest.skip("it needs the emulator, which would hide the real driver")
    with emulating(getattr(request, "param", Pose()), monkeypatch):
        yield


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """No test sees the user's cache, or another run's."""
    os.environ["HYBRID_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def run_python(tmp_path):
    """Runs a program in a new process, with a cache of this test's own, and gives what it printed."""

    def run(source, *args, **environment):
        program = tmp_path / "program.py"
        program.write_text(textwrap.dedent(source))
        settings = {**os.environ, "HYBRID_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": str(ROOT), **environment}
        done = subprocess.run(
            [sys.executable, "-B", program, *args], env=settings, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run
