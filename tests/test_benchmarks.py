"""The benchmark harness's logic. Nothing here depends on how long a call takes."""

import json
import os
from dataclasses import replace
from functools import partial
from importlib import import_module
from xml.etree import ElementTree

import numpy as np
import pytest

import hybrid
from benchmarks import __main__ as command
from benchmarks import chart, limits, products, report, roofline
from benchmarks.measure import Measurement, measure
from benchmarks.peers import Adapter, Formulations, Peer, numpy_peer
from benchmarks.pullbacks import GRADIENTS, joined
from benchmarks.results import Results
from benchmarks.rounds import run_rounds, worker_environment
from benchmarks.tables.core import CORE, HEADLINE, Workload
from benchmarks.targets import sizes

SMALL = {row: replace(workload, shapes=workload.small) for row, workload in CORE.items()}


def unreliable(row: str, workload: Workload) -> Formulations:
    if row == "softmax":
        os._exit(3)
    if row == "blur":
        raise NotImplementedError("no blur")
    right = partial(workload.reference, np)
    return {"kernel": (lambda x: -right(x)) if row == "stencil" else right}


UNRELIABLE = Adapter(unreliable)


def ok(seconds: float, formulation: str = "f") -> Measurement:
    return Measurement(formulation, "ok", seconds)


def results_of(**rows: dict[str, list[Measurement]]) -> Results:
    results = Results(list(rows), list(next(iter(rows.values()))))
    for row, peers in rows.items():
        for peer, measurements in peers.items():
            results.add(row, peer, measurements)
    return results


@pytest.mark.parametrize("row", CORE)
def test_numpy_formulations_are_right(row: str) -> None:
    workload = CORE[row]
    inputs = workload.inputs(small=True)
    expected = workload.expected(inputs)
    for name, function in numpy_peer.ADAPTER.formulations(row, workload).items():
        measurement = measure(name, partial(function, *inputs), numpy_peer.ADAPTER, workload, expected, budget=0)
        assert measurement.status == "ok", measurement


@pytest.mark.parametrize("row", products.PRODUCTS)
def test_product_spellings_match_their_references(row: str, monkeypatch: pytest.MonkeyPatch) -> None:
    workload = products.PRODUCTS[row]
    monkeypatch.setitem(workload.kernel.__globals__, "output_tensor", np.zeros)
    inputs = workload.inputs(small=True)
    assert workload.error(workload.kernel(*inputs), inputs) <= 1
    assert all(x.flags.c_contiguous for x in inputs) == (not row.startswith("view"))


SPOILERS = {
    "one cell": lambda c: c + np.float32(0.1) * (c == c.max()),
    "nan": lambda c: np.where(c == c.max(), np.float32("nan"), c),
    "shape": lambda c: c[None],
    "dtype": lambda c: c.astype("float64"),
    "layout": np.asfortranarray,
}


@pytest.mark.parametrize("spoiled_call", [0, 1])
@pytest.mark.parametrize("spoiler", SPOILERS)
def test_a_wrong_result_is_caught(spoiler: str, spoiled_call: int) -> None:
    workload = CORE["matmul"]
    a, b = workload.inputs(small=True)
    returns = [a @ b, a @ b]
    returns[spoiled_call] = SPOILERS[spoiler](a @ b)
    measurement = measure("f", iter(returns).__next__, numpy_peer.ADAPTER, workload, workload.expected([a, b]), 0)
    assert (measurement.status, measurement.seconds) == ("wrong", None)


def test_ratio_is_to_the_best_round_of_the_best_right_peer() -> None:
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
def test_our_failure_in_any_round_fails_the_run_and_voids_the_mean(
    failure: Measurement, monkeypatch: pytest.MonkeyPatch
) -> None:
    results = results_of(
        matmul={"numpy": [ok(1)], "hybrid": [ok(1), failure]}, blur={"numpy": [ok(1)], "hybrid": [ok(1)]}
    )
    assert results.mean_ratio(results.rows) is None
    monkeypatch.setattr(command, "run_rounds", lambda *arguments: results)
    assert command.main(["matmul", "blur", "--peers", "numpy,hybrid"]) == 1


def test_only_hopeless_formulations_of_peers_are_dropped() -> None:
    results = results_of(
        slow={"numpy": [ok(1), ok(3.1, "g")], "torch": [ok(2.9)], "numba": [ok(3.1)], "hybrid": [ok(100)]},
        fast={"numpy": [ok(100)], "hybrid": [ok(1)]},
    )
    assert [peer for peer in results.peers if results.needs_round("slow", peer)] == ["numpy", "torch", "hybrid"]
    assert results.settled("slow", "numpy") == {"g"}
    assert results.needs_round("fast", "numpy")


