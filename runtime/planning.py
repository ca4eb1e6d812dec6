"""The stages of a compilation that all targets share."""

import pickle
from collections.abc import Sequence

from hybrid.ir.nodes import Program
from hybrid.planning.hints import unsafe_hints
from hybrid.runtime.builds import Plan
from hybrid.transforms.passes.barriers.races import race_warnings
from hybrid.transforms.passes.barriers.split import split_at_barriers
from hybrid.transforms.passes.pipeline import BEFORE_SCHEDULING, run_passes
from hybrid.transforms.rewrites import Step


def prepared(program: Program) -> Program:
    """A frontend's program, as a planner takes it."""
    return run_passes(program, (split_at_barriers, *BEFORE_SCHEDULING))


def recorded(unscheduled: Program, steps: Sequence[Step], scheduled: Program) -> Plan:
    warnings = unsafe_hints(unscheduled) + race_warnings(unscheduled)
    return Plan(unscheduled, pickle.dumps(tuple(steps)), scheduled, warnings)
