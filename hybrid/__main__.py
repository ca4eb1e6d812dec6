"""`python -m hybrid`: what this installation has, whether it works, and its cache."""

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
from hybrid.errors import DeviceError, HybridError, printable
from hybrid.runtime import host, store, threads
from hybrid.runtime.cuda import device, toolchain

_NEEDED = ("numpy", "numba", "llvmlite", "islpy", "ml_dtypes")
_OPTIONAL = ("numba-cuda", "torch", "jax", "dask")
_VECTOR_FEATURES = re.compile(r"sse4\.2|avx.*|amx.*|fma|f16c|neon|sve.*|dotprod|i8mm|bf16|fullfp16")
_EXIT_CODES = (
    "The exit code is 0 on success, 1 if a setting is wrong, a check fails or a file cannot be removed, and 2 for bad "
    "usage."
)
_LEAST_SIZE = 8


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        options = vars(_parser().parse_args(arguments))
        status: int = options.pop("run")(**options)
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
    about = "check a dozen kernels against NumPy on each device, and time them"
    test = commands.add_parser("selftest", help=about, description=about)
    test.add_argument("devices", nargs="*", metavar="DEVICE", help="such as cpu or cuda:1; by default, all there are")
    test.add_argument(
        "--size", type=_size, metavar="N", help="of a square input's side; by default 1024, or 4096 on a GPU"
    )
    test.set_defaults(run=_selftest)
    about = "manage the compiled code on disk, in HYBRID_CACHE_DIR or else your cache folder"
    actions = commands.add_parser("cache", help=about, description=about).add_subparsers(
        title="actions", metavar="ACTION", required=True
    )
    about = "remove hybrid's own entries, and no other file; programs that are running carry on"
    actions.add_parser("clear", help=about, description=about).set_defaults(run=_clear)
    return parser


def _size(text: str) -> int:
    if not text.isdecimal() or int(text) < _LEAST_SIZE:
        raise argparse.ArgumentTypeError(f"must be a whole number, and at least {_LEAST_SIZE}")
    return int(text)


def _selftest(devices: Sequence[str], size: int | None) -> int:
    from hybrid import selftest  # it loads the compiler

    try:
        chosen = list(map(device.named, devices)) or [None, *_all_gpus()]
    except HybridError as error:
        print(f"python -m hybrid: error: {printable(error.problem)}", error.remedy, sep="\n", file=sys.stderr)
        return 1
    failures = 0
    for each in chosen:
        print(_gpu(each) if each else f"cpu: {host.target().cpu}, {host.allowed_cores()} cores")
        failures += selftest.run(each, size)
    if not devices and not any(chosen):
        try:
            device.find()
        except DeviceError as error:
            print(f"No GPU was tested: {printable(error.problem)}", error.remedy, sep="\n")
    print(f"{failures or 'None'} of {len(chosen) * len(selftest.CASES)} checks failed.")
    return 1 if failures else 0


def _info() -> int:
    """A part that fails is reported in its place, so that the rest can still go into a bug report."""
    status = 0
    parts = {
        "hybrid": _installation,
        "packages": _packages,
        "CPU": _cpu,
        "threads": _threads,
        "GPU": _gpus,
        "CUDA": _cuda,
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
    return list(map(_gpu, _all_gpus())) or f"none: {device.absence()}".split("\n")


def _all_gpus() -> list[device.Device]:
    found: list[device.Device] = []
    while not (found and device.is_simulated()) and not device.absence(len(found)):
        found.append(device.find(len(found)))
    return found


def _cuda() -> list[str]:
    try:
        return [str(toolchain.installed())]
    except DeviceError as error:
        return [f"none: {error.problem}"]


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
