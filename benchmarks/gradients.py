"""Time the forward and backward passes together beside torch, torch.compile and jax.jit, and find their peak memory."""

import argparse
import pkgutil
import subprocess
import sys

from benchmarks import report
from benchmarks.memory import MIB, peak_bytes, reset_peak
from benchmarks.peers import OURS, Peer
from benchmarks.pullbacks import GRADIENTS
from benchmarks.results import Results
from benchmarks.rounds import ROOT, add_rounds_option, run_rounds
from hybrid.runtime import buffers

COLUMNS = {
    "torch": Peer("torch", "benchmarks.peers.torch_peer:EAGER_GRADIENTS"),
    "torch.compile": Peer("torch", "benchmarks.peers.torch_peer:COMPILED_GRADIENTS"),
    "jax.jit": Peer("jax", "benchmarks.peers.jax_peer:GRADIENTS"),
    OURS: Peer("hybrid", "benchmarks.peers.hybrid_peer:GRADIENTS"),
}


def print_peak(row: str, column: str, formulation: str) -> None:
    """The MiB that one call adds to a process which has its inputs and its compiled code."""
    adapter, workload = pkgutil.resolve_name(COLUMNS[column].adapter), GRADIENTS[row]
    function = adapter.formulations(row, workload)[formulation]
    arguments = [adapter.from_numpy(x) for x in workload.inputs()]
    function(*arguments)
    buffers.release_idle()  # or the call would reuse them unseen
    is_exact = reset_peak()
    before = peak_bytes()
    function(*arguments)
    print(f"{(peak_bytes() - before) / MIB:.0f}" if is_exact else "n/a")


def memory_table(results: Results) -> str:
    def peak(row: str, column: str) -> str:
        if (best := results.cell(row, column)).status != "ok":
            return best.status
        program = f"from benchmarks.gradients import print_peak; print_peak{row, column, best.formulation}"
        return subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split()[-1]

    def results_alone(row: str) -> str:
        return f"{sum(x.nbytes for x in GRADIENTS[row].inputs()) / MIB:.0f}"

    body = [[row, results_alone(row), *(peak(row, column) for column in COLUMNS)] for row in results.rows]
    return report.paragraphs(
        "Peak MiB beyond the inputs, for each one's fastest formulation. The results are the output and gradients.",
        report.markdown_table(["workload", "results", *COLUMNS], body),
    )


def formulations_table(results: Results) -> str:
    outcomes = {row: results.outcomes(row, OURS) for row in results.rows}
    names = list(dict.fromkeys(each.formulation for row in outcomes.values() for each in row))
    body = [
        [row, *(next((report.milliseconds(m) for m in found if m.formulation == name), "n/a") for name in names)]
        for row, found in outcomes.items()
    ]
    return report.paragraphs(f"{OURS}'s milliseconds, both ways.", report.markdown_table(["workload", *names], body))


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gradients", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="WORKLOAD", help=f"default: {', '.join(GRADIENTS)}")
    add_rounds_option(parser, default=3)
    options = parser.parse_args(arguments)
    if unknown := [row for row in options.rows if row not in GRADIENTS]:
        parser.error(f"there is no workload {unknown[0]}")

    results = run_rounds("benchmarks.pullbacks:GRADIENTS", options.rows or list(GRADIENTS), COLUMNS, options.rounds)
    tables = report.comparison(results), formulations_table(results), memory_table(results)
    print(report.paragraphs(*tables, report.setting(list(COLUMNS), options.rounds)))
    return 1 if results.failed_rows else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
