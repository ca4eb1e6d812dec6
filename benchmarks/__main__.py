"""Measure hybrid beside its peers, checking every result. Run nothing else meanwhile."""

import argparse
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path

from benchmarks import chart, library, report
from benchmarks.adapters import ADAPTERS
from benchmarks.gpu_rounds import GpuRun, has_torch
from benchmarks.measures import MEASURES, WITHOUT_ROWS, summary
from benchmarks.results import Results, is_ours
from benchmarks.rounds import Run, add_rounds_option
from benchmarks.rows import COPY, OURS, PEERS, Row
from benchmarks.tables import TABLES
from hybrid.runtime.cuda import device as devices


def listing() -> str:
    tables = {name: f"{table.caption}." for name, table in TABLES.items()}
    tables |= {name: summary(each) for name, each in WITHOUT_ROWS.items()}
    tables["library"] = "Each function of the array library. It comes first, and has options of its own."
    parts = {"tables": tables, "measures": {name: summary(each) for name, each in MEASURES.items()}}
    return report.paragraphs(
        *("\n".join([f"{title}:", *(f"  {k:16}{v}" for k, v in part.items())]) for title, part in parts.items())
    )


def rows_named(word: str) -> Iterator[tuple[str, str]]:
    """For TABLE, TABLE/ROW, or ROW in any table, each table and row."""
    table, _, row = word.partition("/") if word in TABLES or "/" in word else ("", "", word)
    for name in [table] if table in TABLES else [] if table else TABLES:
        yield from ((name, each) for each in TABLES[name].rows if row in ("", each))


def parse(arguments: list[str]) -> argparse.Namespace:
    def some_of(known: Collection[str]) -> Callable[[str], list[str]]:
        def names(text: str) -> list[str]:
            if unknown := set(text.split(",")) - set(known):
                raise argparse.ArgumentTypeError(f"there is no {unknown.pop()!r}: choose from {', '.join(known)}")
            return text.split(",")

        return names

    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, epilog=listing())
    parser.formatter_class, option = argparse.RawDescriptionHelpFormatter, parser.add_argument
    option(
        "words", nargs="*", default=["core", "further"], metavar="TABLE, ROW or TABLE/ROW", help="default: core further"
    )
    option("--measure", type=some_of(MEASURES), metavar="A,B", help="default: by table, and mostly times")
    option("--peers", type=some_of([*PEERS, OURS]), default=list(PEERS), metavar="A,B", help=f"of {', '.join(PEERS)}")
    add_rounds_option(parser, default=None)
    option("--small", action="store_true", help="use tiny inputs, to check the rows and their peers")
    option("--json", type=Path, metavar="FILE", help="also write every time to this file")
    option("--chart", type=Path, metavar="FILE", help="also draw the ratios in this SVG file")
    options = parser.parse_args(arguments)
    options.tables = {}
    for word in filterfalse(WITHOUT_ROWS.__contains__, options.words):
        if not (found := list(rows_named(word))):
            parser.error(f"there is no table or row {word!r}")
        for table, row in found if word in TABLES else found[:1]:
            options.tables.setdefault(table, {})[row] = TABLES[table].rows[row]
    if options.measure not in (None, ["times"]) and any(TABLES[table].on_gpu for table in options.tables):
        parser.error("only times are measured on a GPU")
    for file in filter(None, [options.json, options.chart]):
        if not file.parent.is_dir():
            parser.error(f"there is no folder {file.parent}")
    return options


def columns_of(rows: Collection[Row], peers: Collection[str]) -> list[str]:
    present = dict.fromkeys(column for row in rows for column in row.columns)
    chosen = [peer for peer in PEERS if peer in present and peer in peers]
    if absent := [peer for peer in chosen if not ADAPTERS[peer].installed]:
        print(f"Not installed, so left out: {', '.join(absent)}.\n")
    return [*(peer for peer in chosen if peer not in absent), *filter(is_ours, present)]


def gpu_columns(rows: Collection[Row], peers: Collection[str]) -> list[str]:
    if not has_torch():
        print("No PyTorch can use this GPU, so it is left out, with the rows that go through `to_torch`.\n")
    *theirs, ours = columns_of(rows, {"torch", "torch.compile"}.intersection(peers) if has_torch() else ())
    return [*theirs, *[COPY] * any(row.is_memory_bound for row in rows), ours]


def main(arguments: list[str]) -> int:
    if arguments[:1] == ["library"]:
        return library.main(arguments[1:])
    options, failed, times = parse(arguments), [], {}
    for word in filter(WITHOUT_ROWS.__contains__, options.words):
        print(WITHOUT_ROWS[word](options.rounds or 3), end="\n\n", flush=True)
    for name, rows in options.tables.items():
        table, small = TABLES[name], options.small or (TABLES[name].on_gpu and devices.is_simulated())
        if table.on_gpu and (reason := devices.absence()):
            print(f"{name} was not measured: {reason}.\n")
            continue
        columns = (gpu_columns if table.on_gpu else columns_of)(rows.values(), options.peers)
        print(f"### {name}: {table.caption}\n", flush=True)
        with tempfile.TemporaryDirectory(prefix="hybrid-benchmarks-") as folder:
            rounds, kind = options.rounds or table.rounds, GpuRun if table.on_gpu else Run
            run = kind(table.suite, rows, columns, Path(folder), rounds, small, table.environment, table.headline)
            for measure in options.measure or table.measures:
                results, text = MEASURES[measure](run)
                print(report.paragraphs(text, report.failures(results)), end="\n\n", flush=True)
                failed += results.failed_rows
        print(report.setting(columns, rounds, devices.find().name if table.on_gpu else ""), end="\n\n", flush=True)
        times |= {name: run.times} if run.times else {}
    write_files(options, times)
    if failed:
        print(f"{OURS} gave no right answer on: {', '.join(dict.fromkeys(failed))}", file=sys.stderr)
    return int(bool(failed))


def write_files(options: argparse.Namespace, times: dict[str, Results]) -> None:
    if options.json:
        options.json.write_text(report.as_json(times) + "\n")
    panels = {
        f"{len(rows)} {name} kernels": replace(results, rows=rows)
        for name, results in times.items()
        if (rows := {row: results.rows[row] for row in filter(results.ratio, results.rows)})
    }
    if options.chart and panels:
        peers = [peer for peer in PEERS if any(peer in results.columns for results in panels.values())]
        options.chart.write_text(chart.draw(panels, f"Peers: {', '.join(peers)}. {report.hardware()}."))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
