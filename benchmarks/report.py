"""Results as Markdown and as JSON."""

import json
import os
import platform
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

from benchmarks.adapters import ADAPTERS
from benchmarks.results import Results, geometric_mean
from benchmarks.rows import OURS, PEERS

Format = Callable[[float], str]


def markdown_table(header: Sequence[str], body: Sequence[Sequence[str]]) -> str:
    """A table padded to read well in a terminal too, with all columns but the first aligned right."""
    widths = [max(3, *map(len, column)) for column in zip(header, *body, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    lines = [[cells[0].ljust(widths[0]), *map(str.rjust, cells[1:], widths[1:])] for cells in (header, rule, *body)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def duration(seconds: float) -> str:
    ms = seconds * 1e3
    return f"{ms:.{0 if ms >= 100 else 1 if ms >= 10 else 2 if ms >= 0.2 else 3}f}"


def ratio_text(ratio: float | None) -> str:
    return "n/a" if ratio is None else f"{ratio:.2f}x"


def failures(results: Results) -> str:
    return "\n".join(
        f"- {column} on {row}{f' ({m.formulation.strip()})' if m.formulation else ''}: {m.status}, {m.detail}"
        for row in results.rows
        for column in results.columns
        for m in results.outcomes(row, column)
        if m.status != "ok"
    )


def line(results: Results, row: str) -> str:
    """One row's times, to print before the table is whole."""
    cells = {column: results.cell(row, column) for column in results.columns}
    said = {column: f"{duration(m.value)} ms" if m.value else f"{m.status} {m.detail}" for column, m in cells.items()}
    present = [f"{column} {said[column]}" for column in cells if cells[column].status != "n/a"]
    return f"- {row}: {'; '.join(present) or 'n/a'}"


def _by_row(results: Results, columns: Mapping[str, Callable[[str], str]]) -> str:
    """A table of the columns that have anything to say."""
    cells = {title: list(map(cell, results.rows)) for title, cell in columns.items()}
    cells = {title: column for title, column in cells.items() if set(column) - {"n/a"}}
    return markdown_table(["row", *cells], list(zip(results.rows, *cells.values(), strict=True)))


def side_by_side(results: Results, shown: Format, more: Mapping[str, Callable[[str], str]]) -> str:
    """Each column's first figure."""

    def cell(column: str) -> Callable[[str], str]:
        return lambda row: m.status if (m := results.cell(row, column)).value is None else shown(m.value)

    return _by_row(results, {**{column: cell(column) for column in results.columns}, **more})


def our_figures(results: Results, formats: Mapping[str, Format], compared: str = "") -> str:
    """All of our figures, and one of them beside that of each row's baseline."""

    def cell(figure: str) -> Callable[[str], str]:
        found = {row: results.cell(row, results.ours[0]).figures.get(figure) for row in results.rows}
        return lambda row: "n/a" if found[row] is None else formats[figure](found[row])

    growth = {f"{compared} over baseline": lambda row: ratio_text(results.growth(row, compared))}
    return _by_row(results, {figure: cell(figure) for figure in formats} | growth)


def comparison(results: Results, headline: Sequence[str] = ()) -> str:
    rows, is_brief = results.rows, all(row.repeats > 1 for row in results.rows.values())
    routes = {ours: ours.removeprefix(OURS) for ours in results.ours}
    more = {
        "best peer": lambda row: results.best_peer(row) or "n/a",
        **{f"ratio{r}": lambda row, ours=ours: ratio_text(results.ratio(row, ours)) for ours, r in routes.items()},
        "target": lambda row: ratio_text(rows[row].target),
        "time over baseline": lambda row: ratio_text(results.growth(row, "seconds")),
    }
    both = [name for name, row in rows.items() if row.backward]
    groups = {"forward rows" if both else "rows": [row for row in rows if row not in both], "rows of both passes": both}
    groups = {f"{len(group)} {name}": group for name, group in groups.items()}
    if headline and set(headline) <= set(rows):
        groups[", ".join(headline)] = headline
    means = {
        f"{name}{route and f', by{route}'}": results.mean_ratio(group, ours)
        for name, group in groups.items()
        for ours, route in routes.items()
    }
    means["both passes over our forward pass"] = geometric_mean([results.growth(row, "seconds") for row in both])
    return paragraphs(
        f"{'Micro' if is_brief else 'Milli'}seconds per call, output allocation included. "
        f"The ratio is the best peer's time over {OURS}'s.",
        side_by_side(results, lambda seconds: duration(seconds * (1000 if is_brief else 1)), more),
        "\n".join(f"- Geometric mean of {name}: {ratio_text(mean)}" for name, mean in means.items() if mean),
    )


def paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def hardware() -> str:
    cpu: dict[str, str] = {}
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            key, _, value = line.partition(":")
            cpu.setdefault(key.strip(), value.strip())
    name = cpu.get("model name") or platform.processor() or "unknown processor"
    if "cpu family" in cpu:
        name += f" (family {cpu['cpu family']}, model {cpu.get('model')})"
    flags = cpu.get("flags", cpu.get("Features", "")).split()
    vectors = [label for flag, label in [("avx512f", "AVX-512"), ("avx2", "AVX2"), ("asimd", "NEON")] if flag in flags]
    return ", ".join([name, *vectors[:1], f"{len(cores())} cores", f"{platform.system()} {platform.machine()}"])


def versions(columns: Sequence[str]) -> dict[str, str]:
    found = {"Python": platform.python_version()}
    peers = [ADAPTERS[column].package for column in columns if column in PEERS]
    for package in ["hybrid-script", "numpy", "numba", "llvmlite", *peers]:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def setting(columns: Sequence[str], rounds: int, gpu: str = "") -> str:
    software = ", ".join(f"{package} {version}" for package, version in versions(columns).items())
    times = f"Each time is the {'mean' if gpu else 'median'} of its best round, out of {rounds}."
    return f"{times}\nHardware: {gpu and f'{gpu}; '}{hardware()}.\nVersions: {software}."


def as_json(times: Mapping[str, Results]) -> str:
    def of_row(results: Results, row: str) -> dict[str, object]:
        return {
            "ratio": results.ratio(row),
            "best_peer": results.best_peer(row),
            "best": {each: asdict(results.cell(row, each)) for each in results.columns},
            "rounds": {each: list(map(asdict, results.measurements.get((row, each), []))) for each in results.columns},
        }

    tables = {
        name: {"mean_ratio": results.mean_ratio(results.rows), "rows": {r: of_row(results, r) for r in results.rows}}
        for name, results in times.items()
    }
    return json.dumps({"hardware": hardware(), "versions": versions(list(PEERS)), "tables": tables}, indent=1)
