"""A program with the steps that made it, and the conveniences that planners build from the checked rewrites.

Where a planner can only estimate, it asks for a choice, and gets its own guess back unless a tuner knows better. Any
answer is safe, since the steps that follow from it check their own legality.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NoReturn, TypeVar

from hybrid.analysis.dependence import Dependence, carried
from hybrid.analysis.places import Path, Place, band, is_seldom_taken, loops_on, node_paths, statement_paths
from hybrid.errors import ScheduleError
from hybrid.ir.nodes import Allocate, Block, Buffer, Expr, For, LoopKind, Program, Stmt, Update, in_register
from hybrid.ir.rebuilding import Names
from hybrid.ir.traversal import allocated, blocks, find, loops_in, statements, touched, variables
from hybrid.planning.scratch import Budget
from hybrid.planning.targets import Answer, Answers, Gpu, Machine
from hybrid.transforms import rewrites
from hybrid.transforms.rewrites import By, Cut, Expand, Fission, Locate, Move, Pack, SetKind, Split, Stage, Step, Tail
from hybrid.transforms.rewrites.kinds import obstacle

T = TypeVar("T")
AnyTarget = TypeVar("AnyTarget", Machine, Gpu)

_MOST_RIVALS = 5
_CLEAR_GAIN = 1.3  # estimates are rough, and blind to the caches
_Cuts = Callable[[Stmt, Stmt], bool]  # whether to cut a loop between these neighbours
PlanNest = Callable[[str, bool], None]  # plans the named nest, and is told whether it may use threads


class Choices:
    """A question is a phrase, such as "vector width of j". It names a loop, and so is the same in the next plan."""

    def __init__(self, answers: Iterable[tuple[str, Answer]] = ()) -> None:
        self._answers = dict(answers)
        self._rivals: dict[str, Sequence[Answer]] = {}
        self._assumptions: dict[str, Sequence[Answer]] = {}

    def one_of(self, question: str, options: Mapping[str, T]) -> T:
        """The options have names, and come in the planner's order of preference."""
        answer = self._answers.get(question)
        chosen = answer if isinstance(answer, str) and answer in options else next(iter(options))
        self._rivals[question] = [name for name in options if name != chosen][:_MOST_RIVALS]
        return options[chosen]

    def whether(self, question: str, guess: bool = True) -> bool:
        return self.one_of(question, {"yes": True, "no": False} if guess else {"no": False, "yes": True})

    def size(self, question: str, guess: int, most: int) -> int:
        size = min(most, int(self._answers.get(question, guess)))
        self._rivals[question] = [each for each in _around(size) if each <= most]
        return size

    def block(self, inner: str, guess: int) -> int:
        """The factor of a split. Its rivals come from the steps, as planners take back many of their splits."""
        return int(self._answers.get(_block_question(inner), guess))

    def assumed(self, machine: AnyTarget) -> AnyTarget:
        """Planning for a slightly different processor moves many choices together, and in step with each other."""

        def assume(question: str, actual: int, *others: int) -> int:
            self._assumptions[question] = others
            return int(self._answers.get(question, actual))

        if isinstance(machine, Gpu):
            count, shared, threads = machine.multiprocessors, machine.shared_bytes, machine.block_threads
            return replace(
                machine,
                multiprocessors=assume("multiprocessors to plan for", count, 4 * count, max(1, count // 4)),
                shared_bytes=assume(
                    "bytes of shared memory", shared, shared // 2, machine.generation.block_shared_bytes
                ),
                block_threads=assume("threads in a usual block", threads, max(machine.warp, threads // 4)),
            )
        vector, l2, l3, threads = machine.vector_bytes, machine.l2_bytes, machine.l3_bytes, machine.threads
        return replace(
            machine,
            threads=assume("threads to plan for", threads, 4 * threads),
            l2_bytes=assume("bytes of L2 to plan for", l2, l2 // 2, l2 * 2),
            l3_bytes=assume("bytes of L3 to plan for", l3, l3 // 8, l3 * 8),
            vector_bytes=assume("bytes in a vector", vector, max(16, vector // 2), vector * 2),
            launch_cycles=assume("cycles that are worth threads", machine.launch_cycles, machine.launch_cycles // 8),
        )

    def rivals(self, steps: Sequence[Step]) -> list[tuple[str, Answer]]:
        """The other answers to what was asked on the way to these steps: each question's nearest first."""
        tiles = {(step.loop, step.width) for step in steps if isinstance(step, SetKind)}  # chosen as a whole
        splits = [(step.inner, step.factor) for step in steps if isinstance(step, Split)]
        asked = self._rivals | {
            _block_question(name): _around(n) for name, n in splits if isinstance(n, int) and (name, n) not in tiles
        }
        ranked = [
            (rank, question, answer)
            for question, answers in (asked | self._assumptions).items()
            for rank, answer in enumerate(answers)
        ]
        return [(question, answer) for _, question, answer in sorted(ranked, key=lambda each: each[0])]


def _block_question(inner: str) -> str:
    return f"iterations of {inner}"


def _around(size: int) -> list[int]:
    return [each for each in (size * 2, size // 2, size * 4, size // 4) if each]


def has_loops(stmt: Stmt) -> bool:
    return bool(loops_in((stmt,)))


def around_loops(before: Stmt, after: Stmt) -> bool:
    return has_loops(before) or has_loops(after)


class Schedule:
    def __init__(self, program: Program, answers: Answers = (), budget: Budget | None = None) -> None:
        self.program, self.choices, self.budget = program, Choices(answers), budget
        self.steps: list[Step] = []
        self._names = Names(program)
        self._indexed: Program | None = None
        self._loops: dict[str, tuple[For, Path]] = {}
        self._carried: dict[For, list[Dependence]] = {}

    def apply(self, step: Step) -> None:
        program = step.apply(self.program)
        if self.budget and step.restructures and not self.budget.allows(program):
            raise step.refusal("its temporaries would take too much memory")
        self.program = program
        self.steps.append(step)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """If a step in the block is refused, all of the block's steps are undone and the code after it runs."""
        program, count = self.program, len(self.steps)
        try:
            yield
        except ScheduleError as refusal:
            refusal.__traceback__ = None  # from Python 3.12 it is a cycle, which would keep the call's arrays alive
            self.program = program
            del self.steps[count:]

    @contextmanager
    def optional(self, question: str) -> Iterator[None]:
        """The block's steps, if it has any, are undone where a tuner has found that they do not pay."""
        program, count = self.program, len(self.steps)
        yield
        if len(self.steps) > count and not self.choices.whether(question):
            self.program = program
            del self.steps[count:]

    def cheapest(self, question: str, plans: Mapping[str, Callable[[], None]], cost: Callable[[], float]) -> None:
        """Tries each plan from the same start, and keeps one. A later plan must cost clearly less than an earlier."""
        program, count = self.program, len(self.steps)
        found: dict[str, tuple[Program, list[Step]]] = {}
        for name, plan in plans.items():
            with self.attempt():
                plan()
                found[name] = self.program, self.steps[count:]
            self.program, self.steps[count:] = program, []
        best, least = next(iter(found), None) or give_up("no plan fits"), math.inf
        for name in found if len(found) > 1 else ():
            self.program = found[name][0]
            if (cycles := cost()) < least:
                best, least = name, cycles / _CLEAR_GAIN
        self.program, self.steps[count:] = self.choices.one_of(question, {best: found[best]} | found)

    def tries(self, step: Step) -> bool:
        with self.attempt():
            self.apply(step)
            return True
        return False

    def fresh(self, wanted: str) -> str:
        taken = Names(self.program)
        while (name := self._names.fresh(wanted)) in taken:
            pass
        return name

    def find(self, name: str) -> tuple[For, Place]:
        if self._indexed is not self.program:
            paths = statement_paths(self.program.body)
            self._indexed, self._loops = self.program, {s.name: (s, path) for s, path in paths if isinstance(s, For)}
        if name not in self._loops:
            raise ScheduleError(f"there is no loop {name}")
        loop, path = self._loops[name]
        return loop, Place(self.program, path)

    def loop(self, name: str) -> For:
        return self.find(name)[0]

    def band(self, name: str) -> list[For]:
        return band(self.loop(name))

    def nests_in(self, name: str) -> list[For]:
        return outermost_loops(self.loop(name).body)

    def neighbours(self, name: str) -> tuple[Block, Block]:
        """The statements of a loop's block that come before it, and those that come after."""
        loop, body = self.loop(name), self.program.body
        everywhere = chain([body], (block for stmt in statements(body) for block in blocks(stmt)))
        return next((b[:at], b[at + 1 :]) for b in everywhere for at, stmt in enumerate(b) if stmt is loop)

    def holding(self, nests: Sequence[str], inner: str) -> str:
        """Which of the nests has this loop in it."""
        around = {loop.name for loop in loops_on(self.find(inner)[1].path)}
        return next(name for name in nests if name in around)

    def carried(self, loop: For) -> list[Dependence]:
        """Remembered for as long as the loop is unchanged. That is good enough to choose by: each step checks again."""
        if loop not in self._carried:
            self._carried[loop] = carried(self.find(loop.name)[1], loop)
        return self._carried[loop]

    def is_parallel(self, loop: For) -> bool:
        return not self.carried(loop) and obstacle(self.program, loop, LoopKind.PARALLEL, []) is None

    def is_ordered(self, loop: For) -> bool:
        """Whether its iterations share more than the results of reductions."""
        return any(dependence.reducer is None for dependence in self.carried(loop))

    def is_seldom_run(self, name: str) -> bool:
        return is_seldom_taken(self.find(name)[1].path)

    def leading_parallel(self, loops: Sequence[For]) -> list[For]:
        count = next((position for position, loop in enumerate(loops) if not self.is_parallel(loop)), len(loops))
        return list(loops[:count])

    def split(self, name: str, factor: int, outer: str = "block", inner: str = "in") -> tuple[str, str]:
        """`factor` is a guess, which a tuner may overrule."""
        outer, inner = self.fresh(f"{name}_{outer}"), self.fresh(f"{name}_{inner}")
        self.apply(Split(name, self.choices.block(inner, factor), outer, inner))
        return outer, inner

    def split_cyclically(self, name: str, ways: int, outer: str, inner: str) -> Split:
        """The inner loop has a constant length if it can, so that it can be unrolled."""
        step = Split(name, ways, self.fresh(outer), self.fresh(inner), By.CYCLE)
        if not self.tries(replace(step, tail=Tail.GUARD)):
            self.apply(step)
        return step

    def factor(self, name: str, buffer: Buffer, axis: int = 0) -> tuple[str, str]:
        """Gives each iteration of a reduction a partial result. Returns their tensor and the loop that sums them."""
        parts, axes = self.fresh(f"{buffer.name}_parts"), tuple(range(len(buffer.shape)))
        self.apply(Stage(name, buffer.name, parts, axes, each_iteration=True, partial=True))
        self.apply(Expand(name, parts, axis))
        self.apply(Fission(name, len(self.loop(name).body) - 1, combiner := self.fresh(f"{parts}_part")))
        return parts, combiner

    def pack(self, before: str, value: Expr, axes: Iterable[str], name: str) -> Pack:
        """The step that packs an expression: this very node if the loop has it, or else the first that equals it."""
        nodes = [node for node, _ in node_paths((self.loop(before),))]
        found = [at for at, node in enumerate(nodes) if node is value] or [nodes.index(value) if value in nodes else -1]
        return Pack(before, found[0], tuple(axes), self.fresh(name))

    def locate(self, name: str) -> list[str]:
        """A search becomes two reductions, which this gives."""
        self.apply(step := Locate(name, self.fresh(f"{name}_best"), self.fresh(f"{name}_where")))
        return [step.scoring, step.finding]

    def postpone(self, name: str, positions: Collection[int]) -> bool:
        """Tries to move the statements at these positions of a loop's block, which precede it, to just after it."""
        before, after = map(len, self.neighbours(name))
        order = sorted(range(before + 1 + after), key=lambda at: (at > before, at in positions))
        return not positions or self.tries(Move(name, tuple(order)))

    def cut(self, name: str, at: Expr, suffix: str = "rest") -> str:
        """Gives the loop over the iterations from `at` onwards."""
        step = Cut(name, at, self.fresh(f"{name}_{suffix}"))
        self.apply(step)
        return step.second

    def reorder(self, order: Sequence[str]) -> None:
        """Put loops that are perfectly nested, in some order, in this one."""
        now = [loop.name for loop in loops_in(self.program.body) if loop.name in order]
        first = next((position for position, name in enumerate(now) if name != order[position]), None)
        if first is not None:
            self.apply(rewrites.Reorder(now[first], tuple(order[first:])))

    def try_reorder(self, order: Sequence[str], otherwise: Sequence[str] = ()) -> list[str]:
        """Gives the order if the loops could take it, and else the other."""
        with self.attempt():
            self.reorder(order)
            return list(order)
        return list(otherwise)

    def mark(self, name: str, kind: LoopKind, width: int = 1) -> bool:
        return self.tries(SetKind(name, kind, width))

    def distribute(self, name: str, cuts_between: _Cuts = around_loops, innermost_axis: bool = False) -> list[str]:
        """Cut a loop between neighbouring statements, wherever that is wanted and legal. Gives the loops that result.

        A private buffer that crosses a cut gains an axis for the loop: its first, or else its last.
        """
        pieces = [name]
        work = [stmt for stmt in self.loop(name).body if not isinstance(stmt, Allocate)]
        for cut in reversed(range(1, len(work))):
            if cuts_between(work[cut - 1], work[cut]):
                with self.attempt():
                    at = self._position_after(name, cut)
                    body = self.loop(name).body
                    own = {stmt.buffer for stmt in body if isinstance(stmt, Allocate)}
                    for buffer in sorted(own & touched(body[:at]) & touched(body[at:]), key=lambda each: each.name):
                        self.apply(Expand(name, buffer.name, len(buffer.shape) if innermost_axis else 0))
                    second = self.fresh(name)
                    self.apply(Fission(name, self._position_after(name, cut), second))
                    pieces.insert(1, second)
        return pieces

    def distribute_nest(self, names: Sequence[str], cuts_between: _Cuts = around_loops) -> list[str]:
        """Each of the loops, from the inside out. Gives the nests that result."""
        return [self.distribute(name, cuts_between) for name in reversed(names)][-1]

    def perfect(self, names: Sequence[str]) -> list[str]:
        """Cut loops, given from the outside in, until each is the whole body of the one before. Gives their names."""
        names = list(names)
        for depth in reversed(range(len(names) - 1)):
            inner = names[depth + 1]
            if all(loop.name != names[depth] for loop in loops_on(self.find(inner)[1].path)):
                give_up(f"{inner} is not inside {names[depth]}")
            names[depth] = self.holding(self.distribute(names[depth], partial(borders, inner)), inner)
        return names

    def _position_after(self, name: str, count: int) -> int:
        body = self.loop(name).body
        return [position for position, stmt in enumerate(body) if not isinstance(stmt, Allocate)][count - 1] + 1

    def replace_scalars_in(self, block: Block) -> None:
        for loop in loops_in(block):
            self.replace_scalars(loop.name)

    def replace_scalars(self, name: str) -> None:
        """Keep each element that the loop accumulates into in a register, if it is the same element throughout."""
        loop = self.loop(name)
        moving, private = {inner.var for inner in loops_in((loop,))}, allocated(loop.body)
        updates = [update for update in find(loop, Update) if update.buffer not in private]
        for buffer, indices in {(update.buffer, update.indices): None for update in updates}:
            if not in_register(self.program, buffer) and not variables(indices) & moving:
                self.tries(Stage(name, buffer.name, self.fresh(f"{buffer.name}_scalar")))


def borders(name: str, *neighbours: Stmt) -> bool:
    return any(loop.name == name for loop in loops_in(neighbours))


def give_up(reason: str) -> NoReturn:
    """Ends the `attempt` that this is called in."""
    raise ScheduleError(reason)


def outermost_loops(block: Block) -> list[For]:
    inside = ([stmt] if isinstance(stmt, For) else outermost_loops(sum(blocks(stmt), ())) for stmt in block)
    return [loop for loops in inside for loop in loops]


def is_scheduled(stmt: Stmt) -> bool:
    """Whether the user chose the order of some of its loops."""
    return any(loop.fixed for loop in loops_in((stmt,)))
