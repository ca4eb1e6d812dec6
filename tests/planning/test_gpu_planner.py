"""The GPU planner keeps every answer, and gives full-sized kernels the structure that a GPU needs."""

import math

import ml_dtypes
import numpy as np
import pytest

from benchmarks.rows import Indices
from benchmarks.tables import core
from benchmarks.tables.core import CORE
from benchmarks.tables.further_kernels import nearest_centre, running_sum
from hybrid import te, tir
from hybrid.driver.pipeline import prepared
from hybrid.errors import DeviceError
from hybrid.frontends.te.lowering import lower_schedule
from hybrid.ir.interpreter import evaluate, interpret
from hybrid.ir.nodes import Allocate
from hybrid.ir.traversal import statements
from hybrid.planning.gpu.planner import plan
from hybrid.transforms.rewrites import By, Split, Stage, Tail
from tests.frontends.test_te_schedules import product_in_shared_tiles
from tests.support import gpu_samples as samples
from tests.support.expressions import product
from tests.support.gpu_planning import H100, for_shapes, launches
from tests.support.simulating import aligned, module_of, simulate
from tests.support.stages import TINY_GPU, canonical
from tests.transforms.test_barriers import RandomBlock, X

M = 1 << 20


def half(*shape):
    return "float16", shape


def ints(*shape):
    return "int32", shape


def sample(argument, sizes, seed):
    """Small whole numbers, so that sums are exact in any order."""
    dtype, shape = argument if isinstance(argument[-1], tuple) else ("float32", argument)
    values = np.random.default_rng(seed).integers(
        0 if dtype == "int32" else -3, 9 if dtype == "int32" else 4, [sizes.get(n, n) for n in shape]
    )
    return values.astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)


def form_of(step):
    match step:
        case Split(tail=Tail.CLAMP):
            return "clamp"
        case Split(by=By.CYCLE):
            return "cycle"
        case Split(outer=outer) if "wave" in outer:
            return "wave"
        case Stage(partial=True):
            return "parts" if step.each_iteration else "partial"
        case Stage():
            return "slice" if step.each_iteration else "element"
    return type(step).__name__


def assert_keeps_the_answer(program, arrays, values=None, gpu=TINY_GPU):
    """The generated code runs on the simulator. Gives the kinds of step that the plan took."""
    schedule = plan(program, gpu)
    expected, actual = [array.copy() for array in arrays], list(map(aligned, arrays))
    expected += interpret(program, expected[:], values)
    actual += simulate(schedule.program, module_of(schedule.program, general=False), actual[:], values)
    for got, wanted in zip(actual, expected, strict=True):
        tolerance = 1e-5 if got.itemsize > 2 else 2e-2
        np.testing.assert_allclose(got.astype(float), wanted.astype(float), rtol=tolerance, atol=tolerance)
    return set(map(form_of, schedule.steps))


