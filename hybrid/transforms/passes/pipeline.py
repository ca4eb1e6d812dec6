"""The order of the passes. The IR is verified after each."""

from collections.abc import Callable, Sequence

from hybrid.ir.nodes import Program
from hybrid.ir.verifier import verify
from hybrid.transforms.passes import reductions
from hybrid.transforms.passes.aggregates import split_aggregates
from hybrid.transforms.passes.broadcasts import version_broadcasts
from hybrid.transforms.passes.butterflies import unfold_butterflies
from hybrid.transforms.passes.checks import bound_scalars, hoist_checks, remove_proved_checks
from hybrid.transforms.passes.jam import unroll_and_jam
from hybrid.transforms.passes.lengths import fix_lengths, trim_tensors
from hybrid.transforms.passes.maps import inline_index_maps
from hybrid.transforms.passes.precision import narrow_floats
from hybrid.transforms.passes.reductions import remember_best_scores, round_lone_products, widen_accumulators
from hybrid.transforms.passes.scalars import convert_ifs, inline_scalars
from hybrid.transforms.passes.simplify import remove_gradient_stops, simplify
from hybrid.transforms.passes.storage import forward_temporaries, privatise, remove_dead_fills
from hybrid.transforms.passes.summation.memory import compensate_sums, cut_shared_sums, restart_staged_sums
from hybrid.transforms.passes.summation.registers import add_in_parts
from hybrid.transforms.passes.unflatten import unflatten_loops

Pass = Callable[[Program], Program]

# Only a value that cannot fault is inlined, and only an inlined index can be proved: hence the two rounds.
_PROVE: tuple[Pass, ...] = (simplify, remove_proved_checks)
_INLINE: tuple[Pass, ...] = (privatise, convert_ifs, inline_scalars)
BEFORE_SCHEDULING: tuple[Pass, ...] = (
    remove_gradient_stops,
    *_PROVE,
    split_aggregates,
    *_INLINE,
    *_PROVE,
    *_INLINE,
    unfold_butterflies,
    bound_scalars,
    narrow_floats,
    simplify,
    fix_lengths,
    forward_temporaries,
    inline_index_maps,
    version_broadcasts,
    hoist_checks,
    inline_scalars,
    remember_best_scores,
    simplify,
    reductions.recognise_reductions,
    widen_accumulators,
    remove_dead_fills,
    privatise,
    trim_tensors,
    round_lone_products,
    unflatten_loops,
)
AFTER_SCHEDULING: tuple[Pass, ...] = (
    simplify,
    restart_staged_sums,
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
        before, program = program, step(program)
        if program != before:
            verify(program)
    return program
