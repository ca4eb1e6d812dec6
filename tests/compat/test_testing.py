"""`hybrid.testing`, and the tuner behind it. Time is simulated."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hybrid
from hybrid import CompileError, ShapeError, Tensor, library, te
from hybrid.driver import tuning
from hybrid.driver.tuning_samples import Sample
from hybrid.testing import compare_tensor, get_rtol_atol, mod_launch, op_build_test, random_gaussian
from tests.support.stages import translated
from tests.support.stopwatch import Stopwatch

X = random_gaussian((6, 200), seed=1).astype("float32")


def blank(shape, dtype="float32"):
    return np.full(shape, np.nan, dtype)


def scale(x, factor):
    return te.compute(x.shape, lambda *at: x(*at) * factor)


def test_a_launch_gives_copies_and_ignores_what_is_expected():
    module, out = op_build_test(scale, [X.shape], ["float32"], [3], False), blank(X.shape)
    assert module.entry_name == "scale"
    assert_array_equal(mod_launch(module, (Tensor(X), out), expect=X), X * 3)
    assert np.isnan(out).all()
    (given, result), stats = mod_launch(module, (X, out), outputs=(0, -1), tuning=True)
    assert_array_equal(given * 3, result)
    assert list(stats) == ["run_time"]
    with pytest.raises(ShapeError, match="2 arguments, but outputs"):
        mod_launch(module, (X, out), outputs=(2,))
    with pytest.raises(ShapeError, match="`input_1`, has dtype float64"):
        mod_launch(module, (X.astype("float64"), out))


def test_an_operator_may_take_a_list_and_return_attributes_and_a_schedule():
    def both(pair):
        total = te.compute(pair[0].shape, lambda i, j: pair[0][i, j] + pair[1][j])

        def schedule(s):
            s[total].split(total.op.axis[1], 50)

        return [total, scale(pair[1], 2)], {"enable_auto_inline": False}, schedule

    module = op_build_test(both, [[X.shape, X.shape[1:]]], ["float32"], kernel_name="both ways")
    total, doubled = mod_launch(module, (X, X[0], blank(X.shape), blank(200)), outputs=(-2, -1))
    assert_array_equal(total, X + X[0])
    assert_array_equal(doubled, X[0] * 2)
    assert "50 * j.outer" in module.get_source("ir")


def test_a_bad_operator_or_signature_is_refused():
    with pytest.raises(CompileError, match="returns NoneType"):
        op_build_test(lambda x: None, [(2,)], ["float32"])
    with pytest.raises(ShapeError, match="2 input shapes"):
        op_build_test(scale, [(2,), (2,)], ["float32"])


def test_comparisons_log_a_mismatch_and_never_raise(caplog):
    assert compare_tensor(X, X * (1 + 1e-6)) is True
    assert compare_tensor(Tensor(X[:1]), X[0]) and compare_tensor(X[0], X[:1])
    assert compare_tensor(blank(2), blank(2), equal_nan=True) and not caplog.records
    assert compare_tensor(blank(2), blank(2)) is False
    assert not compare_tensor(np.float16([1, 2]), np.float16([1, 2.002]))
    assert "1 of 2 values differ" in caplog.text and "at (1,)" in caplog.text
    assert not compare_tensor(np.ones(1), np.ones(3)) and not compare_tensor(X, X.T)
    assert "shape (6, 200), but (200, 6)" in caplog.text


def test_tolerances(monkeypatch):
    monkeypatch.delenv("RUNTIME_MODE", raising=False)
    assert get_rtol_atol("matmul", "float16") == (5e-3, 5e-3)
    assert get_rtol_atol("matmul", "float32", 0.1, 0.2) == (0.1, 0.2)
    monkeypatch.setenv("RUNTIME_MODE", "rpc_cloud")
    assert [get_rtol_atol("", dtype) for dtype in ("float16", "float32")] == [(1e-3, 1e-3), (1e-4, 1e-4)]


def test_gaussian_samples():
    samples = random_gaussian([200, 100], 1, 3, seed=0)
    assert (samples.shape, samples.dtype) == ((200, 100), np.float64)
    assert_allclose([samples.mean(), samples.std()], [1, 3], atol=0.1)
    assert_array_equal(samples, random_gaussian((200, 100), miu=1, sigma=3, seed=0))
    assert not np.array_equal(random_gaussian(5), random_gaussian(5))
    assert np.abs(random_gaussian(100, sigma=1, epsilon=0.5)).min() == 0.5


@pytest.mark.parametrize(("costs", "winner"), [((3, 1), 1), ((1, 3), 0), ((9,), 0)])
def test_the_tuned_module_runs_the_fastest_schedule(monkeypatch, costs, winner):
    clock = Stopwatch(monkeypatch, *costs)
    module = op_build_test(scale, [X.shape], ["float32"], [3], tuning=True, clock=clock)
    trials = module.tuning.trials
    assert [trial.steps for trial in trials] == clock.schedules and len(trials) > 1
    assert [trial.seconds for trial in trials[: len(costs)]] == list(costs)
    assert str(module.tuning).splitlines()[winner].endswith(f": {costs[winner] * 1000} ms, chosen")
    assert_array_equal(mod_launch(module, (X, blank(X.shape))), X * 3)
    assert clock.launches[-1][0] == winner


def test_a_schedule_with_other_results_never_wins(monkeypatch):
    clock = Stopwatch(monkeypatch, 3, 1, spoiled=1)
    found = op_build_test(scale, [X.shape], ["float32"], [3], tuning=True, clock=clock).tuning
    assert found.best is found.trials[0]
    assert "not timed, since its results differ" in str(found)


def test_indices_are_valid_and_spread_out_while_timing(monkeypatch):
    clock = Stopwatch(monkeypatch)
    op_build_test(library.gather, [(40, 9, 20), (30,)], ["float32", "int32"], [1], tuning=True, clock=clock)
    indices = clock.launches[-1][1][1]
    assert (indices.min(), indices.max()) == (0, 8)


def test_a_sample_replaces_random_data(monkeypatch):
    @hybrid.kernel
    def halvings(x):
        counts = output_tensor(x.shape, "int32")
        for i in range(len(x)):
            while x[i] >> counts[i] != 1:
                counts[i] += 1
        return counts

    with pytest.warns(RuntimeWarning, match="keeps its default schedule, since no random data"):
        op_build_test(halvings, [(3,)], ["int32"], tuning=True)
    args = np.int32([1, 5, 8]), np.zeros(3, "int32")
    module = op_build_test(halvings, [(3,)], ["int32"], tuning=True, sample=args, clock=Stopwatch(monkeypatch, 2))
    assert module.tuning.best.seconds == 2
    assert_array_equal(mod_launch(module, args), [0, 2, 3])


def test_every_run_of_a_program_that_writes_starts_from_the_sample(monkeypatch):
    def divide(x, by):
        for i in range(len(x)):
            x[i] //= by[i]

    x, by = np.arange(400, dtype="int32")[::-2], np.full(200, 3, "int32")
    program, clock = translated(divide, x, by), Stopwatch(monkeypatch)
    assert all(trial.seconds for trial in tuning.tune(program, Sample([x, by]), clock=clock).trials)
    assert all((arrays[0] == np.arange(399, 0, -2)).all() for _, arrays in clock.launches) and x[0] == 399
    assert tuning.tune(program, clock=clock).best.seconds == 9
    with pytest.raises(ZeroDivisionError):
        tuning.tune(program, Sample([x, by * 0]), clock=clock)
