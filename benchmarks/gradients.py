"""Time the forward and backward passes together beside torch, torch.compile and jax.jit, and find their peak memory."""

import argparse
import sys

from benchmarks import report
from benchmarks.peaks import peak_table
from benchmarks.peers import OURS, Peer
from benchmarks.pullbacks import GRADIENTS
from benchmarks.rounds import add_rounds_option, run_rounds

SUITE = "benchmarks.pullbacks:GRADIENTS"
COLUMNS = {
    "torch": Peer("torch", "benchmarks.peers.torch_peer:EAGER_GRADIENTS"),
    "torch.compile": Peer("torch", "benchmarks.peers.torch_peer:COMPILED_GRADIENTS"),
    "jax.jit": Peer("jax", "benchmarks.peers.jax_peer:GRADIENTS"),
    f"{OURS} vjp": Peer("hybrid", "benchmarks.peers.hybrid_peer:VJP"),
    f"{OURS} to_torch": Peer("torch", "benchmarks.peers.torch_peer:TO_TORCH"),
    f"{OURS} jit": Peer("hybrid", "benchmarks.peers.hybrid_peer:VJP_IN_A_GRAPH"),
}


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gradients", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="WORKLOAD", help=f"default: {', '.join(GRADIENTS)}")
    add_rounds_option(parser, default=3)
    options = parser.parse_args(arguments)
    if unknown := [row for row in options.rows if row not in GRADIENTS]:
        parser.error(f"there is no workload {unknown[0]}")

    results = run_rounds(SUITE, options.rows or list(GRADIENTS), COLUMNS, options.rounds)
    tables = report.comparison(results), peak_table(SUITE, results, COLUMNS)
    print(report.paragraphs(*tables, report.setting(list(COLUMNS), options.rounds)))
    return 1 if results.failed_rows else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
