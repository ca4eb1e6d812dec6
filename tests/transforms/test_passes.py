"""What each pass must do, and what it must leave alone. Every kernel here also keeps its answer."""

import textwrap
from dataclasses import replace

import numpy as np
import pytest

from hybrid.frontends.script.source import source_from_text
from hybrid.frontends.script.translate import translate
from hybrid.frontends.signature import Size, TensorArgument
from hybrid.ir import linear
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import INT64
from hybrid.ir.interpreter import interpret
from hybrid.ir.printer import show
from hybrid.ir.rebuilding import transform
from hybrid.ir.traversal import allocated, find, loops_in
from hybrid.transforms.passes.pipeline import AFTER_SCHEDULING, BEFORE_SCHEDULING, run_passes
from tests.support.stages import canonical, interpreted, translated

X = np.array([3, -1, 4, 1, -5, 9, 2], np.float32)
INDEX = np.array([0, 2, 2, -1, 6, 5, 0])


def kernel(body, dtype="float32"):
    head = f"def k(x, index):\n    n = x.shape[0]\n    y = output_tensor((n,), '{dtype}')\n"
    return f"{head}{textwrap.indent(textwrap.dedent(body), '    ')}\n    return y\n"


def in_loop(*lines):
    return "for i in range(n):\n" + "\n".join(f"    {line}" for line in lines)


def outcome(program, *arrays):
    try:
        return interpreted(program, *arrays)
    except (IndexError, ZeroDivisionError) as fault:
        return type(fault)


def after_passes(body, x=X, dtype="float32", strict=False):
    before, after = (stage(kernel(body, dtype), x, INDEX, strict=strict) for stage in (translated, canonical))
    np.testing.assert_equal(outcome(after, x, INDEX), outcome(before, x, INDEX))
    return after


def operators(program):
    return {node.name for node in find(program.body, ir.Op)}


def reducers(program):
    return [update.op for update in find(program.body, ir.Update)]


def fills(program):
    return [store.buffer.name for store in find(program.body, ir.Store) if isinstance(store.value, ir.Const)]


def test_known_branches_and_short_loops_go():
    program = after_passes(in_loop("for j in range(1):", "    if i < n:", "        y[i + j] = x[2 * i - i]"))
    assert show(program).splitlines()[1:] == ["    for i in range(7):", "        y[i] = x[i]"]


@pytest.mark.parametrize("value", ["x[i] * 0", "x[i] + 0", "x[i] - x[i]", "(x[i] + 1) - 1"])
def test_float_arithmetic_is_not_simplified(value):
    program = after_passes(in_loop(f"y[i] = {value}"), np.array([np.nan, np.inf, -0.0, 1e-9, 0, 1, 2], np.float32))
    assert operators(program)


def test_continue_becomes_a_branch_and_break_stays():
    program = after_passes(in_loop("if x[i] < 0: continue", "if x[i] > 8: break", "y[i] = x[i]"))
    assert find(program.body, ir.Break) and not find(program.body, ir.Continue)


def test_many_continues_do_not_nest_deeply():
    lines = [line for turn in range(40) for line in (f"if y[i] > {turn}: continue", "y[i] += x[i]")]
    assert " " * 40 not in show(after_passes(in_loop(*lines)))


@pytest.mark.parametrize(
    "line", ["t = x[i + 1]", "if x[i + 1] > 0: pass", "y[i] = 0 * (1 // (i - 3))", "y[i] = index[i + 1] - index[i + 1]"]
)
def test_an_unused_value_still_faults(line):
    assert outcome(after_passes(in_loop(line)), X, INDEX) in (IndexError, ZeroDivisionError)


