"""Results as Markdown and as JSON."""

import json
import os
import platform
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

from benchmarks.measure import Measurement
from benchmarks.peers import OURS, PEERS, is_ours
from benchmarks.results import Results
from benchmarks.tables.core import HEADLINE


def markdown_table(header: Sequence[str], body: Sequence[Sequence[str]]) -> str:
    """A table padded to read well in a terminal too, with all columns but the first aligned right."""
    widths = [max(3, *map(len, column)) for column in zip(header, *body, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    lines = [[cells[0].ljust(widths[0]), *map(str.rjust, cells[1:], widths[1:])] for cells in (header, rule, *body)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def milliseconds(measurement: Measurement) -> str:
    return measurement.status if measurement.seconds is None else duration(measurement.seconds)


def duration(seconds: float) -> str:
    ms = seconds * 1e3
    return f"{ms:.{0 if ms >= 100 else 1 if ms >= 10 else 2 if ms >= 0.2 else 3}f}"


def ratio_text(ratio: float | None) -> str:
    return "n/a" if ratio is None else f"{ratio:.2f}x"


def failures(results: Results) -> str:
    return "\n".join(
        f"- {peer} on {row}{f' ({m.formulation})' if m.formulation else ''}: {m.status}, {m.detail}"
        for row in results.rows
        for peer in results.peers
        for m in results.outcomes(row, peer)
        if m.status != "ok"
    )


def comparison(results: Results) -> str:
    routes = {ours: ours.removeprefix(OURS) for ours in results.ours or [OURS]}
    body = [
        [
            row,
            *(milliseconds(results.cell(row, peer)) for peer in results.peers),
            results.best_peer(row) or "n/a",
            *(ratio_text(results.ratio(row, ours)) for ours in routes),
        ]
        for row in results.rows
    ]
    means = {f"all {len(results.rows)} rows" if len(results.rows) > 1 else results.rows[0]: results.rows}
    if set(HEADLINE) <= set(results.rows):
        means[", ".join(HEADLINE)] = list(HEADLINE)
    return paragraphs(
        f"Milliseconds per call, output allocation included. The ratio is the best peer's time over {OURS}'s.",
        markdown_table(["workload", *results.peers, "best peer", *(f"ratio{r}" for r in routes.values())], body),
        "\n".join(
            f"- Geometric mean of {name}{route and f', by{route}'}: {ratio_text(results.mean_ratio(rows, ours))}"
            for name, rows in means.items()
            for ours, route in routes.items()
        ),
        failures(results),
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


def versions(peers: Sequence[str]) -> dict[str, str]:
    found = {"Python": platform.python_version()}
    for package in [
        "hybrid-script",
        "numpy",
        "numba",
        "llvmlite",
        *(PEERS[peer].package for peer in peers if not is_ours(peer)),
    ]:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def setting(peers: Sequence[str], rounds: int) -> str:
    software = ", ".join(f"{package} {version}" for package, version in versions(peers).items())
    return (
        f"Each time is the median of its best round, out of {rounds}.\nHardware: {hardware()}.\nVersions: {software}."
    )


def as_json(results: Results) -> str:
    rows = {
        row: {
            "ratio": results.ratio(row),
            "best_peer": results.best_peer(row),
            "best": {peer: asdict(results.cell(row, peer)) for peer in results.peers},
            "rounds": {peer: [asdict(m) for m in results.measurements.get((row, peer), [])] for peer in results.peers},
        }
        for row in results.rows
    }
    summary = {"mean_ratio": results.mean_ratio(results.rows), "headline_ratio": results.mean_ratio(HEADLINE)}
    return json.dumps({"hardware": hardware(), "versions": versions(results.peers), **summary, "rows": rows}, indent=1)
