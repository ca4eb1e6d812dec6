"""A backward pass has the form that a person would give it: what it computes, what it keeps, and its loops."""

import numpy as np
import pytest

from benchmarks.tables.core import CORE
from benchmarks.tables.research import rotary
from hybrid.analysis.dependence import carried
from hybrid.analysis.places import Place, band
from hybrid.analysis.scatters import as_congruence
from hybrid.driver.pipeline import prepared
from hybrid.ir import nodes as ir
from hybrid.ir.printer import show
from hybrid.ir.traversal import allocated, find, loops_in, touched
from hybrid.planning.cpu.planner import plan
from hybrid.transforms.autodiff.backward import backward
from tests.support import gradient_kernels
from tests.support.differences import Call, check_gradients
from tests.support.stages import TINY, translated


def workload(name, dtype="float64"):
    inputs = [x.astype(dtype) if x.dtype.kind == "f" else x for x in CORE[name].inputs(small=True)]
    return Call(translated(CORE[name].kernel, *inputs), inputs)


def case(name):
    function, *args = gradient_kernels.CASES[name]
    return Call(translated(function, *args), args)


def reverse_of(call):
    return backward(call.program, call.sources, call.results).program


def tensors(block):
    return sorted(tuple(extent.value for extent in buffer.shape) for buffer in allocated(block) if buffer.shape)


def operators(program):
    return {op.name for op in find(program.body, ir.Op)}


@pytest.mark.parametrize("name", ["softmax", "layernorm", "stencil", "blur", "gather", "min_plus"])
def test_workloads(name):
    check_gradients(workload(name))


def test_a_product_gives_two_plain_products_and_keeps_nothing():
    program = reverse_of(workload("matmul"))
    assert not allocated(program.body)
    products = [band(nest) for nest in program.body if find(nest, ir.Update)]
    assert [[show(stmt) for stmt in loops[-1].body] for loops in products] == [
        ["a_gradient[{0}, {1}] += c_seed[{0}, {2}] * b[{1}, {2}]".format(*(loop.name for loop in products[0]))],
        ["b_gradient[{0}, {1}] += c_seed[{2}, {1}] * a[{2}, {0}]".format(*(loop.name for loop in products[1]))],
    ]


def test_only_what_is_wanted_is_computed():
    forward = workload("bias_gelu").program
    program = backward(forward, forward.inputs[2:], forward.outputs).program
    assert touched(program.body) == {program.inputs[-1], *program.outputs}
    assert not operators(program)


@pytest.mark.parametrize("name", ["conv2d", "stencil", "blur", "pairwise_l1"])
def test_scatters_become_nests_whose_cells_are_independent(name):
    program = reverse_of(workload(name))
    nests = [band(nest) for nest in program.body if isinstance(nest, ir.For)]
    assert nests
    for outer, second, *_ in nests:
        assert not carried(Place(program), outer)
        assert not carried(Place(program, (outer,)), second)


@pytest.mark.parametrize("name", ["softmax", "layernorm", "bias_gelu"])
def test_rows_are_recomputed_in_their_own_iteration(name):
    program = reverse_of(workload(name))
    assert set(tensors(program.body)) <= {(37,)}
    assert not any(isinstance(stmt, ir.Allocate) for stmt in program.body)
    assert all(each.reducer for each in carried(Place(program), program.body[-1]))


def test_a_tape_lives_in_the_innermost_loop_that_it_can():
    program = reverse_of(case("compositing"))
    assert set(tensors(program.body)) == {(6,)}
    assert not carried(Place(program), program.body[-1])


def test_a_sparse_product_keeps_nothing():
    assert not tensors(reverse_of(case("sparse_product")).body)


def test_an_output_spares_a_layer_its_product():
    call = case("dense_relu")
    lengths = []
    for reuse in (True, False):
        found = backward(call.program, call.sources, call.results, reuse)
        assert found.reused == (call.program.outputs if reuse else ())
        lengths.append(sum(not loops_in(loop.body) and "*" in show(loop) for loop in loops_in(found.program.body)))
    assert lengths == [2, 3]


def test_an_input_without_effect_gets_zeros():
    source = "def f(x):\n    y = output_tensor((1,), x.dtype)\n    y[0] = int32(x[0]) + floor(x[1])\n    return y\n"
    x = np.array([1.5, 2.5])
    assert Call(translated(source, x), [x]).gradients([1])[0].tolist() == [0, 0]


def test_a_strided_convolution_becomes_a_gather():
    x, w = np.random.default_rng(0).normal(size=(2, 12)), np.random.default_rng(1).normal(size=(3, 2, 3))
    call = Call(translated(gradient_kernels.padded_convolution, x, w, 2), [x, w])
    program = check_gradients(call, wanted=call.sources[:1]).program
    channels, elements = band(program.body[-1])
    assert not carried(Place(program, (channels,)), elements)


@pytest.mark.parametrize(("step", "taps", "padding", "size"), [(2, 3, 1, 8), (2, 4, 0, 7), (3, 5, 2, 7), (2, 3, 3, 1)])
def test_a_strided_convolution_gathers_each_phase_apart(step, taps, padding, size):
    source = f"""
def f(x, w):
    y = output_tensor((2, (x.shape[1] + {2 * padding - taps}) // {step} + 1), x.dtype)
    for f, i, c, r in grid((*y.shape, *w.shape[1:])):
        if 0 <= {step} * i + r - {padding} < x.shape[1]:
            y[f, i] += x[c, {step} * i + r - {padding}] * w[f, c, r]
    return y
"""
    x, w = np.random.default_rng(0).normal(size=(2, size)), np.random.default_rng(1).normal(size=(2, 2, taps))
    call = Call(translated(source, x, w), [x, w])
    planned = plan(prepared(check_gradients(call, wanted=call.sources[:1]).program), TINY).program
    assert not any(as_congruence(test) for test in find(planned.body, ir.Op))


@pytest.mark.parametrize("line", ["y[b, i, 1:] *= sin(y[b, i, :-1])", "y[b, i, 0] = y[b, i - 1, 1] * sin(x[b, i, 0])"])
def test_a_loop_over_a_tensor_that_starts_as_no_formula_is_rerun_once(line):
    source = f"""
def f(x):
    y = x.copy()
    y[:, 0, 0] = 1
    for b in range(2):
        for i in range(1, 3):
            {line}
    return y * y
"""
    x = np.random.default_rng(0).normal(size=(2, 3, 3))
    program = check_gradients(Call(translated(source, x), [x])).program
    assert [op.name for op in find(program.body, ir.Op)].count("sin") <= 3


def test_terms_for_one_cell_are_stored_once():
    x = np.random.default_rng(0).normal(size=(1, 1, 3, 4))
    program = check_gradients(Call(translated(rotary, x, 100.0), [x])).program
    assert not find(program.body, ir.Update)
