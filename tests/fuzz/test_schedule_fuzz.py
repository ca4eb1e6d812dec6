"""Random sequences of steps: each one is refused, or keeps the result that the unscheduled program is interpreted to.

Every rewrite has a test, whose cases try it hardest. HYBRID_FUZZ_CASES sets the number of cases, which the rewrites
share, and HYBRID_FUZZ_SEED draws different ones. With `-s`, a table says how often each was accepted and refused.
"""

import importlib
import inspect
import math
import os
import pkgutil
import random
from collections import Counter
from dataclasses import fields, replace
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import hybrid
from hybrid.analysis.places import loops_on, statement_paths
from hybrid.analysis.ranges import Ranges
from hybrid.errors import CompileError, ScheduleError
from hybrid.ir import linear
from hybrid.ir.nodes import For, Load, LoopKind
from hybrid.ir.printer import show
from hybrid.ir.traversal import find, loops_in
from hybrid.ir.verifier import verify
from hybrid.planning.cpu import planner as cpu
from hybrid.planning.gpu import planner as gpu
from hybrid.planning.schedule import Schedule, give_up
from hybrid.transforms.passes.pipeline import AFTER_SCHEDULING, run_passes
from hybrid.transforms.rewrites import Prefetch, SetKind, Step
from tests.fuzz.schedule_proposers import Site
from tests.support.schedule_programs import EVERY_FAMILY
from tests.support.scheduling import (
    by_compiler,
    by_interpreter,
    by_simulator,
    outcome,
    prepared,
    with_threads_backwards,
)
from tests.support.stages import TINY, TINY_GPU

CASES = int(os.environ.get("HYBRID_FUZZ_CASES", "58"))
SEED = int(os.environ.get("HYBRID_FUZZ_SEED", "0"))
PATIENCE = 40  # further cases in which a rewrite must be both accepted and refused
MOST_WORK = 3000  # statements that a rewritten program may run, unless the original ran nearly as many
PROPOSERS = {
    kind: proposer
    for table in sorted(Path(__file__).parent.glob("*_proposers.py"))
    for kind, proposer in import_module(f"tests.fuzz.{table.stem}").PROPOSERS.items()
}
ON_CPU = (Prefetch, "Lanes that share elements", "Lanes that load before they store")
STRUCTURAL = [kind for kind in PROPOSERS if kind not in (SetKind, *ON_CPU)]


def name_of(kind):
    return getattr(kind, "__name__", kind)


def work(program):
    """Roughly how many statements run."""
    typical, most, total = Ranges.typical(program), {}, 0
    for stmt, path in statement_paths(program.body):
        total += math.prod(most[loop.name] for loop in loops_on(path))
        if isinstance(stmt, For):
            trips = typical.within(*loops_on(path)).interval(linear.extent(stmt))[1]
            most[stmt.name] = max(trips, 0) if trips < 2**20 else 8  # the data decides
    return total


