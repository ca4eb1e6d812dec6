"""Time operators that people train with beside PyTorch's own way, with their peak memory and their first calls."""

import argparse
import os
import statistics
import sys
import tempfile
from time import perf_counter

import torch

from benchmarks import report
from benchmarks.operator_rows import BACKWARD, both_passes
from benchmarks.peaks import peak_table
from benchmarks.peers import OURS, Peer
from benchmarks.results import Results
from benchmarks.rounds import add_rounds_option, in_new_process, run_rounds
from benchmarks.training_rows import FIELDS, HYBRID, OPERATORS, ROWS, TRAINING

SUITE = "benchmarks.training_rows:ROWS"
COLUMNS = {
    "torch": Peer("torch", "benchmarks.training_rows:EAGER"),
    "torch.compile": Peer("torch", "benchmarks.training_rows:COMPILED"),
    OURS: Peer("hybrid", "benchmarks.training_rows:HYBRID"),
}


def time_table(results: Results, names: list[str]) -> str:
    def beside_the_peer(row: str) -> list[str]:
        times = (report.milliseconds(results.cell(row, each)) for each in (OURS, results.best_peer(row) or "torch"))
        return [*times, report.ratio_text(results.ratio(row))]

    def growth(name: str) -> float | None:
        forward, both = (results.cell(row, OURS).seconds for row in (name, name + BACKWARD))
        return forward and both and both / forward

    header = ["workload", "forward", "peer", "ratio", "both passes", "peer", "ratio", "best peer", "both / forward"]
    both, growths = [name + BACKWARD for name in names], list(map(growth, names))
    body = [
        [name, *beside_the_peer(name), *beside_the_peer(row), results.best_peer(row) or "n/a", report.ratio_text(times)]
        for name, row, times in zip(names, both, growths, strict=True)
    ]
    means = {
        "the forward ratios": results.mean_ratio(names),
        "the ratios for both passes": results.mean_ratio(both),
        "both passes over our forward pass": None if None in growths else statistics.geometric_mean(growths),
    }
    return report.paragraphs(
        f"Milliseconds per call, through `to_torch`. A ratio is the best peer's time over {OURS}'s.",
        report.markdown_table(header, body),
        "\n".join(f"- Geometric mean of {name}: {report.ratio_text(mean)}" for name, mean in means.items()),
        report.failures(results),
    )


def first_calls(name: str, cache: str) -> list[float]:
    """The seconds of this process's first forward call, and then of its first call with the backward pass."""
    os.environ["HYBRID_CACHE_DIR"] = cache
    both_passes(torch.neg, [0], torch.ones(1), torch.ones(1))  # torch's own first gradient imports SymPy
    seconds = []
    for row in (name, name + BACKWARD):
        (function,) = HYBRID.formulations(row, ROWS[row]).values()
        arguments = list(map(HYBRID.from_numpy, ROWS[row].inputs()))
        start = perf_counter()
        function(*arguments)
        seconds.append(perf_counter() - start)
    return seconds


def first_call_table(names: list[str]) -> str:
    def line(name: str) -> list[str]:
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = (in_new_process(first_calls, name, cache) for _ in range(2))
        return [name, *(f"{seconds:.2f}" for pair in zip(cold, warm, strict=True) for seconds in pair)]

    header = ["workload", "forward, cold", "warm", "both passes, cold", "warm"]
    return report.paragraphs(
        "Seconds for the first forward call in a new process, and then the first with both passes, by cache state.",
        report.markdown_table(header, list(map(line, names))),
    )


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"default: {', '.join(OPERATORS)}")
    parser.add_argument("--times-only", action="store_true", help="leave out peak memory and first calls")
    add_rounds_option(parser, default=2)
    options = parser.parse_args(arguments)
    if unknown := [row for row in options.rows if row not in OPERATORS]:
        parser.error(f"there is no row {unknown[0]}")

    names = options.rows or list(OPERATORS)
    results = run_rounds(SUITE, [name + part for name in names for part in ("", BACKWARD)], COLUMNS, options.rounds)
    for table in (TRAINING, FIELDS):
        if shown := [name for name in names if name in table]:
            print(time_table(results, shown), end="\n\n", flush=True)
    if not (options.times_only or results.failed_rows):
        print(peak_table(SUITE, results.of([name + BACKWARD for name in names]), COLUMNS), end="\n\n", flush=True)
        print(first_call_table(names), end="\n\n")
    print(report.setting(list(COLUMNS), options.rounds))
    return 1 if results.failed_rows else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