SMALL = [
    (core.matmul, [(9, 21), (21, 19)], "clamp Pack Pipeline"),
    (core.matmul, [(8, 20), (20, 36)], "clamp Pipeline"),
    (core.matmul, [half(17, 19), half(19, 12)], "ZeroPad Rename"),
    (core.matmul, [("bfloat16", (8, 48)), ("bfloat16", (48, 16))], "Pipeline"),
    (core.batched_matmul, [(2, 9, 8), (2, 8, 12)], "Pack"),
    (core.conv2d, [(2, 2, 5, 6), (9, 2, 3, 2)], "Collapse Pack"),
    (core.min_plus, [(9, 10), (10, 11)], "Pack"),
    (core.pairwise_l1, [(9, 20), (13, 20)], "Pack"),
    (core.attention, [(1, 8, 8), (1, 20, 8), (1, 20, 8)], "Expand Pack slice"),
    (core.softmax, [(9, 12)], "slice Relayout"),
    (core.softmax, [(3, 100)], "slice Relayout"),
    (core.layernorm, [(5, 37), (37,), (37,)], "slice Relayout"),
    (core.bias_gelu, [(7, 36), (36,), (7, 36)], "Collapse cycle"),
    (core.column_sum, [(150, 12)], "parts"),
    (core.transpose, [(19, 37)], "Pack Relayout"),
    (core.stencil, [(13, 40)], "Pad"),
    (core.blur, [(34, 48)], "ComputeAt"),
    (core.gather, [(9, 20), ints(14)], "cycle"),
    (samples.total, [(21, 50)], "parts"),
    (samples.standardise, [(700,)], "parts"),
    (samples.row_sums, [(40, 4)], "element"),
    (samples.column_sums_by_rows, [(300, 3)], "parts"),
    (samples.row_argmax, [(5, 70)], "Locate"),
    (samples.argmax, [(21, 50)], "Locate parts"),
    (samples.scatter_add, [(30, 8), ints(30)], "cycle"),
    (samples.histogram, [ints(500)], "partial"),
    (running_sum, [(21, 20)], "cycle"),
    (samples.recurrence, [(9, 40)], "Reorder"),
    (samples.diffusion, [(3, 1100)], "Split"),
    (samples.diffusion, [(9, 40)], "Enclose"),
    (samples.sorted_rows, [(70, 20)], "wave Expand"),
    (samples.batch_norm, [(3, 2, 5, 6)], "slice"),
    (samples.column_softmax, [(150, 8)], "parts Fission"),
    (samples.norm_gradient, [(9, 40), (9, 40)], "slice"),
    (samples.max_pool, [(3, 10, 14)], "element"),
    (samples.channels_last, [(2, 6, 3, 7)], "Pack"),
    (samples.dense_layer, [half(9, 16), half(11, 16), half(11)], "Pack"),
    (samples.add_product, [(9, 10), (9, 11), (10, 11)], "partial Pack"),
    (samples.gated_product, [(9, 8), (8, 12), (8, 12)], "Pack"),
    (samples.padded_convolution, [(2, 3, 3), (8, 2, 3, 3)], "PlainSum Pack"),
    (samples.convolution_gradient, [(8, 13), (8, 9, 3)], "Gather Pack"),
    (nearest_centre, [(10, 8), (12, 8)], "Fission Pack"),
    (samples.triangular_product, [(30, 30), (30,)], "cycle"),
    (samples.scale_first, [(200,), ints(1)], "cycle"),
    (samples.scale_if, [(1100,), ints(1)], "Sink"),
    (samples.cross_entropy, [(16, 40), ints(16)], "parts"),
    (samples.extremes, [(600,)], "element parts"),
    (samples.forces, [(12, 3)], "slice"),
    (samples.sequence_convolution, [(9, 4), (3, 4, 8)], "Sink PlainSum Pack"),
    (samples.two_layers, [(8, 8), (8, 9), (9, 8)], "Expand Pack"),
]


@pytest.mark.parametrize(("kernel", "arguments", "steps"), SMALL, ids=[case[0].__name__ for case in SMALL])
def test_small_kernels_keep_their_answers(kernel, arguments, steps):
    arrays = [sample(argument, {}, seed) for seed, argument in enumerate(arguments)]
    assert set(steps.split()) <= assert_keeps_the_answer(for_shapes(kernel, *arguments), arrays)


@pytest.mark.parametrize(
    ("kernel", "arguments"),
    [
        (core.matmul, [("n", "m"), ("m", "n")]),
        (core.matmul, [half("n", "m"), half("m", "n")]),
        (core.softmax, [("n", "m")]),
        (core.bias_gelu, [("n", "m"), ("m",), ("n", "m")]),
        (core.transpose, [("n", "m")]),
        (core.column_sum, [("m", "n")]),
        (samples.total, [("n", "m")]),
        (samples.sorted_rows, [("m", "n")]),
    ],
)
def test_one_plan_serves_sizes_far_from_the_typical(kernel, arguments):
    program = for_shapes(kernel, *arguments, n=17, m=41)
    assert launches(program, TINY_GPU)[0].threads > 1
    for sizes in ({"n": 2, "m": 3}, {"n": 5, "m": 45}):
        values = {size.name: sizes["n" if typical == 17 else "m"] for size, typical in program.sizes}
        assert_keeps_the_answer(program, [sample(each, sizes, seed) for seed, each in enumerate(arguments)], values)


def test_few_results_of_many_terms_take_their_terms_in_parts():
    first, _ = launches(for_shapes(samples.add_product, (65536, 64), (65536, 64), (64, 64)))
    assert first.blocks >= 128 and "a_tile" in first.tensors


def test_strict_sums_keep_their_order():
    x = np.random.default_rng(0).standard_normal((9, 40)).astype("float32")
    for kernel, arrays in ((samples.row_sums, [x]), (samples.total, [x]), (core.matmul, [x, x.T.copy()])):
        program = canonical(kernel, *arrays, strict=True)
        planned = plan(program, TINY_GPU).program
        np.testing.assert_array_equal(*(interpret(each, arrays)[0] for each in (planned, program)))


def full_sized(name):
    work = CORE[name]
    arguments = [ints(each.count) if isinstance(each, Indices) else (work.dtype, each) for each in work.shapes]
    return launches(for_shapes(work.kernel, *arguments))


