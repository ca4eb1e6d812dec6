"""The gradients of random kernels match float64 differences, in the interpreter and then as compiled, threaded code.

HYBRID_FUZZ_CASES sets how many are tried, and HYBRID_FUZZ_SEED the first seed. A test's id is its seed.
With HYBRID_FUZZ_CASES set, every case is compiled; otherwise only a few are.
"""

import itertools
import os
import random
from dataclasses import replace

import numpy as np
import pytest

import hybrid
from hybrid.driver import pipeline
from hybrid.ir.nodes import LoopKind
from hybrid.ir.printer import show
from hybrid.ir.traversal import loops_in
from hybrid.planning.cpu import threads
from hybrid.planning.cpu.planner import plan
from hybrid.runtime.executable import Executable
from hybrid.transforms.autodiff import distribution
from tests.fuzz import gradient_generator, training_generator
from tests.support.checkpointing import shorten_stretches
from tests.support.differences import Call, NotSmoothError, check_gradients
from tests.support.stages import TINY, translated

FIRST = int(os.environ.get("HYBRID_FUZZ_SEED", "0"))
SEEDS = range(FIRST, FIRST + int(os.environ.get("HYBRID_FUZZ_CASES", "21")))
FINDS = (488,)  # a loop that is replayed twice over
COMPILES_ALL = "HYBRID_FUZZ_CASES" in os.environ
MACHINES = (TINY, replace(TINY, threads=2), replace(TINY, threads=2, vector_bytes=32))
RUNS = 4  # a worker may still be asleep when the first has ended


@pytest.fixture(scope="module", autouse=True)
def three_threads():
    before = hybrid.get_num_threads()
    hybrid.set_num_threads(3)
    yield
    hybrid.set_num_threads(before)


@pytest.fixture(autouse=True)
def small_thresholds(monkeypatch, request):
    """What pays only in large programs is done in these too."""
    seed = request.node.callspec.params["seed"] if "seed" in request.fixturenames else 1
    shorten_stretches(monkeypatch, bounded_too=seed % 3 == 0)
    monkeypatch.setattr(distribution, "FEWEST_TERMS", 1)
    monkeypatch.setattr(threads, "_FAIR_SHARE", 64)


def case_of(seed):
    """The first kernel from this seed that takes and gives floats, raises nothing, and stays of a modest size."""
    writer = training_generator.Writer if seed % 7 < 3 else gradient_generator.Writer
    for attempt in itertools.count():
        source, arrays = gradient_generator.draw(writer(1000 * seed + attempt))
        call = Call(translated(source, *arrays, strict=seed % 4 == 3), arrays)
        try:
            final = call.run()
        except (IndexError, ZeroDivisionError, AssertionError):
            continue
        if call.sources and call.results and all((np.abs(array) < 1e6).all() for array in final.values()):
            return source, call


def check_compiled(call, machine):
    """Outputs start as junk, to show unwritten cells."""
    executable, expected = Executable(pipeline.build(call.program, machine)), call.outputs()
    extents, plan_text = executable.extents(), show(executable.program)
    runs = [executable.new_outputs(extents) for _ in range(RUNS)]
    for output in itertools.chain(*runs):
        output[...] = 77
    inputs = [array.copy() for array in call.arrays]
    for outputs in runs:
        executable.run(inputs + outputs, (), extents)
    for outputs in runs:
        for actual, wanted in zip(outputs, expected, strict=True):
            np.testing.assert_allclose(actual, wanted, 1e-7, 1e-9 * np.abs(wanted).max(initial=1), err_msg=plan_text)


@pytest.mark.parametrize("seed", sorted({*SEEDS, *FINDS}))
def test_gradients_match_differences(seed):
    (source, call), choices = case_of(seed), random.Random(seed)
    print(source)
    wanted, seeded = (choices.sample(all_, choices.randint(1, len(all_))) for all_ in (call.sources, call.results))
    try:
        reverse = check_gradients(call, *((wanted, seeded) if seed % 3 == 2 else ()), reuse=seed % 2 == 0)
        if COMPILES_ALL or seed % 10 == 2:
            check_compiled(reverse, choices.choice(MACHINES))
        if seed % 10 == 1:
            check_gradients(reverse)
    except NotSmoothError:
        pytest.skip("the kernel has a kink or a jump at this point")


def test_plans_at_these_sizes_have_threads_vectors_and_partial_sums():
    _, call = case_of(2)
    reverse = call.backward({result: np.ones_like(call.run()[result]) for result in call.results})
    schedule = plan(pipeline.prepared(reverse.program), TINY)
    assert {LoopKind.PARALLEL, LoopKind.VECTOR} <= {loop.kind for loop in loops_in(schedule.program.body)}
    assert any("partial" in step.describe() for step in schedule.steps)