class Case:
    """One program, taken through steps that lead up to one rewrite, then that rewrite, other steps, and loop kinds."""

    def __init__(self, focus, draw, tally):
        self.focus, self.draw, self.tally = focus, draw, tally
        suits = PROPOSERS[focus].suits
        family = draw.choice(suits if suits and draw.random() < 0.8 else EVERY_FAMILY)
        for _ in range(2):  # a program that faults shows less, so it gets a second draw
            self.sample = sample = family(draw)
            program = prepared(sample.source, sample.arrays, sample.strict, symbolic=draw.random() < 0.25)
            self.expected = outcome(by_interpreter, program, sample.arrays)
            if self.expected is not None:
                break
        self.schedule, self.latest, self.forms = Schedule(program), None, {}
        self.on_gpu = focus not in ON_CPU and draw.random() < 0.35
        self.most_work = max(MOST_WORK, 2 * work(program))

    def run(self):
        if self.draw.random() < 0.2:
            self.vary_a_plan()
        else:
            self.improvise()
        self.check_kinds()

    def improvise(self):
        draw = self.draw
        for kind in draw.sample(STRUCTURAL, draw.choice([0, 0, 2, 5])):
            self.take_one(self.proposals(kind))
        self.try_the_focus()
        for kind in draw.sample(STRUCTURAL, draw.choice([0, 3, 6])):
            self.take_one(self.proposals(kind))
        if draw.random() < 0.4:
            # Kinds come last, so after them the rewrite must be refused wherever it could undo what one relies on.
            for kind in [SetKind] * draw.randint(1, 4) + [Prefetch, self.focus]:
                self.take_one(self.proposals(kind))

    def try_the_focus(self):
        """After the steps that make work for it. They are drawn again if they have not."""
        after = PROPOSERS[self.focus].after
        for _ in range(8 if after else 1):
            with self.schedule.attempt():
                for kind in after:
                    if self.draw.random() < 0.6:
                        any(map(self.accepts, self.proposals(kind)))
                if self.compare_several(self.proposals(self.focus, rounds=4)):
                    return
                give_up("it was never accepted")

    def vary_a_plan(self):
        """Planners reach programs that random steps never do. One of their steps is changed, or ours is slipped in."""
        program = self.schedule.program
        steps = (gpu.plan(program, TINY_GPU) if self.on_gpu else cpu.plan(program, TINY)).steps
        alike = [at for at, step in enumerate(steps) if type(step) is self.focus]
        first_kind = next((at for at, step in enumerate(steps) if isinstance(step, SetKind)), len(steps))
        at = self.draw.choice(alike or range(first_kind + 1))
        for step in steps[:at]:
            self.schedule.apply(step)
        self.check()
        self.compare_several(self.mutations(steps[at]) if alike else self.proposals(self.focus))
        for step in steps[at:]:
            self.accepts(step)
        self.check()

    def proposals(self, kind, rounds=1):
        """Most of the loops that only fill a tensor are passed over, since almost anything is legal there."""
        loops = loops_in(self.schedule.program.body)
        for _ in range(rounds):
            chosen = [loop for loop in loops if find(loop, Load) or self.draw.random() < 0.15]
            for loop in self.draw.sample(chosen, min(len(chosen), 8)):
                yield self.proposal(kind, loop)

    def proposal(self, kind, loop):
        step = PROPOSERS[kind].propose(Site(self.schedule, loop, self.draw, self.on_gpu, self.expected is None))
        self.forms[step] = kind
        return step

    def mutations(self, step):
        """The step with one field nudged, or taken from a proposal. Then the step itself."""
        loop = {loop.name: loop for loop in loops_in(self.schedule.program.body)}.get(step.loop)
        for field in fields(step)[1:] * 2 if loop else ():
            old, new = getattr(step, field.name), getattr(self.proposal(type(step), loop), field.name)
            nudged = type(old) is int and self.draw.random() < 0.5
            yield replace(step, **{field.name: old + self.draw.choice([-1, 1]) if nudged else new})
        yield step

    def accepts(self, step):
        """Applies the step, if it is legal, changes the program, and leaves it small enough to interpret."""
        before = self.schedule.program
        self.latest = step
        try:
            after = step.apply(before)
        except ScheduleError:
            self.tally[self.forms.get(step, type(step)), "refused"] += 1
            return False
        if after == before or work(after) > self.most_work:
            return False
        self.schedule.program = after
        self.schedule.steps.append(step)
        self.tally[self.forms.get(step, type(step)), "accepted"] += 1
        return True

    def take_one(self, steps):
        if any(map(self.accepts, steps)):
            self.check()

    def compare_several(self, steps, most=4):
        """Checks several steps from the same program, and goes on from the last. Tells if any was accepted."""
        schedule, checked = self.schedule, {}
        before = schedule.program
        for step in dict.fromkeys(steps):
            if len(checked) < most and self.accepts(step):
                self.check()
                checked[schedule.steps.pop()], schedule.program = schedule.program, before
        if checked:
            step, schedule.program = checked.popitem()
            schedule.steps.append(step)
        return schedule.program is not before

    def check(self):
        verify(self.schedule.program)
        self.compare(by_interpreter, with_threads_backwards(self.schedule.program))

    def check_kinds(self):
        """A kind means nothing to the interpreter, so the passes and code that carry it out must run."""
        program = self.schedule.program
        if any(loop.kind is not LoopKind.SERIAL for loop in loops_in(program.body)):
            self.compare(by_interpreter, run_passes(with_threads_backwards(program), AFTER_SCHEDULING))
            try:
                self.compare(by_simulator if self.on_gpu else by_compiler, program)
            except CompileError as error:
                if "private to a GPU" not in error.problem:  # a limit of the hardware, which its planner works around
                    raise

    def compare(self, run, program):
        np.testing.assert_equal(outcome(run, program, self.sample.arrays), self.expected)

    def __str__(self):
        steps = [*map(repr, self.schedule.steps), f"last tried: {self.latest!r}"]
        return "\n".join([self.sample.source, *steps, show(self.schedule.program)])


@pytest.fixture(scope="module")
def totals():
    yield (counts := Counter())
    print(f"\n{counts['cases']} cases\n{'':24}accepted  refused")
    for kind in PROPOSERS:
        print(f"{name_of(kind):24}{counts[kind, 'accepted']:8} {counts[kind, 'refused']:8}")


@pytest.mark.parametrize("kind", PROPOSERS, ids=name_of)
def test_a_rewrite_is_accepted_and_refused_and_keeps_the_result(kind, totals):
    share, tally = math.ceil(CASES / len(PROPOSERS)), Counter()
    for number in range(share + PATIENCE):
        if number >= share and tally[kind, "accepted"] and tally[kind, "refused"]:
            break
        case = Case(kind, random.Random(f"{SEED} {name_of(kind)} {number}"), tally)
        tally["cases"] += 1
        try:
            case.run()
        except Exception as error:
            error.add_note(f"case {number} of {name_of(kind)}\n{case}")
            raise
    totals.update(tally)
    assert tally[kind, "accepted"], "a proposer whose steps never change a program checks nothing"
    assert tally[kind, "refused"], "a proposer whose steps are all legal does not test the checks"


def test_every_rewrite_has_a_proposer():
    for module in pkgutil.walk_packages(hybrid.__path__, "hybrid."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)

    def descendants(kind):
        return {each for child in kind.__subclasses__() for each in (child, *descendants(child))}

    ours = {kind for kind in descendants(Step) if kind.__module__.startswith("hybrid.")}
    assert {kind for kind in ours if not inspect.isabstract(kind)} == {
        kind for kind in PROPOSERS if not isinstance(kind, str)
    }
