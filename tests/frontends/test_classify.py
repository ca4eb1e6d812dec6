"""Which kind a function is."""

import functools
import textwrap
import types

import pytest

import hybrid
from hybrid import te
from hybrid import te as expressions
from hybrid.ir_builder import create as new_builder
from hybrid.te import compute as declare


def text(body, header=""):
    return f"{header}\ndef f(x):\n{textwrap.indent(textwrap.dedent(body), '    ')}\n"


HYBRID = [
    text('"""Uses ir_builder and te.compute."""\n# tvm.extern\nprecomputed = "tvm.compute"\nreturn x'),
    text("return compute(x)", "def compute(x):\n    return x"),
    text("def compute(x):\n    return x\nreturn compute(x)"),
    text("te = x\nreturn te.compute"),
    text("return [tvm.compute for tvm in x]"),
    text("return (lambda te: te.compute)(x)"),
    text("return x.compute(x.extern, x.ir_builder)"),
    text("return tvm.exp(x[0]) + te.exp(x[1]) + tvm.tir.const(1)"),
    text("from tvm.te.hybrid import allocate\nreturn allocate(x.shape)"),
    text("return x", "def unused(x):\n    return tvm.compute(x.shape, x)\nother = tvm.placeholder"),
    text("return helper(x)", "@hybrid.kernel\ndef helper(x):\n    return x"),
    text("return f(x)"),
    text("y = x\nreturn y", "x = y = tvm.placeholder((1,))\ndef unused():\n    y = tvm.compute"),
    text("from hybrid import exp\nreturn x.compute(exp)"),
    text("y = output_tensor(x.shape)\nhelper(y)\nreturn y", "def helper(y):\n    return y or tvm.compute"),
]
COMPUTE = [
    text("return tvm.compute(x.shape, lambda i: x[i])"),
    text("return akg.tvm.te.compute(x.shape, lambda i: x[i])"),
    text("return te.scan(x, x, x)"),
    text("return topi.add(x, x)"),
    text("mk = te.compute\nreturn mk(x.shape, x)"),
    text("a, lib = 1, tvm.te\nother = lib\nreturn other.compute(x.shape, x)"),
    text("return getattr(te, 'compute')(x.shape, x)"),
    text("import tvm.te as t\nreturn t.compute(x.shape, x)"),
    text("from hybrid.te import compute as c\nreturn c(x.shape, x)"),
    text("return (lambda: tvm.compute(x.shape, x))()"),
    text("return outer(x)", "def inner(x):\n    return tvm.compute(x.shape, x)\ndef outer(x):\n    return inner(x)"),
    text("return compute(x.shape, x)", "from hybrid.te import *"),
    text("return Maker().make(x)", "class Maker:\n    def make(self, x):\n        return te.compute(x.shape, x)"),
    text("@tvm.hybrid.script\ndef inner(x):\n    return output_tensor(x.shape)\nreturn inner(x)"),
]
BUILDER = [
    text("return tvm.extern(x.shape, [x], x)"),
    text("ib = tvm.tir.ir_builder.create()"),
    text("from tvm.tir import ir_builder as b\nb.create()"),
    text("return tvm.compute(x.shape, helper)", "def helper():\n    return hybrid.ir_builder.create()"),
    text("return TABLE['a']()", "TABLE = {'a': tvm.ir_builder.create}"),
]


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        (s, kind)
        for kind, group in (("hybrid", HYBRID), ("tvm_compute", COMPUTE), ("ir_builder", BUILDER))
        for s in group
    ],
)
def test_text_and_function_agree(source, kind):
    assert hybrid.classify(source) == kind
    assert hybrid.classify(hybrid.kernel(source)) == kind


def test_text_is_not_run():
    assert (
        hybrid.classify(text("return t.compute(x.shape, x)", "from tvm import te as t\nraise SystemExit"))
        == "tvm_compute"
    )


def test_globals_closures_defaults_and_partials():
    make, settings = te.compute, types.SimpleNamespace(start=new_builder)
    fixed = functools.partial(declare, (3,))

    def with_default(x, lib=te):
        return lib.compute(x.shape, x)

    computes = [
        lambda x: declare(x.shape, x),
        lambda x: expressions.compute(x),
        lambda x: make(x),
        with_default,
        lambda x: fixed(x),
    ]
    assert {hybrid.classify(f) for f in computes} == {"tvm_compute"}
    assert {hybrid.classify(f) for f in (lambda: new_builder(), lambda: settings.start())} == {"ir_builder"}
    assert hybrid.classify(lambda declare: declare(1)) == "hybrid"


def test_a_method_follows_its_own_class():
    class Plain:
        def run(self, x):
            return self.step(x)

        def step(self, x):
            return x

    class Declared(Plain):
        def step(self, x):
            return te.compute(x.shape, lambda i: x[i])

    assert [hybrid.classify(kind().run) for kind in (Plain, Declared)] == ["hybrid", "tvm_compute"]


def test_func_type_overrides():
    assert hybrid.classify(hybrid.kernel(func_type="ir_builder")(lambda inputs, attrs: inputs[0])) == "ir_builder"
    with pytest.raises(hybrid.CompileError, match="'tbe' is not supported"):
        hybrid.kernel(lambda x: x, func_type="tbe")
    with pytest.raises(hybrid.CompileError, match="cannot be made from"):
        hybrid.classify(3)


def test_a_hybrid_function_never_loads_te(run_python):
    program = """
        import sys, hybrid, numpy as np

        def double(x):
            return hybrid.exp(x) * 2

        hybrid.UserDefined(double)(np.ones(2))
        print(hybrid.classify(double), [name for name in sys.modules if ".frontends.t" in name])
    """
    assert run_python(program) == "hybrid []"
