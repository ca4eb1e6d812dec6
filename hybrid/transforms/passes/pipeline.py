"""The order of the passes. The IR is verified after each."""

from collections.abc import Callable, Sequence

from hybrid.ir.nodes import Program
from hybrid.ir.verifier import verify
from hybrid.transforms.passes.accumulators import widen_accumulators
from hybrid.transforms.passes.checks import remove_proved_checks
from hybrid.transforms.passes.corrections import fold_corrections
from hybrid.transforms.passes.forwarding import forward_temporaries
from hybrid.transforms.passes.hoisting import hoist_checks
from hybrid.transforms.passes.jam import unroll_and_jam
from hybrid.transforms.passes.precision import narrow_floats
from hybrid.transforms.passes.reductions import recognise_reductions, round_lone_products
from hybrid.transforms.passes.scalars import inline_scalars
from hybrid.transforms.passes.searches import remember_best_scores
from hybrid.transforms.passes.simplify import simplify
from hybrid.transforms.passes.storage import privatise, remove_dead_fills
from hybrid.transforms.passes.summation.gpu import cut_shared_sums
from hybrid.transforms.passes.summation.memory import compensate_sums, restart_held_sums
from hybrid.transforms.passes.summation.registers import add_in_parts

Pass = Callable[[Program], Program]

# Only a value that cannot fault is inlined, and only an inlined index can be proved: hence the two rounds.
_PROVE: tuple[Pass, ...] = (simplify, remove_proved_checks, privatise, fold_corrections, inline_scalars)
BEFORE_SCHEDULING: tuple[Pass, ...] = (
    *_PROVE,
    *_PROVE,
    narrow_floats,
    simplify,
    forward_temporaries,
    hoist_checks,
    inline_scalars,
    remember_best_scores,
    simplify,
    recognise_reductions,
    widen_accumulators,
    remove_dead_fills,
    privatise,
    round_lone_products,
)
AFTER_SCHEDULING: tuple[Pass, ...] = (
    simplify,
    restart_held_sums,
    cut_shared_sums,
    unroll_and_jam,
    simplify,
    add_in_parts,
    compensate_sums,
    simplify,
)


def run_passes(program: Program, passes: Sequence[Pass]) -> Program:
    verify(program)
    for step in passes:
        program = step(program)
        verify(program)
    return program
