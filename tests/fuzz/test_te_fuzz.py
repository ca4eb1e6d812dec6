"""Random schedules of random tensor expressions: each is refused, or gives the plain-Python answer.

The interpreter runs every lowered program, and also finds unchecked indices and unwritten elements. Some are compiled.
"""

import os
import warnings

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hybrid
from hybrid.frontends.te.lowering import lower_schedule
from hybrid.ir.interpreter import interpret
from tests.fuzz.pipeline_generator import Pipeline

CASES = int(os.environ.get("HYBRID_FUZZ_CASES", "60"))
FIRST = int(os.environ.get("HYBRID_FUZZ_SEED", "0")) * 100_000
COMPILED_SHARE = 1 if "HYBRID_FUZZ_CASES" in os.environ else 4
BATCH = 20


def outcome(seed, compiles):
    pipeline = Pipeline(seed)
    schedule, notes = pipeline.schedule()
    story, inputs = f"seed {seed}: {notes}", [value.array for value in pipeline.inputs]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* is not vectorised")
        try:
            lowered = lower_schedule(schedule, pipeline.arguments)
        except hybrid.ScheduleError:
            return "refused"
        module = hybrid.build(schedule, pipeline.arguments) if compiles else None
    program = lowered.program
    arrays = {lowered.buffers[param].name: array for param, array in zip(lowered.params, inputs, strict=False)}
    sizes = {lowered.variables[var].name: size for var, size in pipeline.sizes.items() if var in lowered.variables}
    made = interpret(program, [arrays[buffer.name] for buffer in program.inputs], sizes)
    results = dict(zip((buffer.name for buffer in program.outputs), made, strict=True))
    for param, wanted in zip(lowered.params[len(inputs) :], pipeline.outputs, strict=True):
        assert_array_equal(results[lowered.buffers[param].name], wanted.array, story)
    if module:
        outputs = [np.full(value.array.shape, 77) for value in pipeline.outputs]
        module(*inputs, *outputs)
        for output, wanted in zip(outputs, pipeline.outputs, strict=True):
            assert_array_equal(output, wanted.array, story)
    return "right"


@pytest.mark.parametrize("start", range(FIRST, FIRST + CASES, BATCH))
def test_random_schedules(start):
    outcomes = [outcome(seed, seed % COMPILED_SHARE == 0) for seed in range(start, start + BATCH)]
    print(f"{outcomes.count('right')} right, {outcomes.count('refused')} refused")
    assert outcomes.count("right") >= BATCH // 3  # or the test would pass by refusing everything
