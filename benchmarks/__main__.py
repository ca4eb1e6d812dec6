"""Time the workloads under hybrid and its peers, checking every result. Run nothing else meanwhile."""

import argparse
import sys
from pathlib import Path

from benchmarks import chart, report, roofline
from benchmarks.further import FURTHER
from benchmarks.peers import OURS, PEERS
from benchmarks.results import Results
from benchmarks.rounds import add_rounds_option, run_rounds
from benchmarks.tables.core import CORE

SETS = {"core": CORE, "further": FURTHER}
ROWS = CORE | FURTHER


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    listing = "; ".join(f"{name}, which is {' '.join(rows)}" for name, rows in SETS.items())
    parser.add_argument("rows", nargs="*", default=list(SETS), help=f"rows or sets; default: {listing}")
    parser.add_argument("--peers", default=",".join(PEERS), help="comma-separated; default: %(default)s")
    add_rounds_option(parser, default=3)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every measurement to this file")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the ratios in this SVG file")
    options = parser.parse_args(arguments)
    options.rows = list(dict.fromkeys(row for name in options.rows for row in SETS.get(name, [name])))
    options.peers = options.peers.split(",")
    for kind, names, known in [("row", options.rows, ROWS), ("peer", options.peers, PEERS)]:
        if unknown := [name for name in names if name not in known]:
            parser.error(f"unknown {kind} {unknown[0]!r}: choose from {', '.join(known)}")
    for file in filter(None, [options.json, options.chart]):
        if not file.parent.is_dir():
            parser.error(f"there is no folder {file.parent}")
    return options


def by_set(results: Results, rows: list[str]) -> dict[str, Results]:
    chosen = {name: [row for row in rows if row in members] for name, members in SETS.items()}
    return {f"{len(each)} {name} kernels": results.of(each) for name, each in chosen.items() if each}


def main(arguments: list[str]) -> int:
    options = parse(arguments)
    if absent := [name for name in options.peers if not PEERS[name].installed]:
        print(f"Not installed, so left out: {', '.join(absent)}.\n")
    peers = {name: PEERS[name] for name in options.peers if name not in absent}
    results = run_rounds("benchmarks.__main__:ROWS", options.rows, peers, options.rounds)
    if options.json:
        options.json.write_text(report.as_json(results) + "\n")
    for name, part in by_set(results, results.rows).items():
        print(report.paragraphs(f"### {name}", report.comparison(part)), end="\n\n", flush=True)
    if results.failed_rows:
        print(f"{OURS} gave no right answer on: {', '.join(results.failed_rows)}", file=sys.stderr)
        return 1
    if options.chart and (compared := by_set(results, list(filter(results.ratio, results.rows)))):
        caption = f"Peers: {', '.join(name for name in peers if name != OURS)}. {report.hardware()}."
        options.chart.write_text(chart.draw(compared, caption))
    if OURS in peers:
        found = roofline.measure_shares({row: ROWS[row] for row in results.rows}, options.rounds)
        print(report.paragraphs("### Shares of the machine's limits", roofline.table(found)), end="\n\n")
    print(report.setting(list(peers), options.rounds))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
