"""`explain` tells the truth about each loop, counts the work, and keeps the user's text as text."""

import ast
import copy
import importlib.util
import linecache
import pickle
import re
from dataclasses import dataclass, replace
from html.parser import HTMLParser

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hybrid
from benchmarks.tables import core
from benchmarks.tables.further_kernels import conv_padded, sparse_product, syrk, triangular_solve
from hybrid import ir_builder, ops, te
from hybrid.explain.lineage import trace
from hybrid.explain.report import Arrow, Box, Picture, Report, Section
from hybrid.ir import nodes as ir
from hybrid.ir.rebuilding import substitute
from hybrid.transforms.rewrites import Fission, SetKind, Step
from hybrid.transforms.rewrites.bounds_versioning import VersionOnBounds
from tests.support.devices import on_gpu
from tests.support.stages import canonical


def blank(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


def notes(report, code):
    """The notes beside the first line that has this code."""
    (found,) = re.findall(rf"^ *\d+  .*?{re.escape(code)}(.*(?:\n +#.*)*)", report, re.M)[:1]
    return "\n".join(re.findall(r"  # (.*)", found))


def row_total(x, i):
    total = 0.0
    for k in range(x.shape[1]):
        total += x[i, k]
    return total


def test_notes_stand_beside_the_lines_of_a_kernel_and_its_helper():
    @hybrid.kernel
    def centred(x, rows):
        y = output_tensor(x.shape, x.dtype)
        for i in range(x.shape[0]):
            for _ in const_range(1):
                mean = row_total(x, rows[i]) / x.shape[1]
            for j in parallel(1, x.shape[1]):
                y[i, j] = x[i, j] - mean + abs(y[i, j - 1])
        return y

    with pytest.warns(RuntimeWarning):
        report = centred.explain(blank(2000, 500), blank(2000, dtype="int32"))
    assert isinstance(report, str) and report.startswith("centred(x: float32[2000, 500], rows: int32[2000])")
    assert notes(report, "for i in").startswith("threads")
    assert re.match(r"vectors of \d+, partial results|serial: .* accumulate into total", notes(report, "for k in"))
    assert re.match(r"serial: iterations .* same element of y\n.*hint was dropped", notes(report, "for j in"))
    assert notes(report, "for _ in").startswith("no loop is left")
    assert notes(report, "total += x") == "`x[i, k]` is checked as it runs, and may raise IndexError"
    assert " in parallel[" in report.ir
    for twin in (copy.copy(report), pickle.loads(pickle.dumps(report))):
        assert (twin, twin._repr_html_()) == (report, report.html)


def test_loops_that_were_merged_or_flattened_keep_their_fates():
    def twice(x):
        middle, y = allocate(x.shape, x.dtype), output_tensor(x.shape, x.dtype)
        for i in range(x.shape[0]):
            for j in range(x.shape[1]):
                middle[i, j] = exp(x[i, j])
        for at in grid(x.shape):
            y[at] = middle[at] * middle[at] + middle[at]
        return y

    report = hybrid.kernel(twice).explain(blank(3000, 1000), target="cuda")
    first = twice.__code__.co_firstlineno
    assert re.match(rf"blocks, .*one loop with line {first + 3}, fused with line {first + 5}", notes(report, "for i"))
    assert re.match(r"axis 0: blocks.*\naxis 1: blocks", notes(report, "for at"))
    assert re.search(r"twice: [\d,]+ blocks of \d+ threads", report)


def test_a_search_is_not_called_serial():
    text = "def f(x):\n  at = 0\n  for i in range(len(x)):\n    if x[i] > x[at]:\n      at = i\n  return at"
    remark = notes(hybrid.kernel(text).explain(blank(4000)), "for i")
    assert remark.startswith("vectors of") and "serial" not in remark


@dataclass(frozen=True)
class Absorb(Step):
    """A step that no report has heard of, and that gives its new loop no span."""

    def describe(self):
        return "absorb"

    def rewrite(self, program, loop, place):
        both = ir.Var("both")
        body = tuple(stmt for loop in program.body for stmt in substitute(loop.body, {loop.var: both}))
        return replace(program, body=(ir.For(both, ir.Const(0), ir.Const(8), body),))


def test_any_step_is_followed():
    buffers = [ir.Buffer(name, ir.INT64, (ir.Const(8),)) for name in "xy"]
    loops = [
        ir.For(var, ir.Const(0), ir.Const(8), (ir.Store(buffer, (var,), var),))
        for buffer, var in zip(buffers, map(ir.Var, "ij"), strict=True)
    ]
    program = ir.Program("f", (), tuple(buffers), tuple(loops))
    lineage = trace(program, [Absorb("i"), SetKind("both", ir.LoopKind.PARALLEL)])
    assert lineage.origins == {"both": {"i", "j"}} and lineage.subjects == [{"i"}, {"i", "j"}]
    assert [route.after[0].kind for route in lineage.routes] == [ir.LoopKind.PARALLEL] * 2
    assert trace(program, [Absorb("i"), Fission("both", 1, "second")]).origins == {"both": {"i"}, "second": {"j"}}


@pytest.mark.parametrize(
    ("function", "inputs", "arithmetic", "memory"),
    [
        (core.matmul, [blank(10, 20), blank(20, 5)], "2,000 operations (1,000 add, 1,000 mul)", "1.2 kB read"),
        (syrk, [blank(9, 10)], "900 operations", "360 bytes read (a) and 324 bytes written (c)"),
        (core.gather, [blank(900, 5), blank(10, dtype="int8")], "none", "210 bytes read"),
        (core.transpose, [np.broadcast_to(blank(5), (7, 5))], "none", "20 bytes read (x) and 140 bytes"),
        (conv_padded, [blank(1, 1, 4, 4), blank(1, 1, 3, 3)], "at most 288 op", "at most 100 bytes"),
        (sparse_product, [*[blank(3, dtype="int64")] * 2, blank(3), blank(2, 2)], "unknown", "at most"),
    ],
)
def test_work(function, inputs, arithmetic, memory):
    report = hybrid.kernel(function).explain(*inputs, target="cuda")  # which needs no machine code
    assert f"arithmetic: {arithmetic}" in report and f"memory: {memory}" in report


def test_work_is_that_of_the_call_where_code_serves_many():
    kernel = hybrid.kernel("def f(x, n):\n  for i in range(n):\n    x[i] += 1")
    for length, count in [(100, 3), (200, 5), (300, 7), (400, 11)]:
        report = kernel.explain(blank(length), count)
        assert f"x: float32[{length}], n={count}" in report and f"arithmetic: {count} operations" in report
    assert "serves other shapes" in report and "one test ahead of the loop" in notes(report, "for i")


def test_the_other_frontends_and_a_backward_pass():
    def product(a, b):
        k = te.reduce_axis((0, a.shape[1]), name="k")
        return te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k))

    def doubled(ins, outs):
        ib = ir_builder.create()
        with ib.for_range(0, ins[0].shape[0], name="n") as n:
            ib.buffer_ptr(outs[0])[n] = ib.buffer_ptr(ins[0])[n] * 2.0
        return ib.get()

    x = blank(256, 256)
    remarks = notes(hybrid.kernel(product).explain(x, x, target="cuda"), "te.compute")
    assert re.match(r"i: blocks.*\nj: blocks.*\nk: .*\n33.6 million operations", remarks)
    built = hybrid.kernel(lambda v: te.extern(v.shape, [v], doubled, dtype=v.dtype))
    assert notes(built.explain(blank(256)), "ib.for_range").startswith("vectors of")


