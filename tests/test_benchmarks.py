"""The benchmark's harness and its tables. Nothing here depends on how long a call takes."""

import json
import os
from dataclasses import replace
from importlib import import_module
from xml.etree import ElementTree

import numpy as np
import pytest

import hybrid
from benchmarks import __main__ as command
from benchmarks import chart, limits, measures, probes, report
from benchmarks.adapters import ADAPTERS
from benchmarks.gpu_rounds import GpuRun
from benchmarks.libraries import to_numpy, to_torch
from benchmarks.measure import Measurement, Trial, measure, timed
from benchmarks.results import Results
from benchmarks.rounds import Run, worker_environment
from benchmarks.rows import Row
from benchmarks.tables import TABLES, gpu_rows
from benchmarks.tables.core import CORE

MATMUL = CORE["matmul"]


def refusing(x):
    raise NotImplementedError("no blur")


def called(name, function):
    return CORE[name].against(kernel=function, routes=["call"])


UNRELIABLE = {
    "stencil": called("stencil", lambda x: -CORE["stencil"].reference(x)),
    "softmax": called("softmax", lambda x: os._exit(3)),
    "blur": called("blur", refusing),
    "matmul": called("matmul", np.matmul),
}
ON_A_GPU = {
    "softmax": UNRELIABLE["softmax"],
    "stencil": called("stencil", lambda x: x[1:-1, 1:-1].copy()),
    "transpose": TABLES["gpu"].rows["transpose"],
}


def ok(seconds, formulation="f"):
    return Measurement(formulation, "ok", {"seconds": seconds})


def results_of(rows=None, /, **measurements):
    results = Results(dict.fromkeys(measurements, MATMUL) | (rows or {}), list(next(iter(measurements.values()))))
    for row, columns in measurements.items():
        for column, each in columns.items():
            results.add(row, column, each)
    return results


def trial_of(row, adapter, formulation):
    inputs = row.inputs(small=True)
    return Trial(row, ADAPTERS[adapter], formulation, inputs, row.expected(inputs))


def rows_of(*tables):
    rows = {name: row for table in tables for name, row in TABLES[table].rows.items()}
    return [pytest.param(row, id=name) for name, row in rows.items()]


@pytest.mark.parametrize("row", rows_of("core"))
def test_numpy_formulations_are_right(row):
    for function in row.numpy:
        timed(trial_of(row, "numpy", function))


@pytest.mark.parametrize(
    "row", rows_of("training", "fields", "planning", "weak_spots", "scratch", "signals", "sciences")
)
def test_kernels_agree_with_their_references_and_their_peers(row):
    """As plain Python, since compiling them all would take minutes. The benchmark checks the compiled code."""
    if row.torch:
        pytest.importorskip("torch")
    for function in row.torch:
        timed(trial_of(row, "torch", function))
    if not row.backward:
        inputs = row.inputs(small=True)

        @np.errstate(over="ignore")  # hashes wrap round
        def as_written(*arguments):
            return row.kernel(*(x if isinstance(x, int) else to_numpy(x) for x in arguments))

        result = row.around(as_written)(*(map(to_torch, inputs) if row.torch else inputs))
        assert not row.defect(result, row.expected(inputs))


@pytest.mark.parametrize("name", TABLES["spellings"].rows)
def test_product_spellings_match_their_references(name):
    row = TABLES["spellings"].rows[name]
    inputs = row.inputs(small=True)
    assert row.error(hybrid.kernel(row.kernel).interpret(*inputs), inputs) <= 1
    assert all(x.flags.c_contiguous for x in inputs) == (not name.startswith("view"))


def test_tables_name_only_rows_that_they_have():
    for table in TABLES.values():
        assert {*table.headline} <= table.rows.keys()
        assert {row.baseline for row in table.rows.values()} <= {None, *table.rows}


SPOILERS = {
    "one cell": lambda c: c + np.float32(0.1) * (c == c.max()),
    "nan": lambda c: np.where(c == c.max(), np.float32("nan"), c),
    "shape": lambda c: c[None],
    "dtype": lambda c: c.astype("float64"),
    "layout": np.asfortranarray,
}


