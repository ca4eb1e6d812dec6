"""Ten operators from research code agree with PyTorch's, and the rules that they need keep the answer."""

import numpy as np
import pytest

import hybrid
from benchmarks.rows import BACKWARD
from benchmarks.tables import research as kernels
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import find, loops_in
from hybrid.planning.cpu.planner import plan
from hybrid.planning.targets import Machine
from hybrid.transforms.rewrites import Pack, Stage
from tests.support.differences import Call
from tests.support.stages import canonical, interpreted, run_scheduled

MACHINE = Machine(vector_bytes=16, vector_registers=16, l1_bytes=1024, l2_bytes=8192, threads=2, launch_cycles=1)
NAMES = "roi_align nms selective_scan rotary deformable_conv soft_dtw adam_step segment_softmax lu grid_sample".split()


def normal(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape, "float32")


@pytest.mark.parametrize("name", NAMES)
def test_both_passes_agree_with_torch(name):
    pytest.importorskip("torch")
    row = kernels.RESEARCH.get(name + BACKWARD, kernels.RESEARCH[name])
    inputs = row.inputs(small=True)
    call = Call.of(hybrid.kernel(row.kernel), *(inputs[:-1] if row.backward else inputs))
    result = (call.program.outputs or call.program.inputs)[0]
    found = [call.run()[result]]
    if row.backward:
        found += call.backward({result: inputs[-1]}, [call.program.inputs[at] for at in row.wanted]).outputs()
    expected = row.expected(inputs)
    for each, wanted in zip(found, expected if row.backward else [expected], strict=True):
        np.testing.assert_allclose(each, wanted, rtol=1e-4, atol=1e-5)


def planned(function, *args):
    """The schedule, once its program is seen to compute the same."""
    arrays = [arg for arg in args if isinstance(arg, np.ndarray)]
    schedule = plan(program := canonical(function, *args), MACHINE)
    for found, wanted in zip(run_scheduled(schedule.program, *arrays), interpreted(program, *arrays), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4)
    return schedule


def test_sines_that_every_head_shares_come_from_a_table():
    schedule = planned(kernels.rotary, normal(2, 3, 5, 8), 100.0)
    assert any(isinstance(step, Pack) for step in schedule.steps)
    assert not {"sin", "cos"} & {op.name for op in find(schedule.program.body[-1], ir.Op)}


def test_a_value_that_the_nest_changes_gets_no_table():
    def decay(x, rate):
        for i in range(x.shape[0]):
            for j in range(x.shape[1]):
                keep = exp(rate[j])
                rate[j] = rate[j] / 2
                x[i, j] *= keep

    assert not any(isinstance(step, Pack) for step in planned(decay, normal(6, 5), normal(5)).steps)


def test_a_scatter_to_places_that_channels_share_has_its_channels_last():
    def splat(values, places):
        image = output_tensor((values.shape[1], 3), values.dtype)
        for point in range(len(places)):
            for c in range(len(image)):
                image[c, places[point]] += values[point, c]
        return image

    assert any(
        isinstance(step, Stage) and step.axes == (1, 0)
        for step in planned(splat, normal(40, 5), np.arange(40) % 3).steps
    )


def test_a_product_with_a_computed_operand_gets_register_tiles():
    def activated_product(x, w):
        y = output_tensor((len(x), w.shape[1]), x.dtype)
        for i in range(len(x)):
            for k in range(len(w)):
                v = 0.0
                if x[i, k] > 0:
                    v = tanh(x[i, k])
                for j in range(w.shape[1]):
                    y[i, j] += v * w[k, j]
        return y

    program = planned(activated_product, normal(17, 5), normal(5, 18)).program
    assert any(loop.kind is ir.LoopKind.JAM for loop in loops_in(program.body))


def test_a_product_whose_result_is_scattered_gets_register_tiles():
    def scattered_product(x, w, places):
        y = output_tensor((3, w.shape[1]), x.dtype)
        for i in range(len(x)):
            for j in range(w.shape[1]):
                y[places[i], j] += tanh(sum(x[i, k] * w[k, j] for k in range(len(w))))
        return y

    program = planned(scattered_product, normal(17, 16), normal(16, 18), np.arange(17) % 3).program
    assert any(loop.kind is ir.LoopKind.JAM for loop in loops_in(program.body))
