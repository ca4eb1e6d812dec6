"""`hybrid.tune`, and the questions that the planner asks. Time is simulated."""

import random
from dataclasses import replace
from itertools import chain, repeat

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hybrid
from benchmarks.tables.core import CORE
from benchmarks.tables.further import FURTHER
from hybrid import CompileError, Tensor, ir_builder, te, tir
from hybrid.dispatch import tuning
from hybrid.driver import pipeline
from hybrid.driver.tuning import Race
from hybrid.planning.cpu.planner import plan
from hybrid.planning.schedule import Choices
from hybrid.planning.targets import Machine
from tests.support.devices import on_gpu
from tests.support.stages import TINY, TINY_GPU, canonical, interpreted, run_planned, translated
from tests.support.stopwatch import Stopwatch

X = np.arange(6 * 200, dtype="float32").reshape(6, 200)
SERVER = Machine(vector_bytes=64, vector_registers=32, l1_bytes=48 << 10, l2_bytes=1 << 20, threads=2)
SCALED = """
def scaled(x, by):
    y = output_tensor(x.shape, x.dtype)
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            y[i, j] = x[i, j] * by
    return y
"""


def as_tensor_expression(x, by):
    return te.compute(x.shape, lambda i, j: x[i, j] * by)


def with_builder(ins, outs):
    ib = ir_builder.create()
    x, y = ib.buffer_ptr(ins[0]), ib.buffer_ptr(outs[0])
    with ib.for_range(0, 1200) as i:
        y[i] = x[i] * 3
    return ib.get()


def as_extern(x, by):
    return te.extern(x.shape, [x], with_builder, dtype=x.dtype)


def with_a_call(x):
    return te.extern(x.shape, [x], lambda ins, outs: tir.call_packed("tests.tune.copy", *ins, *outs), dtype=x.dtype)


@pytest.fixture
def stopwatch(monkeypatch, tmp_path):
    """Each test has its own cache, in which nothing has been tuned."""
    monkeypatch.setenv("HYBRID_CACHE_DIR", str(tmp_path / "cache"))

    def start(*costs, **settings):
        monkeypatch.setattr(tuning, "perf_counter", clock := Stopwatch(monkeypatch, *costs, **settings))
        return clock

    return start


def steps_of(kernel, *args):
    return kernel.compile(*args)._build.steps


@pytest.mark.parametrize("function", [SCALED, as_tensor_expression, as_extern], ids=["script", "te", "builder"])
def test_the_winner_serves_the_next_call(stopwatch, capsys, function):
    kernel, clock = hybrid.kernel(function), stopwatch(2, 1)
    default = steps_of(kernel, X, 3)
    assert "Tuned" not in kernel.explain(X, 3)
    found = hybrid.tune(kernel, Tensor(X), by=3, budget=110)
    assert (found.speedup, found.best.seconds) == (2, 1) and clock.now <= 110
    assert default == found.trials[0].steps != found.best.steps == steps_of(kernel, X, 3)
    assert_array_equal(kernel(X, 3), X * 3)
    assert "Tuned" in kernel.explain(X, 3) and "Tuned" not in kernel.explain(X.astype("float64"), 3)
    *lines, verdict = capsys.readouterr().err.splitlines()
    assert len(lines) == len(found.trials) and lines[0].endswith("default: 2000 ms")
    assert "2.00x the default's speed" in verdict


def test_the_winner_serves_another_process_whatever_shapes_came_first(stopwatch, run_python):
    kernel = hybrid.kernel(SCALED)
    for rows in (2, 3, 4, 6):
        kernel(X[:rows], 3)
    stopwatch(2, 1)
    found = hybrid.tune(kernel, X, 3, budget=110, progress=False)
    program = f"""
        import numpy as np, hybrid
        kernel, x = hybrid.kernel({chr(10) * 5 + SCALED!r}), np.ones((6, 200), "float32")
        for rows in (2, 3, 4, 6):
            assert (kernel(x[:rows], 3) == 3).all()
        print(kernel.compile(x, 3)._build.answers)
    """
    assert run_python(program) == repr(found.best.machine.answers) != "()"


