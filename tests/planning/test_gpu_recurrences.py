"""Scans, wavefronts, eliminations and sparse rows on a GPU: that the plans are wide, and keep the loop's answer."""

import random

import numpy as np
import pytest

from benchmarks.tables import further_kernels, research, sciences, signals, training, weak_spots
from hybrid.driver import pipeline
from hybrid.errors import ScheduleError
from hybrid.ir import nodes as ir
from hybrid.ir.traversal import find, loops_in
from hybrid.planning.gpu.planner import plan
from hybrid.transforms.autodiff.backward import backward
from hybrid.transforms.rewrites import By, Group, Split
from hybrid.transforms.rewrites.buffers import Clear
from hybrid.transforms.rewrites.early_exit import MaskExits
from hybrid.transforms.rewrites.last_writers import LocateLast
from hybrid.transforms.rewrites.scan_blocks import SplitScan
from tests.fuzz import recurrence_generator, scan_generator
from tests.support.agreement import function_text
from tests.support.emulator.kernels import Emulated
from tests.support.gpu_planning import H100, for_shapes, launches
from tests.support.scheduling import by_interpreter, by_simulator, outcome, prepared, with_threads_backwards
from tests.support.simulating import run_simulated
from tests.support.stages import TINY_GPU, canonical, translated
from tests.support.undecorated import undecorated


def planned(function, *arrays, gpu=TINY_GPU):
    return plan(canonical(function, *arrays), gpu)


def has(schedule, kind):
    return any(isinstance(step, kind) for step in schedule.steps)


def assert_agrees(function, arrays, program, run=by_interpreter):
    """The interpreter takes blocks and threads backwards. The simulator looks for races itself."""
    found = outcome(run, with_threads_backwards(program) if run is by_interpreter else program, arrays)
    with np.errstate(all="ignore"):
        plain = undecorated(function) if isinstance(function, str) else function
        expected = plain(*(array.copy() for array in arrays))
    for ours, theirs in zip(found, expected if isinstance(expected, tuple) else [expected], strict=False):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def scan_of(link):
    return function_text(f"y = np.ones_like(x); h = x[0] ;; for i in range(len(x)): {link} ;; return y", "x, a")


def with_values(usual, at, *values, length=300):
    array = np.full(length, usual, "float32")
    array[at : at + len(values)] = values
    return array


BIG = 2.0**127
SPECIAL = {
    "h += x[i]; y[i] = h": [
        (with_values(0, at, *values), with_values(0, 0))
        for values in [(-BIG, BIG, BIG, -BIG), (BIG, BIG, -BIG, -BIG), (np.inf, 1), (np.inf, -np.inf), (np.nan,)]
        for at in (15, 255)
    ],
    "h = a[i] * h + x[i]; y[i] = h": [
        (with_values(-9, 0, 1), with_values(10, 0, 0)),  # it rests at an unstable point
        (with_values(0, 0), with_values(1e30, 0)),
        (with_values(0, 0, 2.0**120), with_values(1, 62, *[2.0**-60] * 4)),
        (with_values(0, 14, np.inf), with_values(0.5, 17, 0)),
    ],
    "h = x[i] if a[i] == 0 else h + x[i]; y[i] = h": [(with_values(1, 9, np.nan), with_values(1, 270, 0))],
    "h *= a[i]; y[i] = h": [
        (with_values(first, 0), with_values(1, 31, by, by, 1 / by, 1 / by))
        for first, by in [(2.0**-140, 2.0**-12), (2.0**120, 2.0**12), (1, 2.0**100), (0, 2.0**100), (1, 2)]
    ],
}


@pytest.mark.parametrize("link", SPECIAL)
def test_a_regrouped_scan_overflows_and_loses_its_value_only_where_the_loop_does(link):
    source = scan_of(link)
    schedule = plan(prepared(source, SPECIAL[link][0], strict=False, symbolic=False), TINY_GPU)
    assert has(schedule, SplitScan)
    for arrays in SPECIAL[link]:
        assert_agrees(source, arrays, schedule.program)


@pytest.mark.parametrize("link", [*scan_generator.LINKS[1::4], *scan_generator.NOT_LINKS[::4]])
def test_each_link_keeps_its_answer_in_chunks(link):
    sample = scan_generator.scan(random.Random(link), link, "int32", 801, "range(n - 3, 1, -1)")
    program = prepared(sample.source, sample.arrays, strict=False, symbolic=False)
    programs = with_threads_backwards(plan(program, TINY_GPU).program), program
    np.testing.assert_equal(*(outcome(by_interpreter, each, sample.arrays) for each in programs))


def totals(x):
    return np.cumsum(x, axis=-1)


def totals_down(x):
    return np.cumsum(x, axis=0)


