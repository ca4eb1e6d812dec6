"""The peak memory of each column's fastest formulation, each in a process of its own."""

import pkgutil
import subprocess
import sys
from collections.abc import Mapping

from benchmarks import report
from benchmarks.memory import MIB, peak_bytes, reset_peak
from benchmarks.peers import Peer
from benchmarks.results import Results
from benchmarks.rounds import ROOT
from hybrid.runtime import buffers


def print_peak(suite: str, row: str, adapter_name: str, formulation: str) -> None:
    """The MiB of one call's results, and those that it adds to a process which has its inputs and compiled code."""
    adapter, workload = pkgutil.resolve_name(adapter_name), pkgutil.resolve_name(suite)[row]
    function = adapter.formulations(row, workload)[formulation]
    arguments = [adapter.from_numpy(x) for x in workload.inputs()]
    function(*arguments)
    buffers.release_idle()  # or the call would reuse them unseen
    is_exact = reset_peak()
    before = peak_bytes()
    results = function(*arguments)
    added = f"{(peak_bytes() - before) / MIB:.1f}" if is_exact else "n/a"
    print(f"{adapter.to_numpy(results).nbytes / MIB:.1f}", added)


def peak_table(suite: str, results: Results, columns: Mapping[str, Peer]) -> str:
    def line(row: str) -> list[str]:
        alone, peaks = "n/a", []
        for column, peer in columns.items():
            peak = "n/a" if (best := results.cell(row, column)).status == "missing" else best.status
            if best.status == "ok":
                program = f"from {__name__} import print_peak; print_peak{suite, row, peer.adapter, best.formulation}"
                alone, peak = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split()[-2:]
            peaks.append(peak)
        return [row, alone, *peaks]

    return report.paragraphs(
        "Peak MiB beyond the inputs, for each one's fastest formulation. The results are the output and gradients.",
        report.markdown_table(["workload", "results", *columns], list(map(line, results.rows))),
    )
