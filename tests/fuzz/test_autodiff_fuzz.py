"""The gradients of random kernels match float64 differences.

HYBRID_FUZZ_CASES sets how many are tried, and HYBRID_FUZZ_SEED the first seed. A test's id is its seed.
"""

import itertools
import os
import random

import numpy as np
import pytest

from hybrid.transforms.autodiff import distribution, tapes
from tests.fuzz.gradient_generator import draw
from tests.support.differences import Call, NotSmoothError, check_gradients
from tests.support.stages import TINY, run_planned, translated

FIRST = int(os.environ.get("HYBRID_FUZZ_SEED", "0"))
SEEDS = range(FIRST, FIRST + int(os.environ.get("HYBRID_FUZZ_CASES", "30")))
FINDS = (488,)  # a loop that is replayed twice over


def case_of(seed):
    """The first kernel from this seed that takes and gives floats, raises nothing, and stays of a modest size."""
    for attempt in itertools.count():
        source, arrays = draw(1000 * seed + attempt)
        call = Call(translated(source, *arrays, strict=seed % 4 == 3), arrays)
        try:
            final = call.run()
        except (IndexError, ZeroDivisionError, AssertionError):
            continue
        if call.sources and call.results and all((np.abs(array) < 1e6).all() for array in final.values()):
            return source, call


@pytest.mark.parametrize("seed", sorted({*SEEDS, *FINDS}))
def test_gradients_match_differences(seed, monkeypatch):
    monkeypatch.setattr(tapes, "LONGEST_STRETCH", 2)
    monkeypatch.setattr(distribution, "FEWEST_TERMS", 1)
    (source, call), choices = case_of(seed), random.Random(seed)
    print(source)
    wanted, seeded = (choices.sample(all_, choices.randint(1, len(all_))) for all_ in (call.sources, call.results))
    try:
        reverse = check_gradients(call, *((wanted, seeded) if seed % 3 == 2 else ()), reuse=seed % 2 == 0)
        if seed % 10 == 1:
            check_gradients(reverse)
    except NotSmoothError:
        pytest.skip("the kernel has a kink or a jump at this point")
    if seed % 10 == 2:
        compiled = run_planned(reverse.program, TINY, *reverse.arrays)
        for actual, expected in zip(compiled, reverse.outputs(), strict=False):
            np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=1e-9 * np.abs(expected).max(initial=1))
