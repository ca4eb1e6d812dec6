"""The programs of the benchmark's rows, at sizes that fill an H100. With HYBRID_ROWS=all, tests take every row."""

import os

import hybrid
from benchmarks.tables.gpu import EVERY, TARGETS
from hybrid.dispatch.completion import completing
from hybrid.dispatch.kernel import bind
from hybrid.transforms.autodiff.backward import backward, keeping

ROWS = EVERY | TARGETS


def names(*sample):
    return list(ROWS) if os.environ.get("HYBRID_ROWS") == "all" else sample


def programs_of(name):
    """The frontend's program. For a row with both passes, the forward pass that keeps residuals, and the backward."""
    row = ROWS[name]
    given = row.layouts()
    call = bind(hybrid.kernel(row.kernel), given[:-1] if row.backward else given)
    made = completing(call, lambda whole: whole.operation.translate(whole.leaves))
    if not row.backward:
        return [made.program]
    wanted = [each for each, at in zip(made.program.inputs, made.input_positions, strict=True) if at in row.wanted]
    kept = keeping(made.program, wanted)
    residuals = len(kept.outputs) - len(made.program.outputs)
    return [kept] * bool(residuals) + [backward(kept, wanted, made.program.outputs[:1], True, residuals).program]
