"""Runs an operator's kernel on the IR interpreter, which takes a tenth of the time that compiling it does."""

from contextlib import contextmanager

import numpy as np

from hybrid import Tensor
from hybrid.dispatch.kernel import RECORDER, translation_for
from hybrid.ir.interpreter import interpret


@contextmanager
def interpreting():
    """Gives the list of the kernels that are called."""
    calls = []

    def run(kernel, args, kwargs, out):
        calls.append(kernel)
        translation, leaves = translation_for(kernel, args, kwargs)
        program, result = translation.program, translation.returns
        values = {var.name: leaves[at] for var, at in zip(program.scalars, translation.scalar_positions, strict=True)}
        outputs = interpret(program, [np.asarray(leaves[at]) for at in translation.input_positions], values)

        def value(each):
            return leaves[each.index] if each.kind == "argument" else Tensor(outputs[each.index])

        return tuple(map(value, result)) if isinstance(result, tuple) else value(result)

    token = RECORDER.set(run)
    try:
        yield calls
    finally:
        RECORDER.reset(token)


def interpreted(function, *args, **kwargs):
    """Calls a function that must make exactly one kernel call."""
    with interpreting() as calls:
        result = function(*args, **kwargs)
    assert len(calls) == 1
    return result
