"""Sizes that the simulator is too slow for, and NVIDIA's own checks for stray accesses and races."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hybrid
from benchmarks.tables.core import CORE
from benchmarks.tables.graphs import GRAPHS
from hybrid import Tensor, ops
from tests.conftest import ROOT
from tests.support import graph_kernels as k
from tests.support.devices import on_gpu


@pytest.mark.parametrize("name", CORE)
def test_workloads(name):
    work = CORE[name]
    inputs = work.inputs()
    assert work.error(hybrid.kernel(work.kernel)(*map(on_gpu, inputs)).asnumpy(), inputs) < 1


@pytest.mark.parametrize("name", GRAPHS)
def test_graphs(name):
    work = GRAPHS[name]
    inputs = work.inputs()
    assert work.error(hybrid.jit(work.kernel)(*map(on_gpu, inputs)).asnumpy(), inputs) < 1


def test_more_rows_than_a_grid_has_in_y():
    x = k.sample(70_001, 3)
    assert_array_equal(k.bump(on_gpu(x)), x + 1)
    assert_array_equal(on_gpu(x).max(1), x.max(1))


def test_more_elements_than_32_bits_count():
    """It needs 9 GB of the GPU's memory."""
    row = np.arange(2**16 + 1).astype("int8")
    x = ops.broadcast_to(on_gpu(row), (2**16 + 3, len(row)))
    bumped = k.bump(x)
    assert bumped.size > 2**32
    for at in (0, 2**15, -1):
        assert_array_equal(bumped[at], row + 1)
    assert_array_equal(bumped.min(0), row + 1)
    with pytest.raises(IndexError):
        k.gather(x, Tensor([len(x)]).to("cuda"))


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_finds_nothing(tool):
    if not (sanitizer := shutil.which("compute-sanitizer")):
        pytest.skip("compute-sanitizer is not on the PATH")
    tests = [
        sys.executable,
        "-m",
        "pytest",
        "--hardware",
        "-q",
        "tests/test_gpu_programs.py",
        "tests/fuzz/test_gpu_fuzz.py",
    ]
    command = [sanitizer, "--tool", tool, "--error-exitcode", "1", *tests]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:]
