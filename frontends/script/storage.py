"""Where local variables live, and their types.

A read has the union of the types of the assignments that reach it. Assignments and reads share a buffer only where a
value passes between them. Loops make this circular, so a function is translated again until nothing here changes.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace

from hybrid.frontends.script.integers import GROWN, HIGHEST, LOWEST
from hybrid.frontends.script.promotion import ScalarType, joined, union
from hybrid.frontends.script.unions import Form

Assignments = frozenset[int]
Home = tuple[int, Form]
Types = tuple[ScalarType, ...]

_FREE_ROUNDS = 8  # after which a union only grows, so that it is sure to settle


class Storage:
    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._types: dict[int, Types] = {}
        self._growths: Counter[Hashable] = Counter()
        self._not_scalars: set[int] = set()
        self._carried: dict[tuple[int, str], Assignments] = {}
        self._merged: dict[Home, Home] = {}
        self._homes: dict[int, dict[Form, Home]] = {}
        self._reads: dict[tuple[Assignments, Form], None] = {}
        self._earlier_reads: dict[tuple[Assignments, Form], None] = {}
        self.depths: dict[int, int] = {}  # for each assignment, as `Integers.depth_of` gave it
        self.tracked: set[Hashable] = set()  # variables that need a run-time record of whether they are assigned
        self.is_guessing = False  # whether this round has read a variable before seeing any assignment to it
        self._round, self._changed = 0, False

    def number(self, place: Hashable) -> int:
        """A name for an assignment, loop or call that is the same in every round."""
        return self._numbers.setdefault(place, len(self._numbers))

    def define(self, assignment: int, types: Types | None) -> list[Home]:
        """Records an assignment (of something other than a scalar, for None), and gives the homes that it fills."""
        if types is None:
            self._changed |= assignment not in self._not_scalars
            self._not_scalars.add(assignment)
            return []
        known = self._types.get(assignment, ())
        before = {each.kind: each for each in known}
        grown = [self._grown(assignment, before.get(each.kind, each), each) for each in types]
        self._types[assignment] = union([*grown, *(known if self._round >= _FREE_ROUNDS else ())])
        self._changed |= self._types[assignment] != known
        return self.homes(assignment)

    def _grown(self, assignment: int, old: ScalarType, new: ScalarType) -> ScalarType:
        """What is known of a value that changes for a second time is given up, as it may change in every round."""
        both = joined(old, new)
        self._growths[assignment, new.kind] += both != old
        if both == old or self._growths[assignment, new.kind] < 2:
            return replace(both, is_total=new.is_total)
        (low, high), (old_low, old_high) = both.interval, old.interval
        lowest = low if low == old_low else -GROWN if low >= -GROWN else LOWEST
        highest = high if high == old_high else GROWN if high <= GROWN else HIGHEST
        return replace(new, came_from=both.came_from, constants=None, bounds=both.bounds and (lowest, highest))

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

    def are_scalars(self, assignments: Assignments) -> bool:
        return self._not_scalars.isdisjoint(assignments)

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

    def settle(self) -> bool:
        """Ends a round. Gives whether it was made with the final types and homes."""
        settled = not self._changed and self._reads.keys() == self._earlier_reads.keys()
        self._earlier_reads, self._reads, self._merged, self._homes = self._reads, {}, {}, {}
        self._round, self._changed, self.is_guessing = self._round + 1, False, False
        for assignments, form in self._earlier_reads:
            homes = {self._find((assignment, form)) for assignment in assignments}
            self._merged |= dict.fromkeys(homes, min(homes, key=lambda home: home[0]))
        for assignments, form in self._earlier_reads:
            for assignment in assignments:
                self._homes.setdefault(assignment, {})[form] = self._find((assignment, form))
        return settled

    def _find(self, home: Home) -> Home:
        while self._merged.get(home, home) != home:
            home = self._merged[home]
        return home
