"""Fusion keeps the meaning of random programs of several stages, whose bounds, offsets and orders nearly match.

HYBRID_FUZZ_CASES sets how many are tried, and HYBRID_FUZZ_SEED the first seed. A test's id is its seed.
"""

import os
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from hybrid.ir.verifier import verify
from hybrid.planning.arrange import arrange
from hybrid.planning.fusion.driver import fuse
from hybrid.planning.schedule import Schedule
from tests.support.stages import TINY, canonical, interpreted, run_scheduled

FIRST = int(os.environ.get("HYBRID_FUZZ_SEED", "0"))
SEEDS = range(FIRST, FIRST + int(os.environ.get("HYBRID_FUZZ_CASES", "20")))
SIDE = 7


def stage(choices, target, sources):
    """One nest that writes a square tensor."""
    margins = {name: choices.choice((0, 0, 0, 1, 2)) for name in "ij"}

    def index(name):
        near = f"{name} + {choices.randint(-margins[name], margins[name])}"
        odd = (f"{SIDE - 1} - {name}", f"max({name} - 1, 0)", f"{name} // 2", "0", f"({name} + 1) % {SIDE}")
        return choices.choice(odd) if choices.random() < 0.12 else near

    def element(name):
        first, second = index("i"), index("j")
        return f"{name}[{second}, {first}]" if choices.random() < 0.12 else f"{name}[{first}, {second}]"

    def value():
        terms = [element(choices.choice(sources[-2:] if choices.random() < 0.7 else sources)) for _ in range(3)]
        return choices.choice(("{0} * 3", "{0} + {1}", "({0} - {1}) // 3 + {2}", "{0} if {1} > 0 else {2}")).format(
            *terms
        )

    outer, inner = (
        f"for {name} in range({margins[name]}, {SIDE - margins[name]}):"
        for name in choices.choice(("ij", "ij", "ij", "ji"))
    )
    bodies = [
        *[[f"{element(target)} = {value()}"]] * 4,
        [f"{target}[i, j] = {value()}"],
        [f"{target}[i, j] += {value()}"],
        [f"{target}[i, 0] += {value()}"],
        [f"v = {value()}", f"{target}[i, j] = v * v + v"],
        [f"if {element(sources[-1])} > 0:", f" {target}[i, j] = {value()}"],
        [f"for k in range({SIDE}):", f" {target}[i, j] += {choices.choice(sources)}[i, k] * {sources[-1]}[k, j]"],
        [f"{target}[i, j] = {sources[-1]}[abs({element('x')}) + {choices.choice((0, 0, 0, 3))}, j]"],
    ]
    return [outer, f" {inner}", *(f"  {line}" for line in choices.choice(bodies))]


def random_source(seed):
    choices, names, lines = random.Random(seed), ["x", "y"], []
    for number in range(choices.randint(2, 5)):
        if choices.random() < 0.2:
            lines += stage(choices, choices.choice(names[1:]), names)
        else:
            lines += [f"t{number} = allocate(x.shape, x.dtype)", *stage(choices, f"t{number}", names)]
            names.append(f"t{number}")
    lines += ["z = output_tensor(x.shape, x.dtype)", *stage(choices, "z", names)]
    return "\n ".join(["def f(x, y):", *lines, f"return z{f', {names[-1]}' * (choices.random() < 0.2)}"])


def outcome(run, program, arrays):
    try:
        return run(program, *arrays)
    except IndexError:
        return [IndexError]


@pytest.mark.parametrize("seed", SEEDS)
def test_fused_stages_compute_the_same(seed):
    arrays = list(np.random.default_rng(seed).integers(-4, 5, (2, SIDE, SIDE), dtype="int32"))
    program = canonical(random_source(seed), *arrays)
    schedule = Schedule(program)
    arrange(schedule)
    fuse(schedule, TINY, boundary_cycles=(1, 5000)[seed % 2])
    verify(schedule.program)
    wanted = outcome(interpreted, program, arrays)
    for run in (interpreted, run_scheduled)[: 1 + (seed % 10 == 0)]:
        for found, expected in zip(outcome(run, schedule.program, arrays), wanted, strict=True):
            assert_array_equal(found, expected)
    for step in schedule.steps:
        program = step.apply(program)
    assert program == schedule.program