@pytest.mark.parametrize("name", CORE)
def test_workloads_fill_the_device(name):
    found = full_sized(name)
    assert len(found) == {"column_sum": 2}.get(name, 1)
    assert found[0].blocks >= 128 and all(each.threads >= 64 and each.vectors and not each.atomic for each in found)


@pytest.mark.parametrize("name", ["matmul", "batched_matmul", "conv2d", "pairwise_l1", "min_plus"])
def test_contractions_have_padded_shared_tiles_and_a_register_tile(name):
    tensors = full_sized(name)[0].tensors
    shared = [shape for tensor, shape in tensors.items() if tensor.endswith("_tile")]
    (registers,) = [shape for shape in tensors.values() if len(shape) == 6]
    assert len(shared) == 2 and all(shape[-1] % 32 == 4 for shape in shared)
    assert registers[:2] == [16, 16] and math.prod(registers[2:]) >= 8
    assert all(shape[0] == 4 for shape in shared) and not any(tensor.endswith("_next") for tensor in tensors)


def test_each_layer_of_a_loop_over_rows_is_tiled():
    found = launches(for_shapes(samples.two_layers, (4096, 512), (512, 2048), (2048, 512)))
    assert {"u_tile", "v_tile"} <= {name for launch in found for name in launch.tensors}


def test_tiles_grow_with_the_product():
    def elements(side):
        (launch,) = launches(for_shapes(core.matmul, (side, side), (side, side)))
        return math.prod(launch.tensors["c_element"][2:])

    assert [elements(side) for side in (128, 512, 1024, 4096)] == [1, 8, 32, 64]


@pytest.mark.parametrize("shapes", [[(1024, 1024)] * 2, [(1001, 999), (999, 1003)], [("n", "n")] * 2])
def test_half_products_use_tensor_cores(shapes):
    launch = launches(for_shapes(core.matmul, *(half(*shape) for shape in shapes), n=1000))[-1]
    padded = [shape[-1] % 16 == 8 for name, shape in launch.tensors.items() if name.endswith("_tile")]
    assert launch.on_tensor_cores and padded == [True, True]


@pytest.mark.parametrize("name", ["softmax", "layernorm"])
def test_rows_stay_in_registers(name):
    (launch,) = full_sized(name)
    assert launch.tensors["x_row"] == [launch.threads, 4, 4] and launch.vectors == {4}


def test_the_length_of_a_row_decides_who_takes_it():
    def softmax(*shape):
        return launches(for_shapes(core.softmax, shape))

    (short,), (long,) = softmax(65536, 32), softmax(4096, 24576)
    assert short.blocks == 4096 and short.tensors["x_row"] == [8, 1, 4]
    assert long.blocks == 4096 and long.tensors == {"x_row": [24576]}
    assert [each.blocks >= 1024 for each in softmax(4, M)] == [True, False, True]
    assert [each.vectors for each in softmax(4096, 50257)] == [{4}, {4}]


def test_transposes_and_stencil_chains_go_through_shared_memory():
    assert full_sized("transpose")[0].tensors == {"x_tile": [32, 33]}
    assert full_sized("blur")[0].tensors == {"across": [18, 256]}


@pytest.mark.parametrize(
    ("kernel", "argument"),
    [
        (samples.total, (4096, 4096)),
        (samples.row_sums, (8, M)),
        (core.column_sum, (M, 3)),
        (samples.argmax, (M, 9)),
    ],
)
def test_few_results_are_reduced_in_two_stages(kernel, argument):
    first, second, *_ = launches(for_shapes(kernel, argument))
    assert first.blocks >= 512 and second.blocks == 1 and not first.atomic


def test_scatters_are_atomic_and_crowded_ones_collect_in_shared_memory():
    launch = launches(for_shapes(samples.histogram, ints(16 * M)))[-1]
    assert launch.atomic and launch.tensors == {"counts_own": [9]} and launch.blocks >= 128


def test_a_dependence_between_wide_steps_is_a_loop_of_launches():
    assert launches(for_shapes(samples.diffusion, (100, M)))[-1].host_loops == 1
    assert launches(for_shapes(samples.diffusion, (1000, 1000)))[-1].blocks == 1
    assert launches(for_shapes(samples.recurrence, (100, M)))[-1].host_loops == 0


def test_large_private_tensors_take_bounded_memory():
    planned = plan(for_shapes(samples.sorted_rows, ("n", "m"), n=4096, m=100), H100).program
    (rows,) = [stmt.buffer for stmt in statements(planned.body) if isinstance(stmt, Allocate) and stmt.buffer.shape]
    values = {size.name: 100_000 for size, _ in planned.sizes}
    assert 0.5 < 4 * math.prod(evaluate(extent, values) for extent in rows.shape) / H100.scratch_bytes < 1.01