@pytest.mark.parametrize(
    "lines",
    [
        ["y[i] = x[n - 1 - i] + x[-1 - i]"],
        ["y[i] = x[i + 1] if i + 1 < n else 0"],
        ["if i == n - 1: break", "y[i] = x[i + 1]"],
        ["row = i // 2", "y[i] = x[row + 1]"],
        ["y[i] = 7 // (i + 1)"],
        ["y[i] = x[index[i]] if 0 <= index[i] < n else 0"],
        ["at = int32(x[i] * 0.5)", "if at < 0 or at >= n: continue", "y[at] += 1"],
        ["at = int(floor(x[i])) + 1", "inside = 0 <= at < n", "if inside: y[i] = x[at]"],
        ["at = min(max(index[i], 0), n - 2)", "y[i] = x[at] + x[at + 1]"],
        ["v = min(max(x[i], 0.0), n - 1)", "low = int(v)", "y[i] = x[low] + x[min(low + 1, n - 1)]"],
    ],
)
def test_proved_checks_go(lines):
    program = after_passes(in_loop(*lines))
    assert all(check.dtype.is_float for check in find(program.body, ir.Check))  # `int` tests a float for NaN
    assert "wrap" not in operators(program)


@pytest.mark.parametrize(
    "lines",
    [
        ["y[i] = x[index[i]]"],
        ["y[i] = x[i + 1] if i + 1 <= n else 0"],
        ["y[i] = x[i + 1]", "if i == n - 1: break"],
        ["if i == n - 1 and x[i] > 5: break", "y[i] = x[i + 1]"],
        ["at = index[i]", "if 0 <= at < n:", "    at += 1", "    y[i] = x[at]"],
        ["y[i] = 7 // i"],
        ["if 0 <= index[i] < n:", "    index[4] = 99", "    y[i] = x[index[i]]"],
        ["if index[i] < 0 or index[i] >= n: continue", "index[2] -= 50", "y[i] = x[index[i]]"],
        ["at = index[i]", "if 0 <= at < n:", "    for j in range(2):", "        y[i] = x[at]", "        at += 1"],
        ["at = index[i]", "if 0 <= at < n:", "    while y[at] < 1:", "        at += 1"],
        ["at = index[i]", "inside = 0 <= at < n", "if x[i] < 0: at = 9", "if inside: y[i] = x[at]"],
        ["at = i", "if 0 <= index[at] < n:", "    if x[i] > 0: at = 3", "    y[i] = x[index[at] - 7]"],
        ["if 0 <= int8(index[i]) < n: y[i] = x[index[i]]"],
        ["at = int32(index[i])", "if at >= 0 and at + 1 < n: y[i] = x[at]"],
        ["at = abs(index[i])", "if at < n: y[i] = x[at]"],
        ["y[i] = x[int(min(max(x[i], 0.0), n))]"],
        ["y[i] = x[int(ceil(min(max(x[i], 0.0), 6.5)))]"],
        ["y[i] = x[int64(min(max(x[i] * np.nan, 8.0), 9.0)) - 8]"],
    ],
)
def test_other_checks_stay(lines):
    assert any(check.fault.error is not OverflowError for check in find(after_passes(in_loop(*lines)).body, ir.Check))


def test_an_index_that_may_be_negative_still_wraps():
    assert "wrap" in operators(after_passes(in_loop("y[i] = x[i - 1]")))


def test_a_scalar_that_names_a_value_is_inlined():
    program = after_passes(in_loop("t = y[0] + x[i]", "y[0] = t"))
    assert not allocated(program.body) and reducers(program) == ["add"]