def test_tuning_again_keeps_or_drops_the_earlier_winner_by_measuring(stopwatch, capsys):
    kernel, now = hybrid.kernel(SCALED), [1]
    stopwatch(2, iter(lambda: now[0], None))
    first = hybrid.tune(kernel, X, 3, budget=110, progress=False)
    assert hybrid.tune(kernel, X, 3, budget=0.001, progress=False).best.steps == first.best.steps
    now[0] = 2.5
    assert hybrid.tune(kernel, X, 3, budget=0.001, progress=False).speedup == 1
    assert steps_of(kernel, X, 3) == first.trials[0].steps != first.best.steps
    assert capsys.readouterr() == ("", "")


def test_a_lucky_streak_does_not_win(stopwatch):
    kernel = hybrid.kernel(SCALED)
    stopwatch(2, chain(repeat(1, 8), repeat(2.1)))
    found = hybrid.tune(kernel, X, 3, budget=110, progress=False)
    assert found.best is found.trials[0] and "not clearly faster" in str(found.trials[1])
    assert steps_of(kernel, X, 3) == found.trials[0].steps


@pytest.mark.parametrize(("ratio", "least", "most"), [(1.05, 0, 0), (1, 0, 10), (0.8, 990, 1000)])
def test_noise_seldom_decides_a_final(ratio, least, most):
    rng = random.Random(0)
    races = (Race(tuple(ratio * rng.lognormvariate(0, 0.15) for _ in range(40))) for _ in range(1000))
    assert least <= sum(race.is_faster for race in races) <= most


def test_a_wrong_or_failing_candidate_is_dropped(stopwatch, monkeypatch):
    kernel, build, built = hybrid.kernel(SCALED), pipeline.build, []

    def failing(program, machine):
        built.append(machine)
        return 1 / 0 if len(built) == 3 else build(program, machine)

    monkeypatch.setattr(pipeline, "build", failing)
    stopwatch(2, 1, spoiled=1)
    found = hybrid.tune(kernel, X, 3, budget=80, progress=False)
    assert found.best is found.trials[0]
    assert "results differ" in found.trials[1].remark and "ZeroDivisionError" in found.trials[2].remark


def test_a_small_budget_tries_nothing_and_says_so(stopwatch, capsys):
    clock = stopwatch(2)
    found = hybrid.tune(hybrid.kernel(SCALED), X, 3, budget=10)
    assert len(found.trials) == 1 and clock.now <= 10 and not found.is_complete
    assert capsys.readouterr().err.endswith("kept the default; a larger budget would try more\n")


def test_arguments_are_left_alone(stopwatch):
    @hybrid.kernel
    def add_to(x, step):
        for i in range(len(x)):
            x[i] += step

    x, clock = np.arange(400, dtype="int32")[::-2], stopwatch(2, 1)
    hybrid.tune(add_to, x, np.int32(5), budget=110, progress=False)
    assert all(
        np.array_equal(each, np.arange(399, 0, -2)) for each in [x, *(arrays[0] for _, arrays in clock.launches)]
    )


@pytest.mark.emulated
def test_on_a_gpu_the_winner_serves_that_kind_of_card_alone(stopwatch, gpu, monkeypatch):
    kernel, wide = hybrid.kernel(SCALED), np.tile(X, (2, 4))
    x = on_gpu(wide[::-1, 1:])
    default = steps_of(kernel, x, 3)
    stopwatch(3, 1, 2, gpu=gpu, spoiled=1)
    found = hybrid.tune(kernel, x, 3, budget=80, progress=False)
    assert "results differ" in found.trials[1].remark and (found.speedup, found.best) == (1.5, found.trials[2])
    assert default == found.trials[0].steps != found.best.steps == steps_of(kernel, x, 3)
    assert "Tuned" in kernel.explain(x, 3) and "Tuned" not in kernel.explain(wide[::-1, 1:], 3)
    assert_array_equal(kernel(x, 3), wide[::-1, 1:] * 3)
    monkeypatch.setattr(gpu, "name", "another card")
    assert steps_of(hybrid.kernel(SCALED), x, 3) == default


def test_a_cache_that_cannot_be_written_is_reported(stopwatch, tmp_path):
    (tmp_path / "cache").write_text("not a folder")
    stopwatch(2, 1)
    with pytest.warns(RuntimeWarning, match="cache folder cannot be written"):
        hybrid.tune(hybrid.kernel(SCALED), X, 3, budget=110, progress=False)


