"""NVIDIA's own checks for stray accesses and races, over the self-test's kernels."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.conftest import ROOT

SELFTEST = [sys.executable, "-m", "hybrid", "selftest", "cuda", "--size", "512"]


def run(*command):
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    if "Device not supported" in done.stdout:
        pytest.skip("compute-sanitizer cannot attach to this device")
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-2000:]


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_finds_nothing(tool, real_gpu):
    folders = [os.environ["PATH"], os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")]
    if not (sanitizer := shutil.which("compute-sanitizer", path=os.pathsep.join(folders))):
        pytest.skip("compute-sanitizer is neither on the PATH nor in the toolkit")
    run(*SELFTEST)  # which fills the cache, so that nothing compiles under the sanitizer
    # Asking for a device or a function that is not there is no fault.
    run(sanitizer, "--tool", tool, "--report-api-errors", "no", "--error-exitcode", "1", *SELFTEST)
