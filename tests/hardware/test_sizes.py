"""Sizes that the simulator is too slow for."""

import math
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hybrid
from benchmarks.gpu_rounds import trials
from benchmarks.tables import kernel_rows
from benchmarks.tables.graphs import GRAPHS
from hybrid import Tensor, ops
from tests.support import graph_kernels as k
from tests.support.devices import on_gpu

ROWS = kernel_rows()
QUICK = ["stencil", "residual_layernorm"]  # without an option, only these run, on the emulator
pytestmark = pytest.mark.emulated


def pytest_generate_tests(metafunc):
    wants_all = metafunc.config.getoption("--hardware") or metafunc.config.getoption("--emulator")
    for parameter, names in ("row_name", ROWS), ("graph_name", GRAPHS):
        if parameter in metafunc.fixturenames:
            metafunc.parametrize(parameter, [name for name in names if wants_all or name in QUICK])


def test_each_kernel_and_backward_pass_of_the_benchmark(row_name, request):
    """At the CPU's sizes, where the references are quick. The benchmark checks the larger ones."""
    row = replace(ROWS[row_name], routes=ROWS[row_name].routes[:1])
    if "to_torch" in row.routes:
        request.getfixturevalue("torch")
    inputs = row.inputs()
    ((_, _, trial),) = trials(row, ["hybrid"], inputs)
    replace(trial, expected=row.expected(inputs)).check(trial.prepared()())


def test_graphs(graph_name):
    work = GRAPHS[graph_name]
    inputs = work.inputs()
    assert work.error(hybrid.jit(work.kernel)(*map(on_gpu, inputs)).asnumpy(), inputs) < 1


def test_tuning_with_real_events(real_gpu):
    x = k.sample(40, 256)
    kernel, there = hybrid.kernel(lambda x: x + 1), on_gpu(x)
    found = hybrid.tune(kernel, there, budget=math.inf, progress=False)
    assert len(found.trials) > 1 and all(trial.seconds for trial in found.trials)
    assert_array_equal(kernel(there), x + 1)


def test_more_rows_than_a_grid_has_in_y():
    x = k.sample(70_001, 3)
    assert_array_equal(k.bump(on_gpu(x)), x + 1)
    assert_array_equal(on_gpu(x).max(1), x.max(1))


def test_more_elements_than_32_bits_count(real_gpu):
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
