"""Random kernels give what plain Python gives, at every stage of the compiler.

HYBRID_FUZZ_CASES sets how many are tried, and HYBRID_FUZZ_SEED the first seed. A test's id is its seed.
"""

import os
import random

import numpy as np
import pytest

import hybrid
from hybrid.driver import pipeline
from hybrid.planning.cpu.planner import plan
from hybrid.runtime import host
from hybrid.transforms.passes.pipeline import AFTER_SCHEDULING, BEFORE_SCHEDULING, run_passes
from hybrid.transforms.passes.summation import chains
from tests.fuzz.kernel_generator import draw
from tests.support.stages import HOST, SHORT_CHAINS, TINY, interpreted, run_build, translated
from tests.support.undecorated import Undefined, undecorated

FIRST = int(os.environ.get("HYBRID_FUZZ_SEED", "0"))
SEEDS = range(FIRST, FIRST + int(os.environ.get("HYBRID_FUZZ_CASES", "36")))
FAULTS = (IndexError, ZeroDivisionError, AssertionError, OverflowError)


def case_of(seed):
    return draw(seed, strict=seed % 4 == 3)


def outcome(run, *args):
    """The arrays that a run gives, or its fault."""
    try:
        return run(*args)
    except FAULTS as fault:
        if isinstance(fault, AssertionError) and "assert " not in str(fault) and run is not called:
            raise  # the compiler's own
        return fault


def called(function, *arrays):
    """The outputs, and then the inputs as the call left them."""
    result = function(*arrays)
    return [*(() if result is None else result if isinstance(result, tuple) else (result,)), *arrays]


def plain_python(source, arrays):
    """What NumPy gives. `interpret` stands in where that is undefined, and has to agree everywhere else."""
    interpreted = outcome(called, hybrid.kernel(source).interpret, *(array.copy() for array in arrays))
    if (
        isinstance(interpreted, ZeroDivisionError)
        or any(array.dtype.name == "bfloat16" for array in arrays)
        or "bfloat16" in source
    ):
        return interpreted  # NumPy divides by zero with a warning, and ml_dtypes has promotion rules of its own
    try:
        expected = outcome(called, undecorated(source), *(array.copy() for array in arrays))
    except Undefined:
        return interpreted
    except ValueError as error:
        assert "NaN" in str(error)
        expected = OverflowError()
    assert_same(interpreted, expected, "interpret", source, in_order=True)
    return expected


def assert_same(actual, expected, stage, source, in_order=False):
    """Once loops are reordered, any of a kernel's faults may be the one that is raised."""
    context = f"{stage}:\n{source}"
    if isinstance(expected, Exception) or isinstance(actual, Exception):
        kinds = {type(actual), type(expected)}
        could_raise = {IndexError, OverflowError} | {
            fault for fault, sign in [(ZeroDivisionError, " % "), (AssertionError, "assert ")] if sign in source
        }
        assert list not in kinds, f"{actual!r} in place of {expected!r} from {context}"
        assert len(kinds) == 1 or (kinds <= could_raise and not in_order), f"{actual!r}, {expected!r} from {context}"
        return
    for number, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert got.dtype == wanted.dtype, context
        if got.dtype.name == "bfloat16":
            got, wanted = got.astype(np.float32), wanted.astype(np.float32)
        np.testing.assert_array_equal(got, wanted, f"array {number} from {context}", strict=True)


def check_stages(source, arrays, strict=False, machines=(TINY, HOST)):
    expected = plain_python(source, arrays)
    program = translated(source, *arrays, strict=strict)
    assert_same(outcome(interpreted, program, *arrays), expected, "the frontend", source, in_order=True)
    program = run_passes(program, BEFORE_SCHEDULING)
    assert_same(outcome(interpreted, program, *arrays), expected, "the passes", source)
    for machine in machines:
        planned = plan(program, machine).program
        written_out = run_passes(planned, AFTER_SCHEDULING)
        assert_same(outcome(interpreted, written_out, *arrays), expected, f"the plan for {machine}", source)
        build = pipeline.build_scheduled(program, (), planned)
        assert_same(outcome(run_build, build, *arrays), expected, f"the code for {machine}", source)


def laid_out(array, layout):
    """A copy with other strides."""
    if layout == "dense" or not array.ndim:
        return array.copy()
    if layout == "columns":
        return array.copy(order="F")
    room = np.zeros([2 * extent + 1 for extent in array.shape], array.dtype)
    view = room[tuple(slice(extent, 0, -1) if layout == "reversed" else slice(1, None, 2) for extent in array.shape)]
    view[...] = array
    return view


@pytest.mark.parametrize("seed", SEEDS)
def test_every_stage_agrees_with_plain_python(seed, monkeypatch):
    if seed % 2 == 0:
        monkeypatch.setattr(chains, "LIMITS", SHORT_CHAINS)
    case = case_of(seed)
    check_stages(case.source, case.arrays(), case.strict, (TINY, HOST) if seed % 3 == 0 else (TINY,))


@pytest.mark.parametrize("seed", SEEDS[::9])
def test_one_kernel_serves_many_shapes_and_layouts(seed, monkeypatch):
    """From the third shape on, extents and strides are left to run time."""
    monkeypatch.setattr(host, "machine", lambda: HOST if seed % 4 == 0 else TINY)
    case, choices = case_of(seed), random.Random(seed)
    kernel = hybrid.kernel(case.source, strict=case.strict)
    layouts = choices.choices(["dense", "dense", "columns", "reversed", "spaced"], k=len(case.inputs))
    for _ in range(5):
        sizes = dict(zip(case.sizes, [*choices.sample(range(2, 10), 2), choices.randrange(10, 20)], strict=True))
        arrays = case.arrays(sizes)
        actual = outcome(called, kernel, *map(laid_out, arrays, layouts))
        assert_same(actual, plain_python(case.source, arrays), f"the call with {sizes} and {layouts}", case.source)