def test_workers_report_every_kind_of_failure() -> None:
    peers = {"absent": Peer("no_such_package", ""), "hybrid": Peer("numpy", f"{__name__}:UNRELIABLE")}
    results = run_rounds(f"{__name__}:SMALL", ["stencil", "softmax", "blur", "matmul"], peers, rounds=1, budget=0)
    assert [results.cell(row, "hybrid").status for row in results.rows] == ["wrong", "crashed", "refused", "ok"]
    assert results.failed_rows == ["stencil", "softmax", "blur"]
    text = report.comparison(results)
    assert all(phrase in text for phrase in ["missing", "exit status 3", "NotImplementedError: no blur"])


def test_worker_environment() -> None:
    environment = worker_environment({"OPENBLAS_CORETYPE": "Haswell", "OPENBLAS_L2_SIZE": "512", "HOME": "/home"})
    assert set(environment) == {"HOME", "MALLOC_MMAP_MAX_", "MALLOC_TRIM_THRESHOLD_"}


def test_reports_give_both_means() -> None:
    rows = {row: {"numpy": [ok(0.002)], "hybrid": [ok(0.001)]} for row in HEADLINE}
    results = results_of(**rows, blur={"numpy": [ok(0.001)], "hybrid": [ok(0.032)]})
    text = report.comparison(results)
    assert "|blur|1.00|32.0|numpy|0.03x|" in text.replace(" ", "")
    assert "all 6 rows: 1.00x" in text
    assert f"{', '.join(HEADLINE)}: 2.00x" in text
    assert json.loads(report.as_json(results))["headline_ratio"] == pytest.approx(2)


def test_products_are_compared_with_the_textbook_one() -> None:
    results = results_of(**{"textbook": {"hybrid": [ok(0.01)]}, "order kji": {"hybrid": [ok(0.02)]}})
    text = products.table(results).replace(" ", "")
    assert "|textbook|10.0|215|1.00x|" in text
    assert "|orderkji|20.0|107|2.00x|" in text


def test_sizes_are_compared_with_blas() -> None:
    results = results_of(**{"1000x777x515": {"OpenBLAS": [ok(0.002)], "hybrid": [ok(0.004)]}})
    assert "|1000x777x515|2.00|4.00|200|0.50x|" in sizes.table(results).replace(" ", "")


def test_sets_and_rows_can_be_mixed() -> None:
    assert command.parse(["syrk", "core", "blur"]).rows == ["syrk", *CORE]
    assert command.parse([]).rows == list(command.ROWS)


