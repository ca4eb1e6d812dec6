"""What compiling a program makes. Loading one needs neither the planner nor the code generator."""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from hybrid.errors import Span
from hybrid.ir.generations import H100, Capability
from hybrid.ir.nodes import Program
from hybrid.planning.targets import Answers
from hybrid.runtime import interrupts

if TYPE_CHECKING:
    from hybrid.codegen.cpu import abi as cpu
    from hybrid.codegen.cuda import abi as cuda
    from hybrid.transforms.rewrites import Step


@dataclass(frozen=True)
class Plan:
    """What the builds for all targets have. It is plain data."""

    unscheduled: Program
    pickled_steps: bytes  # their classes bring in the rewrites and isl, which running has no use for
    scheduled: Program
    warnings: tuple[tuple[str, Span], ...]
    answers: Answers  # those of a tuner, that the planner followed

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        steps: tuple[Step, ...] = pickle.loads(self.pickled_steps)
        return steps


@dataclass(frozen=True)
class Build(Plan):
    """For the CPU. It holds no address."""

    module: cpu.Module
    code: bytes


@dataclass(frozen=True)
class DeviceBuild(Plan):
    """For a GPU, as source. Making it needs no CUDA library."""

    module: cuda.Module
    capability: Capability

    @property
    def ptx(self) -> str:
        from hybrid.runtime.cuda.toolchain import binary

        return "\n\n".join(binary(kernel, self.capability).ptx for kernel in self.module.kernels)


def generated(program: Program, general: bool = False, capability: Capability = H100) -> cuda.Module:
    """The kernels of a program in block form."""
    with interrupts.deferred():
        from hybrid.codegen.cuda.generate import generate  # slow to import, and a warm start has no need of it
    return generate(program, general, capability)


# Code planned for ten rows is poor for a million, so a program with run-time sizes is planned for a band of them.
_FIRST_BAND, _BAND_GROWTH = 32, 64


def typical_size(size: int) -> int:
    """The size to plan for, in the band that this one lies in."""
    limit = _FIRST_BAND
    while size >= limit:
        limit *= _BAND_GROWTH
    return max(limit // 4, _FIRST_BAND // 2)
