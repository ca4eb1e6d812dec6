"""`hybrid.tune`."""

import sys
import warnings
from numbers import Real
from time import perf_counter
from typing import Any

import numpy as np

from hybrid.dispatch.call import Call
from hybrid.dispatch.capacities import GrowingLauncher, planned_for
from hybrid.dispatch.completion import completing
from hybrid.dispatch.kernel import Kernel, bind, forget_code, is_symbolic
from hybrid.dispatch.launcher import Launcher
from hybrid.dispatch.operation import require_known_shapes
from hybrid.driver import cache, tuning
from hybrid.driver.tuning import Trial, Tuning
from hybrid.driver.tuning_samples import Sample
from hybrid.errors import CompileError
from hybrid.ir.traversal import calls_out
from hybrid.runtime.foreign import Watched


def tune(kernel: Kernel, /, *args: Any, budget: float = 20, progress: bool = True, **kwargs: Any) -> Tuning:
    """Times other schedules of a kernel on copies of these arguments, for about `budget` seconds at most.

    If one gives the default's results and is clearly faster, this process and later ones use it for these shapes and
    dtypes, on this kind of device. Each schedule's time goes to stderr, unless `progress` is false.
    """
    start = perf_counter()
    _check(kernel, budget)
    if is_symbolic(call := bind(kernel, args, kwargs)):
        raise CompileError("te tensors hold no data to time a kernel on", remedy="Tune it on arrays.")
    try:
        leaves, launcher = completing(call, _launched)
    except Watched:
        problem = "a framework is recording what is done with an argument, so it cannot be timed on"
        raise CompileError(problem, remedy="Tune on plain arrays of the same shapes and dtypes.") from None
    name, span = launcher.translation.program.name, launcher.translation.program.span
    if calls_out(launcher.translation.program.body):
        problem = f"{name} calls Python functions, whose effects would be repeated by timing it"
        raise CompileError(problem, span, "Tune a kernel without external calls.")
    require_known_shapes(launcher.translation, "`tune`, which compares the results of schedules,")
    launcher.check_writes([leaves[position] for position in launcher.translation.input_positions])
    cache.keep_shapes(kernel.hybrid_source.tree, leaves)
    forget_code(kernel)  # which may serve a whole band of shapes
    launcher = completing(bind(kernel, args, kwargs), _launched)[1]
    translation, program = launcher.translation, launcher.translation.program
    if isinstance(launcher, GrowingLauncher):  # one run finds how much room is needed
        launcher.run([leaf.copy() if at in translation.written else leaf for at, leaf in enumerate(leaves)])
        program = planned_for(program, launcher.typical)

    def show(text: Trial | str) -> None:
        if progress:
            print(f"tuning {name}, {perf_counter() - start:4.1f} of {budget:g} s: {text}", file=sys.stderr, flush=True)

    inputs = [leaves[position] for position in translation.input_positions]
    numbers = [np.asarray(leaves[position]).item() for position in translation.scalar_positions]
    sample = Sample(inputs, [*numbers, *translation.constants], launcher.extents.sizes)
    device, deadline = launcher.device, start + budget
    earlier = cache.tuned_machine(program, device).answers
    found = tuning.tune(
        program, sample, device=device, deadline=deadline, earlier=earlier, report=show, clock=perf_counter
    )
    cache.keep_answers(program, device, found.best.machine.answers)
    forget_code(kernel)
    show(_verdict(found))
    if cache.tuned_machine(program, device) != found.best.machine:
        warnings.warn(f"{name} keeps its schedule, since the cache folder cannot be written", RuntimeWarning, 2)
    return found


def _launched(call: Call) -> tuple[list[Any], Launcher]:
    return (leaves := call.placed()), call.operation.launcher(leaves)


def _check(kernel: object, budget: object) -> None:
    if not isinstance(kernel, Kernel):
        remedy = "Pass what `hybrid.kernel` returns. A graph or a primitive cannot be tuned as a whole."
        raise CompileError(f"`tune` takes a kernel, not a {type(kernel).__name__}", remedy=remedy)
    if isinstance(budget, bool) or not isinstance(budget, Real) or not float(budget) > 0:
        raise CompileError(f"the budget is {budget!r}", remedy="Give a positive number of seconds.")


def _verdict(found: Tuning) -> str:
    is_default = found.best is found.trials[0]
    outcome = "kept the default" if is_default else f"{found.speedup:.2f}x the default's speed, with {found.best}"
    return outcome if found.is_complete else f"{outcome}; a larger budget would try more"
