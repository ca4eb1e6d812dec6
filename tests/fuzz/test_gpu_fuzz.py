"""The kernel, gradient, graph and schedule fuzzers, on a GPU. Without one, the first three run on the emulator.

HYBRID_FUZZ_CASES sets how many cases each tries, and HYBRID_FUZZ_SEED the first seed. A test's id is its seed. Most
cases are planned for a tiny GPU, so that small shapes get tiles, several blocks and two-stage reductions.
"""

import os
import random
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hybrid
from hybrid import nd
from hybrid.driver import cache
from hybrid.transforms.autodiff import distribution
from hybrid.transforms.passes.summation import chains
from tests.fuzz.pipeline_generator import Pipeline
from tests.fuzz.test_autodiff_fuzz import case_of as differentiable_case
from tests.fuzz.test_graph_fuzz import inputs_for, random_graph
from tests.fuzz.test_kernel_fuzz import assert_same, called, case_of, laid_out, outcome, plain_python
from tests.support import graph_kernels as k
from tests.support.checkpointing import shorten_stretches
from tests.support.devices import on_gpu
from tests.support.stages import SHORT_CHAINS, TINY_GPU

FIRST = int(os.environ.get("HYBRID_FUZZ_SEED", "0"))


def seeds(usual):
    return pytest.mark.parametrize("seed", range(FIRST, FIRST + int(os.environ.get("HYBRID_FUZZ_CASES", usual))))


@pytest.fixture(autouse=True)
def planned_for(seed, gpu, monkeypatch):
    if seed % 3:
        monkeypatch.setattr(cache, "_described", lambda device: TINY_GPU)
    if seed % 2 == 0:
        monkeypatch.setattr(chains, "LIMITS", SHORT_CHAINS)


@pytest.mark.emulated
@seeds(8)
def test_kernels_agree_with_plain_python(seed):
    """Every fourth meets other layouts, and enough shapes for its extents to be left to run time."""
    case, choices = case_of(seed), random.Random(seed)
    kernel, varies = hybrid.kernel(case.source, strict=case.strict), seed % 4 == 1
    layouts = choices.choices(["dense", "columns", "reversed", "spaced"][: 4 if varies else 1], k=len(case.inputs))
    for turn in range(4 if varies else 1):
        sizes = dict(zip(case.sizes, [*choices.sample(range(2, 10), 2), choices.randrange(10, 20)], strict=True))
        arrays = case.arrays(sizes) if turn else case.arrays()
        actual = outcome(called, kernel, *map(on_gpu, map(laid_out, arrays, layouts)))
        actual = [tensor.asnumpy() for tensor in actual] if isinstance(actual, list) else actual
        assert_same(actual, plain_python(case.source, arrays), f"call {turn}, with {layouts}", case.source)


@seeds(8)
def test_schedules_give_the_plain_answer(seed):
    pipeline = Pipeline(seed)
    schedule, notes = pipeline.schedule()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* is not vectorised")
        try:
            hybrid.lower(schedule, pipeline.arguments)
        except hybrid.ScheduleError:
            schedule, notes = [value.tensor for value in pipeline.outputs], "left to the planner"
        module = hybrid.build(schedule, pipeline.arguments, "cuda")
    outputs = [nd.array(np.full(value.array.shape, 77), nd.cuda()) for value in pipeline.outputs]
    module(*(nd.array(value.array, nd.cuda()) for value in pipeline.inputs), *outputs)
    for output, wanted in zip(outputs, pipeline.outputs, strict=True):
        assert_array_equal(output.numpy(), wanted.array, f"{notes}")


@pytest.mark.emulated
@seeds(3)
def test_gradients_agree_with_the_interpreter(seed, gpu, monkeypatch):
    """The CPU's fuzzer checks the same backward programs against differences."""
    shorten_stretches(monkeypatch, bounded_too=seed % 3 == 0)
    monkeypatch.setattr(distribution, "FEWEST_TERMS", 1)
    (source, call), generator = differentiable_case(seed), np.random.default_rng(seed)
    final = call.run()
    reverse = call.backward(
        {each: generator.normal(size=final[each].shape) for each in call.results}, reuse=seed % 2 == 0
    )
    executable = cache.load(reverse.program, gpu)
    outputs = executable.new_outputs(extents := executable.extents())
    executable.run([on_gpu(array.copy()).storage() for array in reverse.arrays] + outputs, (), extents)
    for found, wanted in zip(outputs, reverse.outputs(), strict=True):
        assert_allclose(hybrid.Tensor(found), wanted, 1e-7, 1e-9 * np.abs(wanted).max(initial=1), err_msg=source)


@pytest.mark.emulated
@seeds(1)
def test_fusion_never_changes_the_answer(seed):
    graph, outcomes = random_graph(seed), []
    for function in (graph, hybrid.jit(graph)):
        inputs = [on_gpu(tensor.asnumpy()) for tensor in inputs_for(seed)]
        results, count = k.launches(function, *inputs)
        outcomes.append(([*results, *(tensor.asnumpy() for tensor in inputs)], count))
    (wanted, eager_count), (found, fused_count) = outcomes
    if fused_count > eager_count:  # a graph may copy a slice that is only a view in eager mode
        assert fused_count <= k.launches(k.unfused(graph), *inputs)[1]
    for array, expected in zip(found, wanted, strict=True):
        assert array.dtype == expected.dtype
        assert_array_equal(array.astype("float64"), expected.astype("float64"), strict=True)
