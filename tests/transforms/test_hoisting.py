"""Nests whose bounds and indices use run-time scalars keep their answers and their faults when checks are hoisted."""

import os
import random

import numpy as np
import pytest

import hybrid
from hybrid.ir.interpreter import interpret
from hybrid.ir.nodes import If
from hybrid.planning.cpu.planner import plan
from hybrid.transforms.passes.pipeline import AFTER_SCHEDULING, BEFORE_SCHEDULING, run_passes
from tests.support.agreement import translation_of
from tests.support.stages import TINY

BOUNDS = ["m", "n", "m, n", "1, n", "m, 7", "n - m", "m + 1, n + 2", "n - 1, -1, -1", "0, n, 2", "6"]
INDICES = ["{}", "{}", "{}", "{} + 1", "{} - 1", "{} + m", "n - {}", "2 * {}", "{} // 2", "m"]


def outcome(program, arrays, values):
    inputs = [array.copy() for array in arrays]
    try:
        return [array.tolist() for array in interpret(program, inputs, values) + inputs]
    except IndexError:
        return "IndexError"


@pytest.mark.parametrize("seed", range(int(os.environ.get("HYBRID_FUZZ_CASES", "25")) // 25 or 1))
def test_random_nests(seed):
    rng, versioned, finished = random.Random(seed), 0, 0
    arrays = [np.arange(81).reshape(9, 9) % 5, np.arange(81).reshape(9, 9) % 7]

    def element(name, counters):
        return f"{name}[{', '.join(rng.choice(INDICES).format(counter) for counter in counters)}]"

    for _ in range(25):
        loops = "".join(f"{' ' * depth}for {c} in range({rng.choice(BOUNDS)}):\n" for depth, c in enumerate("ijk", 1))
        target, assignment = element(rng.choice("yya"), "ij"), rng.choice(["=", "+=", "+="])
        statement = f"{target} {assignment} {element('a', 'ik')} * {element('b', 'kj')}"
        text = f"def f(a, b, m, n):\n y = output_tensor(a.shape, a.dtype)\n{loops}    {statement}\n return y"
        original = translation_of(hybrid.kernel(text), *arrays, 0, 0).program
        unscheduled = run_passes(original, BEFORE_SCHEDULING)
        scheduled = run_passes(plan(unscheduled, TINY).program, AFTER_SCHEDULING)
        versioned += any(isinstance(stmt, If) for stmt in unscheduled.body)
        for m, n in [(0, 4), (1, 5), (2, 8), (3, 9), (0, 9), (-2, 3), (4, 10), (5, 2)]:
            expected = outcome(original, arrays, {"m": m, "n": n})
            assert outcome(scheduled, arrays, {"m": m, "n": n}) == expected, (text, m, n)
            finished += expected != "IndexError"
    assert versioned > 15 and finished > 80