def lowered(schedule, tensors):
    return prepared(lower_schedule(schedule, tensors).program)


def test_bindings_and_shared_scopes_are_honoured():
    program = lowered(*product_in_shared_tiles(17, 9, 5))
    (launch,) = launches(program)
    assert (launch.blocks, launch.threads, launch.tensors["a.shared"]) == (2, 16, [16, 8])
    assert_keeps_the_answer(program, [sample((17, 9), {}, 0), sample((9, 5), {}, 1)], gpu=H100)


@pytest.mark.parametrize("shape", [(16, 8, 16), (19, 5, 9)])
def test_the_tiles_of_virtual_threads_are_in_registers(shape):
    a, b, c = product(*shape)
    s = te.create_schedule(c.op)
    shared, tile = s.cache_read(a, "shared", [c]), s.cache_write(c, "local")
    *grid, row, column = s[c].tile(*c.op.axis, 16, 16)
    *virtual, row, column = s[c].tile(row, column, 8, 8)
    *team, _, _ = s[c].tile(row, column, 2, 2)
    tags = "blockIdx.y", "blockIdx.x", "vthread", "vthread", "threadIdx.y", "threadIdx.x"
    for axis, tag in zip(grid + virtual + team, tags, strict=True):
        s[c].bind(axis, te.thread_axis(tag))
    s[tile].compute_at(s[c], team[1])
    block, term = s[tile].split(*s[tile].op.reduce_axis, 4)
    s[tile].reorder(block, term, *s[tile].op.axis)
    s[shared].compute_at(s[tile], block)
    program = lowered(s, [a, b, c])
    module = module_of(plan(program, H100).program)
    assert [kernel.shared_bytes for kernel in module.kernels] == [16 * 4 * 4] and not module.temporaries
    assert_keeps_the_answer(program, [sample(shape[:2], {}, 0), sample(shape[1:], {}, 1)], gpu=H100)


@pytest.mark.parametrize(("rows", "lanes", "threads"), [(4, 8, 32), (1, 64, 64), (2, 64, 64)])
def test_a_reduction_that_is_bound_to_threads(rows, lanes, threads):
    x, k = te.placeholder((8, 150), name="x"), te.reduce_axis((0, 150), "k")
    y = te.compute((8,), lambda i: te.sum(x[i, k], axis=k), name="y")
    s = te.create_schedule(y.op)
    axes = [*s[y].split(y.op.axis[0], rows), s[y].split(k, lanes)[1]]
    for axis, tag in zip(axes, ["blockIdx.x", "threadIdx.y", "threadIdx.x"], strict=True):
        s[y].bind(axis, te.thread_axis(tag))
    (launch,) = launches(lowered(s, [x, y]))
    assert (launch.blocks, launch.threads, launch.atomic) == (8 // rows, threads, False)
    assert_keeps_the_answer(lowered(s, [x, y]), [sample((8, 150), {}, 0)], gpu=H100)


@pytest.mark.parametrize("cached", [False, True])
def test_a_schedule_for_a_cpu_is_planned_again(cached):
    def scheduled(side):
        a, b, c = product(side, side, side)
        s = te.create_schedule(c.op)
        stage = s[s.cache_write(c, "global")] if cached else s[c]
        *tiles, row, column = s[c].tile(*c.op.axis, 8, 8)
        if cached:
            stage.compute_at(s[c], tiles[1])
            row, column = stage.op.axis
        outer, inner = stage.split(stage.op.reduce_axis[0], 4)
        stage.reorder(outer, row, inner, column)
        stage.vectorize(column)
        return lowered(s, [a, b, c])

    (launch,) = launches(scheduled(1001))
    assert launch.blocks == 128 and "a_tile" in launch.tensors
    assert "Collapse" in assert_keeps_the_answer(scheduled(11), [sample((11, 11), {}, seed) for seed in range(2)])


@pytest.mark.parametrize("seed", range(8))
def test_a_builder_keeps_its_threads(seed):
    program = prepared(RandomBlock(seed).k.program())
    (launch,) = launches(program)
    assert (launch.blocks, launch.threads) == (1, 6)
    assert_keeps_the_answer(program, [X, np.zeros_like(X)], gpu=H100)


def test_a_python_call_is_refused():
    x = te.placeholder((4,), name="x")
    y = te.extern((4,), [x], lambda ins, outs: tir.call_packed("copy", ins[0], outs[0]))
    with pytest.raises(DeviceError, match="`copy`, which cannot run on a GPU"):
        plan(lowered(te.create_schedule(y.op), [x, y]), H100)