@pytest.mark.parametrize("spoiled_call", [0, 1])
@pytest.mark.parametrize("spoiler", SPOILERS)
def test_a_wrong_result_is_caught(spoiler, spoiled_call):
    finishes = [np.asarray, np.asarray]
    finishes[spoiled_call] = SPOILERS[spoiler]
    measurement = measure("f", timed, trial_of(MATMUL, "numpy", lambda a, b: finishes.pop(0)(a @ b)))
    assert (measurement.status, measurement.value) == ("wrong", None)


@pytest.mark.parametrize("row", rows_of("gradients"))
def test_expected_gradients_match_differences_and_each_is_enforced(row):
    pytest.importorskip("torch")
    *inputs, dout = given = [x.astype("float64") for x in row.inputs(small=True)]
    steps = [1e-7 * np.random.default_rng(1).standard_normal(x.shape) for x in inputs]
    ahead, behind = (row.kernel.__wrapped__(*map(move, inputs, steps)) for move in (np.add, np.subtract))
    _, *others, last = row.expected(given)
    assert sum(map(np.vdot, [*others, last], steps)) == pytest.approx(np.vdot(ahead - behind, dout) / 2, rel=1e-5)
    assert row.error((ahead, *others, last), given) <= 1
    assert row.error((ahead, *others, last * 1.001), given) > 1
    assert row.error((ahead, *others), given) > 1


def test_a_row_that_works_in_place_is_checked_on_fresh_inputs():
    row = Row(None, [], [(3,)], reference=lambda x: 2 * x, in_place=True)
    assert measure("f", timed, trial_of(row, "numpy", lambda x: np.multiply(x, 2, out=x))).status == "ok"
    assert measure("f", timed, trial_of(row, "numpy", lambda x: np.multiply(x, 3, out=x))).status == "wrong"


def test_ratio_is_to_the_best_round_of_the_best_right_peer():
    wrong_once = [ok(1), Measurement("f", "wrong")]
    results = results_of(
        first={"numpy": [ok(9), ok(8, "g"), ok(10, "g")], "torch": wrong_once, "hybrid": [ok(2), ok(1)]},
        second={"numpy": [ok(3)], "torch": [ok(2), Measurement("g", "refused")], "hybrid": [ok(4)]},
    )
    assert [results.best_peer(row) for row in results.rows] == ["numpy", "torch"]
    assert [results.ratio(row) for row in results.rows] == [8, 0.5]
    assert results.mean_ratio(results.rows) == pytest.approx(2)
    assert results.failed_rows == []


@pytest.mark.parametrize("failure", [Measurement("f", "wrong"), Measurement("", "crashed")])
def test_our_failure_in_any_round_fails_the_run_and_voids_the_mean(failure, monkeypatch):
    results = results_of(
        matmul={"numpy": [ok(1)], "hybrid": [ok(1), failure]}, blur={"numpy": [ok(1)], "hybrid": [ok(1)]}
    )
    assert results.mean_ratio(results.rows) is None
    monkeypatch.setattr(Run, "time", lambda run: results)
    assert command.main(["matmul", "blur", "--small", "--peers", "numpy"]) == 1


def test_only_hopeless_formulations_of_peers_are_dropped():
    results = results_of(
        slow={"numpy": [ok(1), ok(3.1, "g")], "torch": [ok(2.9)], "numba": [ok(3.1)], "hybrid": [ok(100)]},
        fast={"numpy": [ok(100)], "hybrid": [ok(1)]},
    )
    assert [each for each in results.columns if results.needs_round("slow", each)] == ["numpy", "torch", "hybrid"]
    assert results.settled("slow", "numpy") == {"g"}
    assert results.needs_round("fast", "numpy")