def test_what_cannot_be_tuned_is_refused():
    kernel = hybrid.kernel(SCALED)
    with pytest.raises(CompileError, match="takes a kernel, not a function"):
        hybrid.tune(as_tensor_expression, X, 3)
    for budget in (0, -1, float("nan"), "5", None, True):
        with pytest.raises(CompileError, match="positive number of seconds"):
            hybrid.tune(kernel, X, 3, budget=budget)
    with pytest.raises(CompileError, match="wrong arguments for scaled"):
        hybrid.tune(kernel, X)
    with pytest.raises(CompileError, match="te tensors hold no data"):
        hybrid.tune(kernel, te.placeholder((6, 200)), 3)
    with pytest.raises(CompileError, match="calls Python functions"):
        hybrid.tune(hybrid.kernel(with_a_call), X)
    add_into = hybrid.kernel("def add_into(y, x):\n    for i in range(4):\n        y[i] += x[i]")
    with pytest.raises(CompileError, match="`y`, which is read-only"):
        hybrid.tune(add_into, np.frombuffer(bytes(16), "float32"), X[0])
    with pytest.raises(CompileError, match="`y`, which shares memory with `x`"):
        hybrid.tune(add_into, X[0], X[0, ::-1])


def test_choices_give_the_guess_unless_answered():
    def ask(choices):
        return choices.one_of("axis", {"i": 0, "j": 1}), choices.size("width", 16, most=32), choices.whether("threads")

    assert ask(unanswered := Choices()) == (0, 16, True)
    assert unanswered.rivals([]) == [("axis", "j"), ("width", 32), ("threads", "no"), ("width", 8), ("width", 4)]
    assert ask(Choices([("axis", "j"), ("width", 64), ("threads", "no")])) == (1, 32, False)
    assert ask(Choices([("axis", "gone")])) == (0, 16, True)


@pytest.mark.parametrize(
    ("row", "topics"),
    [
        ("matmul", ["register tile", "blocks of", "threads for"]),
        ("blur", ["fusion", "vector axis", "vector width"]),
        ("transpose", ["iterations of"]),
        ("column_sum", ["rows of"]),
    ],
)
def test_the_planner_follows_each_kind_of_answer(row, topics):
    work = (CORE | FURTHER)[row]
    program = canonical(work.kernel, *work.inputs())
    default = plan(program, SERVER)
    for topic in topics:
        changes = [change for change in default.choices.rivals(default.steps) if change[0].startswith(topic)]
        assert any(plan(program, replace(SERVER, answers=(each,))).steps != default.steps for each in changes), topic


@pytest.mark.parametrize("row", ["matmul", "conv_padded", "blur", "column_sum", "transpose", "cholesky"])
def test_any_answers_give_the_right_result(row):
    work, rng = (CORE | FURTHER)[row], random.Random(row)
    inputs = work.inputs(small=True)
    program, machine = translated(work.kernel, *inputs), TINY
    unscheduled = canonical(work.kernel, *inputs)
    for _ in range(3):
        schedule = plan(unscheduled, machine)
        changed = dict([*machine.answers, rng.choice(schedule.choices.rivals(schedule.steps))])
        machine = replace(machine, answers=tuple(changed.items()))
    assert work.error(run_planned(program, machine, *inputs)[0], inputs) < 1


@pytest.mark.parametrize("row", ["matmul", "softmax", "blur", "running_sum"])
def test_any_answers_give_the_right_result_on_a_gpu(row):
    work, rng = (CORE | FURTHER)[row], random.Random(row)
    inputs = work.inputs(small=True)
    program, plans = canonical(work.kernel, *inputs), set()
    default = pipeline.planned(program, TINY_GPU)
    for _ in range(3):
        answers = dict(rng.choices(default.choices.rivals(default.steps), k=3))
        schedule = pipeline.planned(program, replace(TINY_GPU, answers=tuple(answers.items())))
        assert work.error(interpreted(schedule.program, *inputs)[0], inputs) < 1
        plans.add(tuple(schedule.steps))
    assert plans - {tuple(default.steps)}