def test_a_row_is_held_to_its_longer_limit(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(limits, "float_rate", lambda: 2**31 * 100)
    monkeypatch.setattr(limits, "int8_rate", lambda: 756e9)
    monkeypatch.setattr(limits, "bandwidth", lambda footprint, copy: 2**20 * (8000 if copy else 16000))
    rows = ["matmul", "int8_product", "bias_gelu"]
    found = roofline.measure_limits({row: command.ROWS[row] for row in rows}, rounds=1)
    text = roofline.table({row: (limit, 0.02) for row, limit in found.items()}).replace(" ", "")
    assert "|matmul|2,147|12.0|arithmetic|10.0|20.0|50%|" in text
    assert "|int8_product|756|2.7|arithmetic|1.00|20.0|5%|" in text
    assert "|bias_gelu|46|48.0|memory|5.00|20.0|25%|" in text
    assert roofline.OPERATIONS.keys() == command.ROWS.keys()


@pytest.mark.parametrize("store", limits.STORES)
def test_the_copy_that_measures_bandwidth_copies_every_byte(store: str) -> None:
    source, destination = (limits.aligned_memory(4096) for _ in range(2))
    source[:] = np.arange(1024)
    limits.stream(4, store)(source.ctypes.data, destination.ctypes.data, 4096 // limits.LINE // 4, 2)
    assert np.array_equal(destination, np.arange(1024))


def test_the_chart_has_wins_and_losses_on_a_log_scale() -> None:
    ratios = {"a<b": 0.5, "fast": 4, "level": 2}
    results = results_of(**{row: {"numpy": [ok(ratio)], "hybrid": [ok(1)]} for row, ratio in ratios.items()})
    svg = ElementTree.fromstring(chart.draw({"Rows": results}, "here"))
    _, fast, level, slow = (bar.attrib for bar in svg.iterfind(".//{*}rect"))
    assert [bar["class"] for bar in (fast, level, slow)] == ["win", "win", "loss"]
    assert float(fast["width"]) == pytest.approx(2 * float(slow["width"]), abs=0.3)
    assert float(slow["x"]) + float(slow["width"]) == pytest.approx(float(level["x"]))
    assert {"a<b", "0.50", "Rows: geometric mean 1.59x"} <= set(svg.itertext())


def test_a_halide_pipeline_is_right_and_is_compiled_once(monkeypatch: pytest.MonkeyPatch, tmp_path) -> None:
    pytest.importorskip("halide")
    peer = import_module("benchmarks.peers.halide_peer")
    monkeypatch.setattr(peer.platformdirs, "user_cache_path", lambda *_, **__: tmp_path)
    inputs = SMALL["blur"].inputs()
    for _ in range(2):
        call = peer.ADAPTER.formulations("blur", SMALL["blur"])["Li2018"]
        assert SMALL["blur"].error(call(*inputs), inputs) < 1
        monkeypatch.setattr(peer, "_compile", lambda *_: pytest.fail("compiled again"))


@pytest.mark.parametrize(
    "arguments", [["matmull"], ["--chart", "no/such.svg"], ["--peers", "numpy,cupy"], ["--rounds", "0"]]
)
def test_bad_arguments_are_refused(arguments: list[str]) -> None:
    with pytest.raises(SystemExit, match="2"):
        command.main(arguments)


@pytest.mark.parametrize("row", GRADIENTS)
def test_gradient_formulas_match_differences_and_are_enforced(row: str) -> None:
    workload, rng = replace(GRADIENTS[row], shapes=GRADIENTS[row].small), np.random.default_rng(1)
    *inputs, dout = given = [x.astype("float64") for x in workload.inputs()]
    steps = [1e-7 * rng.standard_normal(x.shape) for x in inputs]
    ahead, behind = (workload.reference(np, *map(move, inputs, steps)) for move in (np.add, np.subtract))
    *others, last = gradients = workload.pullback(*given)
    assert sum(map(np.vdot, gradients, steps)) == pytest.approx(np.vdot(ahead - behind, dout) / 2, rel=1e-5)
    assert workload.error(joined([ahead, *others, last]), given) <= 1
    assert workload.error(joined([ahead, *others, last * 1.001]), given) > 1


def test_each_of_our_routes_has_a_ratio_to_the_peers_alone() -> None:
    results = results_of(softmax={"torch": [ok(0.004)], "hybrid vjp": [ok(0.008)], "hybrid jit": [ok(0.001)]})
    text = report.comparison(results)
    assert "|softmax|4.00|8.00|1.00|torch|0.50x|4.00x|" in text.replace(" ", "")
    assert "softmax, by vjp: 0.50x" in text and not results.failed_rows
    results.add("softmax", "hybrid vjp", [Measurement("f", "wrong")])
    assert results.failed_rows == ["softmax"]


def test_training_rows_are_compared_with_the_peer_and_with_their_forward_pass() -> None:
    pytest.importorskip("torch")
    forward = {"torch": [ok(0.006)], "torch.compile": [], "hybrid": [ok(0.002)]}
    both = {"torch": [ok(0.009)], "torch.compile": [ok(0.004)], "hybrid": [ok(0.008)]}
    results = results_of(**{"splat": forward, "splat+backward": both})
    text = import_module("benchmarks.training").time_table(results, ["splat"]).replace(" ", "")
    assert "|splat|2.00|6.00|3.00x|8.00|4.00|0.50x|torch.compile|4.00x|" in text


@pytest.mark.parametrize(
    "name",
    "ctc rnnt causal flash_blocked linear_ce lstm deltanet route embedding splat "
    "graph_attention kalman sinkhorn chamfer asian_option spline_layer".split(),
)
def test_training_operators_agree_with_their_peers(name: str, monkeypatch: pytest.MonkeyPatch) -> None:
    """As plain Python, since compiling them all would take a minute. The benchmark checks the compiled gradients."""
    torch = pytest.importorskip("torch")
    rows = import_module("benchmarks.training_rows")
    forward, both = (replace(row, shapes=row.small) for row in map(rows.ROWS.get, (name, f"{name}+backward")))
    inputs = forward.inputs()

    def interpreted(*arguments):
        return hybrid.kernel(forward.kernel).interpret(*(x.numpy() if torch.is_tensor(x) else x for x in arguments))

    assert forward.error(rows.as_called(name, interpreted)(*map(rows.to_torch, inputs)), inputs) <= 1
    (peer,) = rows.EAGER.formulations(name, both).values()
    assert both.error(rows.to_numpy(peer(*map(rows.to_torch, both.inputs()))), both.inputs()) <= 1
