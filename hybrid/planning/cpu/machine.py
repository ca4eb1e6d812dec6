"""What the planner knows about the processor that it plans for."""

from dataclasses import dataclass, field

Answer = int | str
Answers = tuple[tuple[str, Answer], ...]  # to the questions of `schedule.choices`


@dataclass(frozen=True)
class Machine:
    answers: Answers = field(default=(), kw_only=True)  # what measuring one program here has shown to be best
    vector_bytes: int
    vector_registers: int
    l1_bytes: int  # each core's data caches
    l2_bytes: int
    threads: int
    launch_cycles: int = 12_000  # the least estimated work for which waking other threads pays
    l3_bytes: int = 16 << 20  # each core's share
    dot_terms: int = 1  # products of small integers that one instruction adds into a 32-bit lane