def test_workers_report_every_kind_of_failure(tmp_path):
    results = Run(f"{__name__}:UNRELIABLE", UNRELIABLE, ["hybrid"], tmp_path, small=True).time()
    assert [results.cell(row, "hybrid").status for row in results.rows] == ["wrong", "crashed", "refused", "ok"]
    assert results.failed_rows == ["stencil", "softmax", "blur"]
    assert all(phrase in report.failures(results) for phrase in ["exit status 3", "NotImplementedError: no blur"])


def test_on_a_gpu_each_row_is_printed_as_it_ends_and_outlives_the_others_failures(gpu, tmp_path, capsys):
    results = GpuRun(f"{__name__}:ON_A_GPU", ON_A_GPU, ["copy", "hybrid"], tmp_path, small=True).time()
    assert [results.cell(row, "hybrid").status for row in ON_A_GPU] == ["crashed", "wrong", "ok"]
    assert results.best_peer("transpose") == "copy" and results.failed_rows == ["softmax", "stencil"]
    assert "- softmax: hybrid crashed exit status 3\n" in capsys.readouterr().out


def test_every_kernel_has_a_size_for_a_gpu():
    assert [name for name, row in gpu_rows().items() if row.shapes is None] == []


def test_columns_alternate_and_a_lone_one_alternates_its_rows_in_one_process(tmp_path, monkeypatch):
    def jobs(*columns):
        seen = []
        monkeypatch.setattr(Run, "probe", lambda _, __, ___, column, rows: seen.append((column, [r for r, _ in rows])))
        Run("", {"a": MATMUL, "b": MATMUL.against()}, columns, tmp_path, rounds=2, small=True).time()
        return seen

    assert jobs("numpy", "hybrid") == [("numpy", ["a"]), *[("hybrid", ["a", "b"])] * 2, ("numpy", ["a"])]
    assert jobs("hybrid") == [("hybrid", ["a", "b", "b", "a"])]


def test_worker_environment():
    environment = worker_environment({"OPENBLAS_CORETYPE": "Haswell", "OPENBLAS_L2_SIZE": "512", "HOME": "/home"})
    assert set(environment) == {"HOME", "MALLOC_MMAP_MAX_", "MALLOC_TRIM_THRESHOLD_"}


def test_reports_give_both_means():
    rows = {row: {"numpy": [ok(0.002)], "hybrid": [ok(0.001)]} for row in "abcde"}
    results = results_of(**rows, blur={"numpy": [ok(0.001)], "hybrid": [ok(0.032)]})
    text = report.comparison(results, headline=["a", "b"])
    assert "|blur|1.00|32.0|numpy|0.03x|\n" in text.replace(" ", "")
    assert "6 rows: 1.00x" in text
    assert "a, b: 2.00x" in text
    assert json.loads(report.as_json({"core": results}))["tables"]["core"]["mean_ratio"] == pytest.approx(1)


def test_both_passes_are_compared_with_the_peer_and_with_the_forward_pass():
    forward = {"torch": [ok(0.006)], "torch.compile": [], "hybrid": [ok(0.002)]}
    both = {"torch": [ok(0.009)], "torch.compile": [ok(0.004)], "hybrid": [ok(0.008)]}
    results = results_of({"both": replace(MATMUL, backward=True, baseline="splat")}, splat=forward, both=both)
    text = report.comparison(results)
    assert "|both|9.00|4.00|8.00|torch.compile|0.50x|4.00x|" in text.replace(" ", "")
    assert all(mean in text for mean in ["forward rows: 3.00x", "of both passes: 0.50x", "our forward pass: 4.00x"])


def test_each_of_our_routes_has_a_ratio_to_the_peers_alone():
    results = results_of(softmax={"torch": [ok(0.004)], "hybrid call": [ok(0.008)], "hybrid jit": [ok(0.001)]})
    text = report.comparison(results)
    assert "|softmax|4.00|8.00|1.00|torch|0.50x|4.00x|" in text.replace(" ", "")
    assert "by call: 0.50x" in text and not results.failed_rows
    results.add("softmax", "hybrid call", [Measurement("f", "wrong")])
    assert results.failed_rows == ["softmax"]


