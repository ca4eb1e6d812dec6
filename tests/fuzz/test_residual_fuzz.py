"""With memory for free, random kernels keep every residual that saves any work, and give the same gradients.

HYBRID_FUZZ_CASES sets how many are tried, and HYBRID_FUZZ_SEED the first seed. A test's id is its seed.
"""

import numpy as np
import pytest

from hybrid.ir.traversal import written
from hybrid.transforms.autodiff import residuals
from hybrid.transforms.autodiff.backward import backward, keeping
from tests.fuzz.test_autodiff_fuzz import COMPILES_ALL, SEEDS, TINY, case_of, check_compiled, small_thresholds
from tests.support.differences import Call

__all__ = ["small_thresholds"]


@pytest.mark.parametrize("seed", SEEDS)
def test_residuals_change_no_result_and_no_gradient(seed, monkeypatch):
    monkeypatch.setattr(residuals, "LEAST_WORK", 0)
    monkeypatch.setattr(residuals, "BYTE_PRICE", 1e-6)
    source, call = case_of(seed)
    program, generator = call.program, np.random.default_rng(seed)
    print(source)
    if written(program.body) & set(program.inputs):
        return  # only pure forms keep residuals
    kept = Call(keeping(program, call.sources), call.arrays)
    final, made = call.run(), kept.run()
    for output in program.outputs:
        np.testing.assert_allclose(made[output], final[output], rtol=1e-9, atol=1e-9)
    if count := len(kept.program.outputs) - len(program.outputs):
        seeds = {result: generator.normal(size=final[result].shape) for result in call.results}
        found = backward(kept.program, call.sources, list(seeds), True, count)
        reverse = Call(found.program, [*call.arrays, *(made[each] for each in found.reused), *seeds.values()])
        for actual, expected in zip(reverse.outputs(), call.backward(seeds).outputs(), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=1e-9 * np.abs(expected).max(initial=1))
        if COMPILES_ALL and seed % 5 == 0:
            check_compiled(reverse, TINY)
