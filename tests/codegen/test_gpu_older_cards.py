"""Where compute capability 7.5 lacks an instruction, the code that stands in for it gives the same answers."""

import ml_dtypes
import numpy as np
import pytest

import hybrid
from hybrid.ir.dtypes import DType
from tests.ir.test_operators import assert_agrees, cast_by_numpy, cast_inputs
from tests.support.devices import on_gpu
from tests.support.emulator.device import Pose

pytestmark = [
    pytest.mark.parametrize("emulator", [Pose((7, 5))], indirect=True, ids=["T4"]),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # NumPy's, as it makes the expected values
]


@pytest.mark.parametrize("source", [DType.FLOAT32, DType.INT64], ids=str)
def test_casts_to_bfloat16(source, emulator):
    values = cast_inputs(source)
    result = hybrid.kernel(lambda x: x.astype(ml_dtypes.bfloat16))(on_gpu(values))
    assert_agrees(result.asnumpy(), cast_by_numpy(values, DType.BFLOAT16), str(source))


def test_extrema_keep_nan(emulator):
    def extrema(x):
        return x.min(1), x.max(1)

    x = np.random.default_rng(0).standard_normal((64, 200), "float32")
    x[range(50), range(0, 200, 4)] = np.resize([np.nan, np.inf, -np.inf], 50)
    for result, expected in zip(hybrid.kernel(extrema)(on_gpu(x)), extrema(x), strict=True):
        assert_agrees(result.asnumpy(), expected, "extrema")