@pytest.mark.parametrize(
    "lines",
    [
        ["t = x[i]", "x[i] = 0", "y[i] = t"],
        ["t = x[0]", "for j in range(n):", "    x[j] += t"],
        ["t = sqrt(abs(x[i]))", "y[i] = t * t"],
        ["t = sqrt(abs(x[i]))", "for j in range(n):", "    y[j] += t"],
    ],
)
def test_a_scalar_stays_if_its_value_changes_or_is_dear(lines):
    assert allocated(after_passes(in_loop(*lines)).body)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("y[0] += x[i]", ["add"]),
        ("y[0] = x[i] * y[0]", ["mul"]),
        ("y[0] = y[0] + x[i] - 1", ["add", "add"]),
        ("y[index[i]] -= x[i]", ["add"]),
        ("y[0] = max(x[i], y[0])", ["max"]),
        ("if x[i] > y[0]: y[0] = x[i]", ["greater"]),
        ("y[0] = x[i] if y[0] > x[i] else y[0]", ["lesser"]),
        ("y[0] = y[0] + x[i] if x[i] > 0 else y[0] - x[i]", ["add"]),
        ("y[0] = y[0] if x[i] > 0 else y[0] - x[i]", ["add"]),
        ("y[0] = y[0] + x[i] if x[i] > 0 else y[0] * x[i]", []),
        ("y[0] = y[0] + x[i] if x[i] > 0 else x[i]", []),
        ("y[0] = y[0] + x[i] if y[0] < 5 else y[0]", []),
        ("y[0] = x[i] - y[0]", []),
        ("y[0] = y[0] * 2 + x[i]", []),
        ("y[0] = y[1] + x[i]", []),
        ("y[i] = y[i] + x[i] + 1", []),
        ("y[0] = y[0] + x[i] + y[i]", []),
        ("y[0] = y[0] if y[0] > x[i] else x[i]", []),  # a NaN gets in, and out again
        ("if x[i] >= y[0]: y[0] = x[i]", []),
    ],
)
def test_float_reductions(line, expected):
    assert reducers(after_passes(in_loop(line))) == expected


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("y[0] += index[i] * 5", ["add"]),
        ("if int8(index[i]) >= y[0]: y[0] = int8(index[i])", ["max"]),
        ("y[0] = max(y[0], index[i] * 5)", ["max"]),
        ("y[0] += x[i] * 2", []),  # each store truncates
    ],
)
def test_reductions_into_a_narrow_integer(line, expected):
    assert reducers(after_passes(in_loop(line), dtype="int8")) == expected


@pytest.mark.parametrize(
    ("body", "strict", "total"),
    [
        (in_loop("y[0] += x[i]"), False, 2054),
        (in_loop("for j in range(n):", "    y[j] += x[i]"), False, 2054),
        (in_loop("y[index[i] * 0] += x[i]"), False, 2054),
        (in_loop("y[0] += float64(x[i])"), False, 2054),
        (in_loop("y[0] += int32(x[i])", "y[0] -= x[i] * 0"), False, 2054),
        (in_loop("y[0] = y[0] + x[i] if x[i] > 0 else y[0]"), False, 2054),
        (in_loop("if x[i] > 0: y[0] += x[i]", "else: y[0] -= x[i]"), False, 2054),
        (in_loop("if x[i] > 1: y[0] += float64(x[i])", "else: y[0] += 1"), False, 2054),
        (in_loop("y[0] += x[i]"), True, 2048),
        (in_loop("y[0] = float16(y[0] + x[i])"), False, 2048),
        (in_loop("y[0] += x[i]", "y[1] = y[0]"), False, 2048),
    ],
)
def test_a_16_bit_reduction_rounds_once(body, strict, total):
    x = np.array([2048, 1, 1, 1, 1, 1, 1], np.float16)
    assert interpreted(canonical(kernel(body, "float16"), x, INDEX, strict=strict), x, INDEX)[0][0] == total


def test_a_fill_that_is_overwritten_goes():
    assert not fills(after_passes(in_loop("if x[i] > 0: y[i] = x[i]", "else: y[i] = -x[i]")))


@pytest.mark.parametrize(
    "lines",
    [
        ["y[i // 2] = x[i]"],
        ["if x[i] > 0: y[i] = x[i]"],
        ["y[i] = y[i - 1] + x[i]"],
        ["y[i] = x[i]", "if x[i] < 0: break"],
    ],
)
def test_a_fill_that_shows_stays(lines):
    assert fills(after_passes(in_loop(*lines))) == ["y"]


def test_a_scratch_row_moves_into_the_loop_and_loses_an_axis():
    fill, use = "for j in range(n): s[i, j] = x[i] * x[j]", "for j in range(n): y[i] += s[i, n - 1 - j]"
    program = after_passes("s = allocate((n, n), 'float32')\n" + in_loop(fill, use))
    (scratch,) = allocated(loops_in(program.body)[-3].body)
    assert len(scratch.shape) == 1


def test_a_scratch_that_carries_a_value_stays_outside():
    program = after_passes("s = allocate((2,), 'float32')\n" + in_loop("y[i] = s[i % 2]", "s[i % 2] = x[i]"))
    assert allocated(program.body) and not allocated(loops_in(program.body))


