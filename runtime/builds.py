"""What compiling a program makes. Loading one needs neither the planner nor the code generator."""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from hybrid.codegen.cpu.abi import Module
from hybrid.errors import Span
from hybrid.ir.nodes import Program
from hybrid.planning.targets import Answers

if TYPE_CHECKING:
    from hybrid.transforms.rewrites import Step


@dataclass(frozen=True)
class Plan:
    """What the builds for all targets have. It is plain data."""

    unscheduled: Program
    pickled_steps: bytes  # their classes bring in the rewrites and isl, which running has no use for
    scheduled: Program
    warnings: tuple[tuple[str, Span], ...]

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        steps: tuple[Step, ...] = pickle.loads(self.pickled_steps)
        return steps


@dataclass(frozen=True)
class Build(Plan):
    """For the CPU. It holds no address."""

    module: Module
    code: bytes
    answers: Answers = ()  # those of a tuner, that the planner followed
