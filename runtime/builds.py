"""What compiling a program for the CPU makes. Loading one needs neither the planner nor the code generator."""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from hybrid.codegen.cpu.abi import Module
from hybrid.errors import Span
from hybrid.ir.nodes import Program
from hybrid.schedule.cpu.machine import Answers

if TYPE_CHECKING:
    from hybrid.schedule.rewrites import Step


@dataclass(frozen=True)
class Build:
    """It is plain data, and holds no address."""

    unscheduled: Program
    pickled_steps: bytes  # their classes bring in the rewrites and isl, which running has no use for
    scheduled: Program
    module: Module
    code: bytes
    warnings: tuple[tuple[str, Span], ...]
    answers: Answers = ()  # those of a tuner, that the planner followed

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        steps: tuple[Step, ...] = pickle.loads(self.pickled_steps)
        return steps
