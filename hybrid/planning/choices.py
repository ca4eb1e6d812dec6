"""Where a planner asks about whatever it can only estimate. It gets its own guess back, unless a tuner knows better.

Any answer is safe, since the steps that follow from it check their own legality.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from hybrid.planning.targets import Answer, Machine
from hybrid.transforms.rewrites import SetKind, Split, Step

T = TypeVar("T")

_MOST_RIVALS = 5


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

    def assumed(self, machine: Machine) -> Machine:
        """Planning for a slightly different processor moves many choices together, and in step with each other."""

        def assume(question: str, actual: int, *others: int) -> int:
            self._assumptions[question] = others
            return int(self._answers.get(question, actual))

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
