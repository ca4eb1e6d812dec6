"""`python -m hybrid`: what this installation has, and its cache."""

import argparse
import os
import platform
import re
import sys
import textwrap
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import hybrid
from hybrid.errors import HybridError, printable
from hybrid.runtime import host, store, threads
from hybrid.runtime.cuda import device

_NEEDED = ("numpy", "numba", "llvmlite", "islpy", "ml_dtypes")
_OPTIONAL = ("numba-cuda", "torch", "jax", "dask")
_VECTOR_FEATURES = re.compile(r"sse4\.2|avx.*|amx.*|fma|f16c|neon|sve.*|dotprod|i8mm|bf16|fullfp16")
_EXIT_CODES = "The exit code is 0 on success, 1 if a setting is wrong or a file cannot be removed, and 2 for bad usage."


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        status: int = _parser().parse_args(arguments).run()
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would flush again as it exits
        return 0
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m hybrid", description=(hybrid.__doc__ or "").partition("\n")[0], epilog=_EXIT_CODES
    )
    parser.add_argument("--version", action="version", version=f"hybrid {_version('hybrid-script')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    about = "report the versions, the CPU, the threads, the GPUs and the cache"
    commands.add_parser("info", help=about, description=about).set_defaults(run=_info)
    about = "manage the compiled code on disk, in HYBRID_CACHE_DIR or else your cache folder"
    actions = commands.add_parser("cache", help=about, description=about).add_subparsers(
        title="actions", metavar="ACTION", required=True
    )
    about = "remove hybrid's own entries, and no other file; programs that are running carry on"
    actions.add_parser("clear", help=about, description=about).set_defaults(run=_clear)
    return parser


def _info() -> int:
    """A part that fails is reported in its place, so that the rest can still go into a bug report."""
    status = 0
    parts = {
        "hybrid": _installation,
        "packages": _packages,
        "CPU": _cpu,
        "threads": _threads,
        "GPU": _gpus,
        "cache": _cache,
    }
    for title, part in parts.items():
        try:
            lines = part()
        except (HybridError, OSError) as error:
            lines, status = f"error: {error}".split("\n"), 1
        for number, line in enumerate(lines):
            print(f"{'' if number else title:<10}{printable(line)}")
    return status


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _installation() -> list[str]:
    python = f"{platform.python_implementation()} {platform.python_version()}, on {platform.platform()}"
    return [f"{_version('hybrid-script')}, in {Path(hybrid.__file__).parent}", python]


def _packages() -> list[str]:
    return [", ".join(f"{name} {_version(name)}" for name in names) for names in (_NEEDED, _OPTIONAL)]


def _cpu() -> list[str]:
    target, machine = host.target(), host.machine()
    features = sorted(filter(_VECTOR_FEATURES.fullmatch, target.features))
    registers = f"{machine.vector_registers} vector registers of {8 * machine.vector_bytes} bits"
    caches = f"{machine.l1_bytes >> 10:,} KiB of L1 and {machine.l2_bytes >> 10:,} KiB of L2 cache for each core"
    return [f"{target.cpu}: {registers}, {caches}", *textwrap.wrap(" ".join(features), 100)]


def _threads() -> list[str]:
    return [f"{threads.get_num_threads()}; cores that this process may use: {host.allowed_cores()}"]


def _gpus() -> list[str]:
    if reason := device.absence():
        return f"none: {reason}".split("\n")
    found = [device.find()]
    while not device.is_simulated() and not device.absence(len(found)):
        found.append(device.find(len(found)))
    return list(map(_gpu, found))


def _gpu(gpu: device.Device) -> str:
    major, minor = gpu.capability
    return f"{gpu}: {gpu.name}, compute capability {major}.{minor}, {gpu.multiprocessors} multiprocessors"


def _cache() -> list[str]:
    sizes = store.sizes()
    return [str(store.folder()), f"{_entries(sizes)}; the limit is {store.MOST_BYTES >> 20} MiB"]


def _clear() -> int:
    try:
        removed, failures = store.clear()
    except OSError as error:
        removed, failures = [], [error]
    print(f"Removed {_entries(removed)} from {printable(str(store.folder()))}")
    for failure in failures:
        print(f"python -m hybrid: error: {printable(str(failure))}", file=sys.stderr)
    return 1 if failures else 0


def _entries(sizes: Sequence[int]) -> str:
    return f"{len(sizes):,} {'entry' if len(sizes) == 1 else 'entries'} ({sum(sizes) / 2**20:,.1f} MiB)"


if __name__ == "__main__":
    sys.exit(main())
