"""The processor that this process runs on: its instruction set, its caches, and the cores that we may use."""

import math
import os
import subprocess
import sys
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from llvmlite import binding

from hybrid.planning.targets import Machine

_AVX2 = frozenset({"sse4.2", "avx", "avx2", "fma", "f16c"})
# For a CPU that is named without a list of features. Any other name is planned for as the plainest of its family.
_FEATURES_BY_NAME = {
    **dict.fromkeys(("haswell", "broadwell", "skylake", "x86-64-v3", "znver1", "znver2", "znver3"), _AVX2),
    **dict.fromkeys(("skylake-avx512", "x86-64-v4", "znver4", "znver5"), _AVX2 | {"avx512f"}),
}
_DOT_PRODUCTS = {
    **dict.fromkeys(("avx512vnni", "avxvnni", "i8mm"), ("dot_bytes",)),
    "avx2": ("dot_halves",),
    "avx512bf16": ("dot_bfloats",),
    "dotprod": ("dot_signed_bytes", "dot_unsigned_bytes"),
}


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    feature_flags: str  # as LLVM spells them: "+avx2,-avx512f"

    @cached_property
    def features(self) -> frozenset[str]:
        listed = frozenset(flag[1:] for flag in self.feature_flags.split(",") if flag.startswith("+"))
        baseline = {"neon"} if self.triple.startswith(("aarch64", "arm64")) else set()
        baseline |= {"dotprod"} if self.cpu.startswith("apple-m") and "-dotprod" not in self.feature_flags else set()
        return (listed or _FEATURES_BY_NAME.get(self.cpu, frozenset())) | baseline


@cache
def target() -> Target:
    """This processor, or the narrower one that numba's own settings name."""
    name, flags = os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")
    if flags is None:
        try:
            flags = "" if name else binding.get_host_cpu_features().flatten()
        except RuntimeError:
            flags = ""
    return Target(binding.get_process_triple(), name or binding.get_host_cpu_name(), flags)


@cache
def machine() -> Machine:
    """Planned for every core that we may use, so that a result does not depend on how many threads run it."""
    features = target().features
    width = 64 if "avx512f" in features else 32 if "avx" in features else 16
    registers = 32 if features & {"avx512f", "neon"} else 16
    l1, l2, l3 = _cache_bytes(1) or 32 << 10, _cache_bytes(2) or 512 << 10, _cache_bytes(3) or Machine.l3_bytes
    dots = {name for feature in features for name in _DOT_PRODUCTS.get(feature, ())}
    if not target().cpu.startswith("znver"):  # Intel's processors run it no faster than two multiply-adds
        dots.discard("dot_bfloats")
    return Machine(width, registers, l1, l2, max(2, allowed_cores()), l3_bytes=l3, dot_products=tuple(sorted(dots)))


def may_be_forked() -> bool:
    """Whether this process may be a copy of its parent. Linux has a flag for one that has run no program since."""
    try:
        return bool(int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6]) & 0x40)
    except OSError:
        return True


def allowed_cores() -> int:
    affinity = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(affinity, container_quota() or affinity)


def container_quota(groups: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")) -> int | None:
    """The tightest CPU limit on this process's control group and those above it, in whole cores."""
    limits = []
    for line in _read(groups).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for folder in (mount / controllers / each for each in (group, *group.parents)):
            words = _read(folder / "cpu.max").split()
            words = words or [_read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
            if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
                limits.append(math.ceil(int(words[0]) / int(words[1])))
    return min(limits, default=None)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _cache_bytes(level: int) -> int:
    """One core's share of its data cache at this level, or 0 if the system does not say."""
    if sys.platform == "darwin":
        sharers = _sysctl("cpusperl2") if level == 2 else 1
        return _sysctl("l1dcachesize" if level == 1 else "l2cachesize") // max(sharers, 1)
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        size = _read(folder / "size")
        if _read(folder / "level") == str(level) and _read(folder / "type") != "Instruction" and size[:-1].isdigit():
            sharers = int(_read(folder / "shared_cpu_map").replace(",", "") or "1", 16).bit_count()
            return (int(size[:-1]) << (20 if size.endswith("M") else 10)) // max(sharers, 1)
    return 0


def _sysctl(name: str) -> int:
    try:
        return int(subprocess.run(["sysctl", "-n", f"hw.perflevel0.{name}"], capture_output=True, check=True).stdout)
    except (OSError, ValueError, subprocess.CalledProcessError):
        return 0