def test_an_edited_file_shows_only_the_lines_that_were_compiled(tmp_path):
    module = loaded(tmp_path / "helpers.py", "def clear(x):\n    for i in range(len(x)):\n        x[i] = 0\n")
    kernel = hybrid.kernel(lambda x: module.clear(x))
    assert "def clear" in kernel.explain(blank(64))
    (tmp_path / "helpers.py").write_text("def other(:\n    nonsense\n")
    linecache.checkcache()
    report = kernel.explain(blank(64))
    assert "nonsense" not in report and notes(report, "for i in").startswith("vectors")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.texts.append(data)


def test_a_graph_has_a_picture_of_its_groups(gpu):
    @hybrid.jit
    def block(x):
        first = ops.relu(x @ x)
        return hybrid.kernel(core.softmax)(first @ x) @ first

    report = block.explain(on_gpu(blank(256, 256)))
    groups = len(re.findall(r"^Group \d", report, re.M))
    arrows = sum(len(re.findall(r"\d", readers)) for readers in re.findall(r"group \d to (.*?), float", report))
    page = Page(report.html)
    assert groups >= 3 and (page.tags.count("rect"), page.tags.count("path")) == (groups, arrows)
    assert {"Group 1", "relu", "softmax"} <= set(page.texts)
    assert "def softmax(x):" in report and "elementwise.py" not in report and "blocks" in notes(report, "for i in")


