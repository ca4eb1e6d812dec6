"""Products with few rows, packed weights, three factors, triangles, chosen matrices, and dot-product instructions."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from llvmlite import binding
from llvmlite import ir as llvm
from numpy.testing import assert_array_equal

import hybrid
from hybrid.codegen.cpu.llvm.intrinsics import CpuEmitter
from hybrid.codegen.llvm.emitter import llvm_type
from hybrid.errors import ScheduleError
from hybrid.ir.dtypes import INT32, DType
from hybrid.ir.nodes import LoopKind
from hybrid.ir.operators import OPERATORS
from hybrid.ir.traversal import allocated
from hybrid.planning.cpu.planner import plan
from hybrid.transforms.passes.pipeline import AFTER_SCHEDULING, run_passes
from hybrid.transforms.rewrites import Pack, Prefetch
from hybrid.transforms.rewrites.dot_products import PairTerms
from hybrid.transforms.rewrites.sorting import Sort
from tests.planning.test_planner import AVX512, blank, marked, register_tiles, steps, whole_numbers
from tests.support.scheduling import by_interpreter, prepared, with_threads_backwards
from tests.support.stages import TINY, canonical, interpreted, run_planned, run_scheduled, translated


def layer(x, w, bias):
    return np.maximum(x @ w + bias, 0)


def nibbles(x, packed, scale):
    y = np.zeros((x.shape[0], packed.shape[0]), x.dtype)
    for m in range(x.shape[0]):
        for n in range(packed.shape[0]):
            for k in range(x.shape[1]):
                y[m, n] += x[m, k] * (np.float32(packed[n, k // 2] >> 4 * (k % 2) & 15) * scale[n, k // 32])
    return y


def quadratic(x, a):
    y = np.zeros(len(x), x.dtype)
    for n in range(len(x)):
        for i in range(len(a)):
            for j in range(len(a)):
                y[n] += x[n, i] * a[i, j] * x[n, j]
    return y


def gram(x):
    y = np.zeros((x.shape[1], x.shape[1]), x.dtype)
    for i in range(x.shape[1] - 1):
        y[i + 1 :, i] = y[i, i + 1 :] = x[:, i] @ x[:, i + 1 :] / 2
    return y


def experts(x, w, chosen, gate):
    y = np.zeros((len(x), w.shape[2]), x.dtype)
    for n in range(len(x)):
        for s in range(chosen.shape[1]):
            y[n] += gate[n, s] * (x[n] @ w[chosen[n, s]])
    return y


@pytest.mark.parametrize(("rows", "terms", "columns"), [(3, 1100, 263), (13, 70, 6200)])
def test_few_rows_read_their_weights_in_place(rows, terms, columns):
    x, w, bias = whole_numbers(rows, terms), whole_numbers(terms, columns), whole_numbers(columns)
    x[0, -1], w[-1, -1], machine = 0, np.inf, replace(TINY, l2_bytes=1 << 18)
    chosen = steps(layer, x, w, bias, machine=machine)
    assert [step.buffer for step in chosen if isinstance(step, Prefetch)] == ["w"]
    assert [step.buffer for step in chosen if isinstance(step, Pack)] == ["x_packed"]
    with np.errstate(invalid="ignore"):
        assert_array_equal(run_planned(translated(layer, x, w, bias), machine, x, w, bias)[0], layer(x, w, bias))


@pytest.mark.parametrize("rows", [1, 3, 16])
def test_packed_weights_are_decoded_along_their_words(rows):
    large = blank(rows, 4096), blank(4096, 2048, dtype="uint8"), blank(4096, 128)
    assert not any(step.loop.startswith("n") for step in marked(steps(nibbles, *large), LoopKind.VECTOR))
    x, packed, scale = whole_numbers(rows, 299), whole_numbers(37, 150, dtype="uint8") * 29, whole_numbers(37, 10)
    w = np.stack([packed & 15, packed >> 4], -1).reshape(37, -1)[:, :299] * scale.repeat(32, 1)[:, :299]
    assert_array_equal(run_planned(translated(nibbles, x, packed, scale), TINY, x, packed, scale)[0], x @ w.T)


def test_a_third_factor_stays_in_its_terms():
    assert marked(steps(quadratic, blank(4096, 256), blank(256, 256)), LoopKind.JAM)
    x, a = whole_numbers(7, 16), whole_numbers(16, 16)
    x[0], x[0, 0], a[:, 0], a[:2, 0] = 1, np.inf, 1, (2, -1)  # with the infinity taken out of the sum, there is no NaN
    with np.errstate(invalid="ignore"):
        assert_array_equal(run_planned(translated(quadratic, x, a), TINY, x, a)[0], quadratic(x, a))


def test_a_triangle_of_slices_is_tiled():
    assert register_tiles(gram, blank(900, 700))
    x = whole_numbers(9, 21)
    planned = run_passes(with_threads_backwards(plan(canonical(gram, x), TINY).program), AFTER_SCHEDULING)
    assert_array_equal(by_interpreter(planned, [x])[0], gram(x))


def test_rows_are_grouped_by_the_matrix_that_they_choose():
    x, w, gate, kernel = whole_numbers(90, 33), whole_numbers(4, 33, 40), whole_numbers(90, 2), hybrid.kernel(experts)
    chosen = whole_numbers(90, 2, dtype="int64") % 8 - 4
    assert any(isinstance(step, Sort) for step in steps(experts, x, w, chosen, gate, machine=AVX512))
    assert register_tiles(experts, x, w, chosen, gate)
    for each in (chosen, chosen * 0 + 2):
        assert_array_equal(kernel(x, w, each, gate), experts(x, w, each, gate))
    chosen[77, 1] = 4
    with pytest.raises(IndexError, match="4"):
        kernel(x, w, chosen, gate)


@pytest.mark.parametrize("around", ["if True", "for _ in range(2)", "if x[0] > 0"])
@pytest.mark.parametrize(
    ("body", "refusal"),
    [
        ("y[n // 2] += w[e[n]]", None),
        ("y[n // 2] = w[e[n]]", "write and use"),
        ("y[n] += w[e[n]] if x[n] > 0 else x[n]", "every iteration looks up"),
        ("y[n] += w[e[n]]; e[n] = 0", "every iteration looks up"),
    ],
)
def test_a_sort_needs_free_iterations_and_a_sure_key(around, body, refusal):
    source = f"def f(x, w, e, y):\n    {around}:\n        for n in range(5):\n            {body}"
    arrays = [np.ones(5, "float32"), whole_numbers(3), np.array([2, 0, -1, 0, 1]), whole_numbers(5)]
    program, step = prepared(source, arrays, strict=False, symbolic=False), Sort("n", 1, "w", 0, 2, "sorted")
    if refusal:
        with pytest.raises(ScheduleError, match=refusal):
            step.apply(program)
        return
    got, expected = ([array.copy() for array in arrays] for _ in range(2))
    by_interpreter(step.apply(program), got), by_interpreter(program, expected)
    assert_array_equal(got[3], expected[3])


def wide_linear(x, w):
    y = np.zeros((len(x), len(w)), np.float32)
    for i in range(len(x)):
        for j in range(len(w)):
            for k in range(x.shape[1]):
                y[i, j] += np.float32(x[i, k]) * np.float32(w[j, k])
    return y


def test_bfloat16_dot_products_lose_no_subnormal_number():
    machine, narrow = replace(TINY, l2_bytes=1 << 16, dot_products=("dot_bfloats",)), DType.BFLOAT16.numpy
    x, w = whole_numbers(96, 33), whole_numbers(96, 33)
    narrowed = x.astype(narrow), w.astype(narrow)
    assert any(isinstance(step, PairTerms) for step in steps(wide_linear, *narrowed, machine=machine))
    program = translated(wide_linear, *narrowed)
    for down, across in [(0, 0), (-56, -56), (-64, -70), (-130, 20)]:
        a, b = x.astype("float64") * 2.0**down, w.astype("float64") * 2.0**across
        assert_array_equal(run_planned(program, machine, a.astype(narrow), b.astype(narrow))[0], a @ b.T)


@pytest.mark.parametrize("around", ["if True", "for _ in range(2)", "if y[0] > 0"])
@pytest.mark.parametrize("after", ["pass", "a[i] = 0"])
def test_pairs_need_operands_that_stay_as_they_were_found(around, after):
    body = f"for k in range(4): y[i] += np.float32(a[k]) * np.float32(a[3 - k])\n            {after}"
    source = f"def f(a, y):\n    {around}:\n        for i in range(3):\n            {body}"
    program = prepared(source, [np.ones(4, DType.BFLOAT16.numpy), blank(3)], strict=False, symbolic=False)
    with nullcontext() if after == "pass" else pytest.raises(ScheduleError, match="changes its operands"):
        PairTerms("i", "careful", "k").apply(program)


@pytest.mark.parametrize(
    ("name", "triple", "feature", "instruction"),
    [
        ("dot_bytes", "aarch64", "i8mm", "usdot"),
        ("dot_signed_bytes", "aarch64", "dotprod", "sdot"),
        ("dot_unsigned_bytes", "aarch64", "dotprod", "udot"),
        ("dot_bytes", "x86_64", "avx512vnni", "vpdpbusd"),
        ("dot_bfloats", "x86_64", "avx512bf16", "vdpbf16ps"),
    ],
)
def test_other_processors_get_their_dot_products(name, triple, feature, instruction):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    words, total = llvm_type(INT32, 32), llvm_type(OPERATORS[name].result(INT32), 32)
    function = llvm.Function(module := llvm.Module(), llvm.FunctionType(total, [words, words, total]), "dot")
    builder = llvm.IRBuilder(function.append_basic_block())
    builder.ret(CpuEmitter(builder, frozenset({feature})).dot_product(name, *function.args))
    machine = binding.Target.from_triple(f"{triple}-linux-gnu").create_target_machine(features=f"+{feature}")
    assert instruction in machine.emit_assembly(binding.parse_assembly(str(module))).split()


def experts_with_some_biases(x, w, bias, chosen, keep):
    y = np.zeros((x.shape[0], w.shape[2]), x.dtype)
    for n in range(x.shape[0]):
        for o in range(w.shape[2]):
            total = np.float32(0)
            for k in range(x.shape[1]):
                total += x[n, k] * w[chosen[n], k, o]
            if keep[n]:
                total += bias[chosen[n], o]
            y[n, o] = total
    return y


def test_a_sort_keeps_the_check_of_a_lookup_that_only_some_rows_make():
    chosen = np.arange(40, dtype="uint8") % 3
    arrays = [whole_numbers(40, 16), whole_numbers(3, 16, 16), whole_numbers(2, 16), chosen, chosen < 2]
    program = canonical(experts_with_some_biases, *arrays)
    grouped = Sort("n", 1, "w", 0, 8, "rows").apply(program)
    assert_array_equal(by_interpreter(grouped, arrays)[0], experts_with_some_biases(*arrays))
    with pytest.raises(IndexError, match="bias"):
        run_scheduled(grouped, *arrays[:-1], chosen < 3)


@pytest.mark.parametrize(("rows", "is_free"), [("i + 1 :", True), (": i", False)])
def test_a_product_that_overwrites_its_operand_is_stored_afterwards_only_if_no_row_reads_an_earlier(rows, is_free):
    body = f"b[i, j] += np.dot(a[{rows}, i], b[{rows}, j])"
    source = f"def f(a, b):\n    for i in range(len(b)):\n        for j in range(b.shape[1]): {body}"
    program = plan(canonical(source, blank(300, 300), blank(300, 250)), AVX512).program
    assert is_free == any(buffer.shape == program.inputs[1].shape for buffer in allocated(program.body))
    assert register_tiles(source, blank(300, 300), blank(300, 250))
    arrays = [whole_numbers(11, 11).astype("int32"), whole_numbers(11, 19).astype("int32")]
    program = translated(source, *arrays)
    assert_array_equal(run_planned(program, TINY, *arrays)[1], interpreted(program, *arrays)[1])