def jammed(body, width):
    def jam(node):
        wanted = isinstance(node, ir.For) and node.name == "i"
        return replace(node, kind=ir.LoopKind.JAM, width=width) if wanted else node

    program = after_passes(body)
    written_out = run_passes(replace(program, body=transform(program.body, jam)), AFTER_SCHEDULING)
    np.testing.assert_equal(interpreted(written_out, X, INDEX), interpreted(program, X, INDEX))
    return written_out


@pytest.mark.parametrize(("width", "rows"), [(2, [2, 1]), (4, [4, 3]), (7, [7]), (8, [7])])
def test_jammed_rows_share_their_inner_loop(width, rows):
    program = jammed(in_loop("for j in range(n):", "    y[i] += x[i] * x[j]"), width)
    assert [len(loop.body) for loop in loops_in(program.body) if isinstance(loop.body[0], ir.Update)] == rows


@pytest.mark.parametrize(
    "lines",
    [
        ["for j in range(i):", "    y[i] += x[j]"],
        ["for j in range(n):", "    if x[j] > x[i]: break", "    y[i] += 1"],
        ["t = x[i]", "while t < 5:", "    t += 2", "y[i] = t"],
    ],
)
def test_jammed_rows_keep_the_loops_that_differ(lines):
    jammed(in_loop(*lines), 3)


@pytest.mark.parametrize(
    ("line", "temporaries"),
    [
        ("x[i + 1 :] -= x[i] * x[i + 1 :]", 0),
        ("x[i : i + 2] = x[i : i + 2] * x[i - 1]", 0),
        ("x[i + 1 :] += x[i:-1]", 1),
        ("x[i:-1] += x[i + 1 :]", 1),
        ("x[i:] += x[i:][::-1]", 1),
    ],
)
def test_a_slice_is_stored_through_a_temporary_only_where_its_cells_overlap(line, temporaries):
    program = after_passes(f"for i in range(1, n - 1):\n    {line}")
    assert sum(bool(buffer.shape) for buffer in allocated(program.body)) == temporaries


@pytest.mark.parametrize("view", ["x", "x.T", "x[1:, ::2]", "x.transpose(1, 0, 2)[..., ::-1]"])
def test_a_flat_loop_over_a_view_of_any_size_has_no_checks_and_even_steps(view):
    shape = tuple(Size(number, 8) for number in range(3))
    source = source_from_text(f"def f(x):\n    return {view}.ravel() * 2")
    program = run_passes(translate(source, {"x": TensorArgument(0, INT64, shape)}).program, BEFORE_SCHEDULING)
    (load,) = find(program.body, ir.Load)
    assert all(linear.slope(linear.offset(load.buffer, load.indices), loop.var) for loop in loops_in(program.body))
    assert not find(load, ir.Check)
    x = np.arange(60).reshape(3, 5, 4)
    (found,) = interpret(program, [x], {f"size{axis}": extent for axis, extent in enumerate(x.shape)})
    np.testing.assert_array_equal(found, eval(view).ravel() * 2)


@pytest.mark.parametrize(
    "made, used, tensors",
    [
        ("np.full(3, 2, x.dtype)", "t[0] = max(t[-1], x[i]); y[i] = t[0] - t[1]", 0),
        ("np.zeros((2, 1, 2), x.dtype)", "t[1, 0, 0] += t[0, 0, 1]; t[0, 0, 1] = x[i]; y[i] = t[1, 0, 0]", 0),
        ("np.ones(3, x.dtype)", "t[0] = x[i]; y[i] = t[i % 3]", 1),
        ("np.ones(3, x.dtype)", "y[i] = t[2]; t[2] = t[0] = x[i]; t[:2] = 0; y[i] += t[0]", 1),
    ],
)
def test_a_small_tensor_that_only_constants_index_becomes_scalars(made, used, tensors):
    program = after_passes(f"t = {made}\n" + in_loop(used))
    assert sum(bool(buffer.shape) for buffer in allocated(program.body)) == tensors