def test_tables_and_rows_can_be_mixed():
    def chosen(*words):
        return {table: list(rows) for table, rows in command.parse(list(words)).tables.items()}

    assert chosen("syrk", "core", "blur") == {"further": ["syrk"], "core": list(CORE)}
    assert chosen("conv_transpose", "sizes/256") == {"planning": ["conv_transpose"], "sizes": ["256"]}
    assert list(chosen()) == ["core", "further"]


@pytest.mark.parametrize(
    "words",
    [
        "matmull",
        "core/syrk",
        "--chart no/such.svg",
        "--peers numpy,cupy",
        "--rounds 0",
        "--measure weight",
        "gpu --measure memory",
    ],
)
def test_bad_arguments_are_refused(words):
    with pytest.raises(SystemExit, match="2"):
        command.main(words.split())


def test_a_row_is_held_to_its_longer_limit(monkeypatch):
    monkeypatch.setattr(limits, "float_rate", lambda: 100)
    monkeypatch.setattr(limits, "int8_rate", lambda: 400)
    monkeypatch.setattr(limits, "bandwidth", lambda footprint, copy: 8000 if copy else 16000)
    assert limits.least_seconds(800, True, read=32000, written=16000) == (2, 5)
    figures = probes.share_of_limit(trial_of(MATMUL, "numpy", np.matmul), rounds=1)
    assert (figures["limit"], figures["bound by"]) == (2 * 7 * 19 * 37 / 100, False)
    assert figures["MiB"] == 4 * (7 * 19 + 19 * 37 + 7 * 37)


WASTEFUL = {
    "sum": Row(
        lambda x: x + np.ones(2**22)[:3].astype("float32"), [], [(3,)], reference=lambda x: x + 1, routes=["call"]
    )
}


@pytest.mark.skipif(not os.path.exists("/proc/self/clear_refs"), reason="needs Linux")
def test_peak_memory_counts_what_a_call_frees_again(tmp_path):
    results, _ = measures.memory(Run(f"{__name__}:WASTEFUL", WASTEFUL, ["hybrid"], tmp_path, small=True))
    assert results.cell("sum", "hybrid").value == pytest.approx(2**25, rel=0.1)


@pytest.mark.parametrize("store", limits.STORES)
def test_the_copy_that_measures_bandwidth_copies_every_byte(store):
    source, destination = (limits.aligned_memory(4096) for _ in range(2))
    source[:] = np.arange(1024)
    limits.stream(4, store)(source.ctypes.data, destination.ctypes.data, 4096 // limits.LINE // 4, 2)
    assert np.array_equal(destination, np.arange(1024))


def test_the_chart_has_wins_and_losses_on_a_log_scale():
    ratios = {"a<b": 0.5, "fast": 4, "level": 2}
    results = results_of(**{row: {"numpy": [ok(ratio)], "hybrid": [ok(1)]} for row, ratio in ratios.items()})
    svg = ElementTree.fromstring(chart.draw({"Rows": results}, "here"))
    _, fast, level, slow = (bar.attrib for bar in svg.iterfind(".//{*}rect"))
    assert [bar["class"] for bar in (fast, level, slow)] == ["win", "win", "loss"]
    assert float(fast["width"]) == pytest.approx(2 * float(slow["width"]), abs=0.3)
    assert float(slow["x"]) + float(slow["width"]) == pytest.approx(float(level["x"]))
    assert {"a<b", "0.50", "Rows: geometric mean 1.59x"} <= set(svg.itertext())


def test_a_halide_pipeline_is_right_and_is_compiled_once(monkeypatch, tmp_path):
    pytest.importorskip("halide")
    peer = import_module("benchmarks.halide_peer")
    monkeypatch.setattr(peer.platformdirs, "user_cache_path", lambda *_, **__: tmp_path)
    for _ in range(2):
        timed(trial_of(CORE["blur"], "halide", ("blur", "Li2018")))
        monkeypatch.setattr(peer, "_compile", lambda *_: pytest.fail("compiled again"))
