"""What each round of a translation learns for the next: the variables' types, and how each has to be kept."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from enum import IntEnum, auto
from typing import Any

from hybrid.frontends.script.integers import GROWN, HIGHEST, LOWEST
from hybrid.frontends.script.promotion import ScalarType, joined, union
from hybrid.frontends.script.unions import Form

Assignments = frozenset[int]
Home = tuple[int, Form]
Types = tuple[ScalarType, ...]

_FREE_ROUNDS = 8  # after which a union only grows, so that it is sure to settle


class Way(IntEnum):
    """For what turns out not to be known while compiling. The cheaper ways are tried first."""

    BY_PARTS = auto()  # each item of a tuple is a variable
    COPIED = auto()  # see `carried`
    BY_REFERENCE = auto()  # see `references`
    PEELED = auto()  # the same, and a loop's first iteration works on the tensor that it comes in with
    GROWING = auto()  # see `lists`
    BRANCHING = auto()  # `x = a if c else b` is an `if` statement
    UNROLLED = auto()  # of a loop, or of all the long comprehensions
    BOXED = auto()  # see `unboxing`


class Restart(Exception):
    """Something has been given another `Way`, so the translation must start again."""


class Storage:
    """Where local variables live, and their types.

    A read has the union of the types of the assignments that reach it. Assignments and reads share a buffer only where
    a value passes between them. Loops make this circular, so a function is translated again until nothing here changes.
    """

    def __init__(self, before: "Storage | None" = None) -> None:
        self._numbers: dict[Hashable, int] = before._numbers if before else {}
        self.ways: dict[Hashable, Way] = before.ways if before else {}
        self.has_rolled = False  # whether a comprehension that could be unrolled is a loop
        self._learnt: dict[Hashable, Any] = {}
        self._learning: dict[Hashable, Any] = {}
        self._types: dict[int, Types] = {}
        self._growths: Counter[Hashable] = Counter()
        self.others: dict[int, int | str] = {}  # what is not a scalar: a tuple's length, or else a word for its kind
        self._carried: dict[tuple[int, str], Assignments] = {}
        self._merged: dict[Home, Home] = {}
        self._homes: dict[int, dict[Form, Home]] = {}
        self._reads: dict[tuple[Assignments, Form], None] = {}
        self._earlier_reads: dict[tuple[Assignments, Form], None] = {}
        self.depths: dict[int, int] = {}  # for each assignment, as `Integers.depth_of` gave it
        self.tracked: set[Hashable] = set()  # variables that need a run-time record of whether they are assigned
        self.complexes: set[int] = set()  # the assignments of a complex number
        self._parts: dict[Hashable, set[str]] = {}  # for a variable, those that hold its parts
        self.is_guessing = False  # whether this round has read a variable before seeing any assignment to it
        self._round, self._changed = 0, False

    def number(self, place: Hashable) -> int:
        """A name for an assignment, loop or call that is the same in every round."""
        return self._numbers.setdefault(place, len(self._numbers))

    def define(self, assignment: int, types: Types) -> list[Home]:
        """Records an assignment of a scalar, and gives the homes that it fills."""
        self._changed |= self.others.pop(assignment, None) is not None
        known = self._types.get(assignment, ())
        before = {each.kind: each for each in known}
        grown = [self._grown(assignment, before.get(each.kind, each), each) for each in types]
        self._types[assignment] = union([*grown, *(known if self._round >= _FREE_ROUNDS else ())])
        self._changed |= self._types[assignment] != known
        return self.homes(assignment)

    def define_other(self, assignment: int, kind: int | str) -> None:
        self._changed |= self.others.get(assignment) != kind
        self.others[assignment] = kind

    def require(self, subject: Hashable, way: Way) -> None:
        """Starts again, unless it has this way already, or a more general one."""
        if self.ways.get(subject, 0) < way:
            self.ways[subject] = way
            raise Restart

    def learn(self, subject: Hashable, fact: Any) -> None:
        self._learning[subject] = fact

    def learnt(self, subject: Hashable, default: Any = None) -> Any:
        """As the last round ended."""
        return self._learnt.get(subject, default)

    def assume(self, subject: Hashable, fact: Any) -> None:
        """For the rest of this round, which is then not the last."""
        self._learnt[subject], self._changed = fact, True

    def latest(self, subject: Hashable) -> Any:
        return self._learning.get(subject)

    def _grown(self, assignment: int, old: ScalarType, new: ScalarType) -> ScalarType:
        """What is known of a value that changes for a second time is given up, as it may change in every round."""
        both = joined(old, new)
        self._growths[assignment, new.kind] += both != old
        if both == old or self._growths[assignment, new.kind] < 2:
            return replace(both, is_total=new.is_total)
        (low, high), (old_low, old_high) = both.interval, old.interval
        lowest = low if low == old_low else -GROWN if low >= -GROWN else LOWEST
        highest = high if high == old_high else GROWN if high <= GROWN else HIGHEST
        return replace(both, is_total=new.is_total, constants=None, bounds=both.bounds and (lowest, highest))

    def types_of(self, assignments: Assignments) -> Types:
        return union(each for assignment in assignments for each in self._types.get(assignment, ()))

    def homes(self, assignment: int) -> list[Home]:
        return list(self._homes.get(assignment, {}).values())

    def carried(self, loop: int, name: str) -> Assignments:
        """The assignments in a loop that its next iteration can see."""
        return self._carried.get((loop, name), frozenset())

    def carry(self, loop: int, name: str, assignments: Assignments) -> None:
        self._changed |= not assignments <= self.carried(loop, name)
        self._carried[loop, name] = assignments | self.carried(loop, name)

    def scalars_among(self, assignments: Assignments) -> Assignments:
        return frozenset(each for each in assignments if each not in self.others)

    def read(self, assignments: Assignments, form: Form) -> Home | None:
        """The home of a read. It has none until one of its assignments is seen."""
        if not assignments:
            self.is_guessing = True
            return None
        self._reads[assignments, form] = None
        return self._find((min(assignments), form))

    def track(self, variable: Hashable) -> None:
        self._changed |= variable not in self.tracked
        self.tracked.add(variable)

    def note_complex(self, assignment: int) -> None:
        self._changed |= assignment not in self.complexes
        self.complexes.add(assignment)

    def parts(self, variable: Hashable) -> set[str]:
        return self._parts.get(variable, set())

    def note_part(self, variable: Hashable, part: str) -> None:
        self._changed |= part not in self.parts(variable)
        self._parts.setdefault(variable, set()).add(part)

    def settle(self) -> bool:
        """Ends a round. Gives whether it was made with the final types and homes."""
        settled = not self._changed and self._reads.keys() == self._earlier_reads.keys()
        settled, self._learnt, self._learning = settled and self._learnt == self._learning, self._learning, {}
        self._earlier_reads, self._reads, self._merged, self._homes = self._reads, {}, {}, {}
        self._round, self._changed, self.is_guessing = self._round + 1, False, False
        for reaching, form in self._earlier_reads:
            homes = {self._find((assignment, form)) for assignment in reaching}
            self._merged |= dict.fromkeys(homes, min(homes, key=lambda home: home[0]))
        for reaching, form in self._earlier_reads:
            for assignment in reaching:
                self._homes.setdefault(assignment, {})[form] = self._find((assignment, form))
        return settled

    def _find(self, home: Home) -> Home:
        while self._merged.get(home, home) != home:
            home = self._merged[home]
        return home