def test_the_ptx_of_a_long_scan():
    x = np.random.default_rng(0).integers(-9, 10, 70_001).astype("float32")
    x[40_000:40_004], x[-9] = (-BIG, BIG, BIG, -BIG), np.nan
    (found,) = run_simulated(planned(totals, x, gpu=H100).program, x, machine=Emulated)
    np.testing.assert_array_equal(found[:40_000], totals(x)[:40_000])
    np.testing.assert_array_equal(np.isfinite(found), np.isfinite(totals(x)))


def test_rows_are_read_once_and_a_long_axis_twice():
    (rows,) = launches(for_shapes(further_kernels.running_sum, (4096, 4096)))
    assert (rows.blocks, rows.threads, rows.vectors) == (4096, 256, {4})
    for function, shape in [(totals, (2**26,)), (totals, (4, 2**22)), (totals_down, (2**16, 256))]:
        summing, _, scanning = launches(for_shapes(function, shape))[-3:]
        assert min(each.blocks * each.threads for each in (summing, scanning)) >= 2**17


def test_both_scans_of_a_backward_pass_with_few_columns_are_cut_into_chunks():
    forward = translated(further_kernels.gated_recurrence, *np.empty((2, 2, 512, 256), "float32"))
    program = pipeline.prepared(backward(forward, forward.inputs, forward.outputs).program)
    assert sum(isinstance(step, SplitScan) for step in plan(program, H100).steps) == 2


def test_a_strict_scan_keeps_its_order():
    arrays = np.ones((2, 300), "float32")
    assert not has(plan(prepared(scan_of("h += x[i]; y[i] = h"), arrays, True, False), TINY_GPU), SplitScan)


def test_other_recurrences_along_rows_go_through_shared_tiles():
    (launch,) = launches(for_shapes(sciences.heat_rods, *[(65536, 512)] * 4))
    assert sum(name.endswith("_tile") and shape[-1] % 2 for name, shape in launch.tensors.items()) == 5
    arrays = [np.random.default_rng(0).random((9, 30), "float32") + each for each in (0, 4, 0, 0)]
    assert_agrees(sciences.heat_rods, arrays, planned(sciences.heat_rods, *arrays).program, by_simulator)


def shortest_paths(d):
    d = d.copy()
    for k in range(len(d)):
        for i in range(len(d)):
            for j in range(len(d)):
                d[i, j] = min(d[i, j], d[i, k] + d[k, j])
    return d


def edit_distance(a, b):
    row = np.arange(len(b) + 1)
    for i in range(len(a)):
        corner, row[0] = row[0], i + 1
        for j in range(1, len(b) + 1):
            corner, row[j] = row[j], min(row[j] + 1, row[j - 1] + 1, corner + (a[i] != b[j - 1]))
    return row


def suppression(boxes):
    return research.nms(boxes, 0.3)


_RANDOM = np.random.default_rng(0)
_SYSTEM = (_RANDOM.random((19, 19)) + 19 * np.eye(19)).astype("float32")
_LENGTHS = np.array([11, 7]), np.array([3, 5])
ORDERED = {
    weak_spots.masked_warping: [_RANDOM.random(13, "f"), _RANDOM.random(17, "f"), _RANDOM.random((13, 17)) > 0.2],
    signals.local_alignment: [_RANDOM.integers(0, 3, (2, 11)), _RANDOM.integers(0, 3, 14)],
    edit_distance: [_RANDOM.integers(0, 3, 19), _RANDOM.integers(0, 3, 22)],
    training.rnnt: [_RANDOM.random((2, 11, 6, 3), "f"), _RANDOM.integers(0, 3, (2, 5)), *_LENGTHS],
    further_kernels.cholesky: [_SYSTEM],
    research.lu: [_SYSTEM],
    weak_spots.one_right_side: [_SYSTEM, _SYSTEM[0]],
    shortest_paths: [_RANDOM.integers(-1, 60, (17, 17)).astype("float32")],  # it has cycles of negative length
}


@pytest.mark.parametrize("function", ORDERED, ids=lambda function: function.__name__)
def test_a_table_or_an_elimination_runs_in_tiles(function):
    schedule = planned(function, *ORDERED[function])
    assert has(schedule, Group)
    is_simulated = function in (weak_spots.masked_warping, further_kernels.cholesky)
    assert_agrees(function, ORDERED[function], schedule.program, by_simulator if is_simulated else by_interpreter)


@pytest.mark.parametrize("seed", (0, 2))
def test_fuzzed_recurrences_keep_their_answers(seed):
    source, arrays = recurrence_generator.random_nest(seed)
    program = prepared(source, arrays, strict=False, symbolic=False)
    programs = with_threads_backwards(plan(program, TINY_GPU).program), program
    np.testing.assert_equal(*(outcome(by_interpreter, each, arrays) for each in programs))


def test_a_tile_of_a_table_is_in_shared_memory_with_its_wavefronts_in_different_banks():
    *_, tiles = launches(for_shapes(weak_spots.masked_warping, (4096,), (4096,), ("bool", (4096, 4096))))
    assert tiles.host_loops == 1 and tiles.tensors["table_tile"] == [65, 66]