ODD = "</script></style></svg><b onclick='x()'>\"&amp; $a$ {0} \n raise SystemExit # \x1b[2J \u202e \\"
SHOWN = ODD.replace("\n", "\\n").replace("\x1b", "\\x1b").replace("\u202e", "\\u202e")
OUR_TAGS = {"div", "span", "style", "details", "summary", "svg", "rect", "text", "path", "title"}


def loaded(path, text):
    path.write_text(text, encoding="utf-8")
    spec = importlib.util.spec_from_file_location("odd", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def assert_only_text(report, *expected):
    page = Page(report.html)
    assert set(page.tags) <= OUR_TAGS and page.tags.count("style") == 1 and report.html.isascii()
    assert not any(name.startswith(("on", "href", "src", "style")) for name in page.attributes)
    assert all(line.isprintable() for line in report.split("\n"))
    assert [text for text in expected if text not in report or not any(text in each for each in page.texts)] == []


def assert_only_our_code(source):
    nodes = list(ast.walk(ast.parse(source)))
    assert not any(isinstance(node, ast.Raise | ast.Import) for node in nodes)
    assert "SystemExit" not in {node.id for node in nodes if isinstance(node, ast.Name)}


def test_a_functions_text_stays_text(tmp_path):
    comment = ODD.replace("\n", "")
    text = f"def größe(x, mode):\n    {ODD!r}\n    for é in range(len(x)):  # {comment}\n"
    text += f"        assert x[é] < 9, {ODD!r}\n        x[é] += mode == {ODD!r}\n    return x\n"
    name = "<img src=x onerror='x()'>\n\"&.py"
    for kernel in (hybrid.kernel(loaded(tmp_path / name, text).größe), hybrid.kernel(text)):
        assert_only_text(kernel.explain(blank(64), ODD), repr(ODD), SHOWN.replace("\\n", ""), "größe")
        assert_array_equal(kernel(blank(64), ODD), 1)
        with pytest.raises(AssertionError, match=re.escape(ODD)):
            kernel(blank(64) + 9, ODD)
        for target in ("cpu", "cuda"):
            assert_only_our_code(kernel.compile(blank(64), ODD, target=target).source)
    assert_only_text(
        hybrid.kernel(loaded(tmp_path / name, text).größe).explain(blank(64), ODD), name.replace("\n", "\\n")
    )


def test_the_names_of_tensors_axes_and_functions_stay_text(gpu):
    def summed(x):
        k = te.reduce_axis((0, x.shape[1]), name=ODD)
        return te.compute((x.shape[0],), lambda i: te.sum(x[i, k], axis=k), name=ODD)

    summed.__name__ = ODD
    kernel, x = hybrid.kernel(summed), blank(4, 64) + 1
    for target in ("cpu", "cuda"):
        assert_only_text(kernel.explain(x, target=target))
        assert_only_our_code(kernel.compile(x, target=target).source)
    assert_array_equal(kernel(x), 64)
    assert_array_equal(kernel(on_gpu(x)).asnumpy(), 64)


def test_a_picture_keeps_names_as_text():
    picture = Picture((Box(ODD, (ODD,) * 30, True),) * 3, (Arrow(0, 1, ODD), Arrow(0, 2, ODD)))
    report = Report.of([Section(ODD, (ODD, picture))], ODD)
    assert_only_text(report, SHOWN)
    assert "and 19 others" in Page(report.html).texts


@pytest.mark.parametrize("names", [("\ufb01", "fi"), ("__debug__", "range")])
def test_names_that_python_would_change_or_refuse(names):
    """Python reads the ligature as two letters."""

    def difference(x):
        first = te.compute(x.shape, lambda i: x[i] * 5, name=names[0])
        return first, te.compute(x.shape, lambda i: x[i] - 1, name=names[1])

    assert_array_equal(hybrid.kernel(difference)(blank(4) + 1), [[5] * 4, [0] * 4])


def test_strictness_is_named_where_it_keeps_a_sum_serial():
    report = hybrid.kernel(row_total, strict=True).explain(blank(1, 64), 0, target="cuda")
    assert notes(report, "for k in").startswith(
        "serial: strict=True keeps the order in which it accumulates into total"
    )


def test_a_spare_copy_and_a_loop_of_blocks_are_not_mistaken_for_the_loops_own_parts():
    x = blank(300, 300)
    report = hybrid.kernel(core.min_plus).explain(x, x)
    assert "register tiles" in notes(report, "for i in") and "in part" not in report
    report = hybrid.kernel(triangular_solve).explain(x, x)
    assert all(int(size.replace(",", "")) < 300 for size in re.findall(r"in tiles of (\d[\d,]*)", report))


def test_the_columns_of_a_table_live_on_in_its_waves():
    def cheapest(cost):
        for i in range(1, cost.shape[0]):
            for j in range(1, cost.shape[1]):
                cost[i, j] += min(cost[i - 1, j], cost[i, j - 1])

    report = hybrid.kernel(cheapest).explain(blank(60, 90))
    assert "j_wave" in report and notes(report, "for j in").startswith("serial")


def test_a_return_in_a_loop_leaves_no_check():
    find = hybrid.kernel("def f(x):\n  for i in range(len(x)):\n    if x[i] < 0:\n      return i\n  return -1")
    assert "Checks left to run time\n  none" in find.explain(np.ones(9))
    assert (find(np.ones(9)), find(-np.arange(9.0))) == (-1, 1)


def test_a_graph_does_not_quote_our_operators_lines():
    report = hybrid.jit(lambda x, i: x[i] * 2).explain(hybrid.Tensor(np.ones((2, 2))), hybrid.Tensor([1]))
    assert "\n  an operator is checked as it runs, and may raise IndexError" in report


def test_a_statement_that_two_versions_of_a_loop_share_is_counted_once():
    def versioned(a, c, steps):
        for t in range(steps):
            a[t] = t
            c[0] = c[1] * c[0] + 1

    assert "28 operations" in str(hybrid.kernel(versioned).explain(np.zeros(100), np.zeros(3), 14))


def test_a_statement_that_a_fallback_shares_keeps_its_route():
    source = "def f(p, v, c):\n for k in range(p[0], p[1]):\n  v[k] = 0\n  c[0] = c[1] * c[0] + 1"
    program = canonical(source, blank(2, dtype="int64"), blank(99), blank(2))
    routes = trace(program, [VersionOnBounds("k")]).routes
    assert [(route.statement.buffer.name, route.after[0].name) for route in routes] == [("v", "k"), ("c", "k")]
