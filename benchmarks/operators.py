"""Time ten operators from research code as PyTorch operators, beside the best formulation in PyTorch alone."""

import argparse
import sys

from benchmarks import report
from benchmarks.operator_rows import BACKWARD, ROWS
from benchmarks.peers import OURS, Peer
from benchmarks.rounds import add_rounds_option, run_rounds

COLUMNS = {
    "torch": Peer("torch", "benchmarks.operator_rows:EAGER"),
    "torch.compile": Peer("torch", "benchmarks.operator_rows:COMPILED"),
    OURS: Peer("hybrid", "benchmarks.operator_rows:HYBRID"),
}


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operators", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"such as lu or lu{BACKWARD}; default: all")
    add_rounds_option(parser, default=2)
    options = parser.parse_args(arguments)
    if unknown := [row for row in options.rows if row not in ROWS]:
        parser.error(f"there is no row {unknown[0]}")

    results = run_rounds("benchmarks.operator_rows:ROWS", options.rows or list(ROWS), COLUMNS, options.rounds)
    print(report.paragraphs(report.comparison(results), report.setting(list(COLUMNS), options.rounds)))
    return 1 if results.failed_rows else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
