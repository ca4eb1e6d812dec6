"""The work of compiling is in proportion to the program. It is counted in calls, which no other load changes."""

import pickle
import sys
from dataclasses import replace

import numpy as np
import pytest

import hybrid
from hybrid.codegen.llvm import elementary
from hybrid.driver import pipeline
from hybrid.ir import nodes as ir
from hybrid.ir.dtypes import FLOAT32
from hybrid.ir.rebuilding import substitute
from hybrid.ir.traversal import variables
from hybrid.planning.cpu.planner import plan
from hybrid.runtime import host
from tests.support.agreement import translation_of
from tests.support.stages import run_build


def scalars(count):
    steps = [f"v{n + 2} = min(v{n}, v{n + 1}) * v{n}" for n in range(count)]
    return ["v0 = x[i]", "v1 = -x[i]", *steps, f"y[i] = v{count + 1}"]


def elements(count):
    steps = [f"v[{n + 1}] = v[{n}] * x[i] + v[{n // 2}]" for n in range(count)]
    return [f"v = np.ones({count + 1}, x.dtype)", *steps, f"y[i] = v[{count}]"]


def calls_to_plan(body):
    lines = ["def f(x):", " y = np.zeros_like(x)", " for i in range(len(x)):", *(f"  {each}" for each in body)]
    program = translation_of(hybrid.kernel("\n".join([*lines, " return y"])), np.ones(1000, "float32")).program
    calls, before = [0], sys.getprofile()
    sys.setprofile(lambda *_: calls.__setitem__(0, calls[0] + 1))
    try:
        pipeline.lowered(plan(pipeline.prepared(program), host.machine()).program)
    finally:
        sys.setprofile(before)
    return calls[0]


@pytest.mark.parametrize("body", [scalars, elements])
def test_four_times_the_statements_take_far_less_than_sixteen_times_the_work(body):
    assert calls_to_plan(body(80)) < 7 * calls_to_plan(body(20))


def test_what_is_remembered_of_a_node_is_no_part_of_a_copy_or_a_pickle():
    i, j = ir.Var("i"), ir.Var("j")
    load = ir.Load(ir.Buffer("x", FLOAT32, (ir.Const(3),)), (i,))
    stored = pickle.dumps(load)
    assert variables(load) == {i}
    assert pickle.dumps(load) == stored
    assert variables(substitute(load, {i: j})) == variables(replace(load, indices=(j,))) == {j}


def test_past_a_limit_a_math_function_is_called_and_gives_the_same_bits(monkeypatch):
    x = np.linspace(-3e6, 3e6, 37, dtype="float32")
    program = translation_of(hybrid.kernel("def f(x):\n return np.sin(x) + np.sin(x / 1e6) * np.sin(x[0])"), x).program
    inline = pipeline.build(program, host.machine())
    monkeypatch.setattr(elementary, "_MOST_COPIES", 0)
    called = pipeline.build(program, host.machine())
    assert called.code != inline.code
    assert run_build(called, x)[0].tobytes() == run_build(inline, x)[0].tobytes()