@pytest.mark.parametrize(("function", "panel"), [(research.lu, "a_2_panel"), (further_kernels.cholesky, "lower")])
def test_the_trailing_update_of_a_factorisation_shares_its_operands(function, panel):
    *_, trailing = launches(for_shapes(function, (4096, 4096)))
    assert trailing.host_loops == 1 and sum(name.startswith(panel) for name in trailing.tensors) >= 2


def test_later_boxes_go_through_a_block_of_earlier_ones_at_once():
    boxes = (_RANDOM.random((70, 4)) + np.array([0, 0, 0.7, 0.7])).astype("float32")
    assert_agrees(suppression, [boxes], planned(suppression, boxes).program)
    assert [each.host_loops for each in launches(for_shapes(suppression, (8192, 4)))] == [0, 1, 1]


def applied(step, body, is_nested):
    loop = f"for r in range(2): ;; >if at[r] >= 0: ;; {scan_generator.indented(body, 2)}" if is_nested else body
    source = function_text(f"y = np.zeros((4, 3), x.dtype) ;; {loop} ;; return y", "x, at")
    arrays = [np.array([np.nan, -0.0, 5, -np.inf, 1e-40], "float32"), np.array([1, 3, -3, 0, 3])]
    program = step.apply(prepared(source, arrays, strict=False, symbolic=False))
    assert_agrees(source, arrays, program)
    return program


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_break_becomes_a_flag_but_a_continue_does_not(is_nested):
    step, body = MaskExits("i", "done"), "for i in range(4): ;; >y[i, 0] = i ;; >if x[i] > 1: {} ;; >y[i, 1] = y[i, 0]"
    assert not find(applied(step, body.format("break"), is_nested).body, ir.Break)
    with pytest.raises(ScheduleError, match="no break"):
        applied(step, body.format("pass"), is_nested)


@pytest.mark.parametrize("is_nested", [False, True])
def test_the_last_store_to_an_element_stays_unless_the_loop_reads_the_tensor(is_nested):
    for store in ("y[at[i]] = x[i]", "y[at[i], 1:] = x[i]", "for k in range(at[i], 3): y[k, 0] = x[i] + k"):
        program = applied(LocateLast("i", "y"), f"for i in range(5): ;; >{store}", is_nested)
        assert len(loops_in(program.body)) > 6
    taking = "for i in range(5): ;; >k = at[i]; x[i] = y[k, 0] + 1; {}; y[k, 0] = 7"
    applied(LocateLast("i", "y"), taking.format("pass"), is_nested)
    for body in ("for i in range(5): y[at[i], 0] = y[0, 0] + x[i]", taking.format("k = at[k]")):
        with pytest.raises(ScheduleError, match="just one store"):
            applied(LocateLast("i", "y"), body, is_nested)


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_temporary_can_start_as_zeros_but_an_argument_cannot(is_nested):
    body = "t = np.ones(5, x.dtype); t[at[0]] = 2 ;; for i in range(4): y[i, 0] = t[at[i]] + x[i]"
    applied(Clear("i", "t", "fill"), body, is_nested)
    with pytest.raises(ScheduleError, match="no such tensor"):
        applied(Clear("i", "x", "fill"), body, is_nested)


def sparse_product(starts, columns, values, x):
    y = np.zeros(len(starts) - 1, x.dtype)
    for i in range(len(y)):
        for k in range(starts[i], starts[i + 1]):
            y[i] += values[k] * x[columns[k]]
    return y


def segment_sums(starts, values):
    y = np.zeros(len(starts) - 1, values.dtype)
    for i in range(len(y)):
        y[i] = values[starts[i] : starts[i + 1]].sum()
    return y


@pytest.mark.parametrize(("length", "lanes"), [(3, 1), (30, 8), (200, 32)])
def test_a_sparse_row_gets_threads_by_the_mean_length(length, lanes):
    rows, terms = 10**6, 10**6 * length
    starts = "int64", (rows + 1,)
    for function, rest in [(sparse_product, [("int64", (terms,)), (terms,), (rows,)]), (segment_sums, [(terms,)])]:
        (launch,) = launches(for_shapes(function, starts, *rest))
        assert launch.blocks * launch.threads // rows == lanes


@pytest.mark.parametrize("ends", [(-(2**63), 2**63 - 1), (-(2**63), 0), (2**63 - 1, -(2**63)), (3, -2), (-2, 3)])
def test_a_row_whose_ends_are_far_apart_faults_or_is_empty_as_in_the_loop(ends):
    arrays = [np.array(ends), np.arange(4), np.ones(4, "float32"), np.ones(4, "float32")]
    original = canonical(sparse_product, *arrays)
    program = Split("k", 2, "thread", "turn", By.CYCLE).apply(original)
    np.testing.assert_equal(outcome(by_simulator, program, arrays), outcome(by_interpreter, original, arrays))
