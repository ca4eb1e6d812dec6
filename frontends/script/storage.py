"""Where local variables live, and their types.

A read has the join of the types of the assignments that reach it. Assignments and reads share a buffer only where a
value passes between them. Loops make this circular, so a function is translated again until nothing here changes.
"""

from collections.abc import Hashable

from hybrid.frontends.script.promotion import ScalarType, join
from hybrid.ir.dtypes import BOOL, DType

Assignments = frozenset[int]
Home = tuple[int, DType]

_FREE_ROUNDS = 8  # after which types only widen, so that they are sure to settle


class Storage:
    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._types: dict[int, ScalarType] = {}
        self._not_scalars: set[int] = set()
        self._carried: dict[tuple[int, str], Assignments] = {}
        self._merged: dict[Home, Home] = {}
        self._homes: dict[int, dict[DType, Home]] = {}
        self._reads: dict[tuple[Assignments, DType], None] = {}
        self._earlier_reads: dict[tuple[Assignments, DType], None] = {}
        self.tracked: set[Hashable] = set()  # variables that need a run-time record of whether they are assigned
        self.is_guessing = False  # whether this round has read a variable before seeing any assignment to it
        self._round, self._changed = 0, False

    def number(self, place: Hashable) -> int:
        """A name for an assignment, loop or call that is the same in every round."""
        return self._numbers.setdefault(place, len(self._numbers))

    def define(self, assignment: int, type_: ScalarType | None) -> list[Home]:
        """Records an assignment (of something other than a scalar, for None), and gives the homes that it fills."""
        if type_ is None:
            self._changed |= assignment not in self._not_scalars
            self._not_scalars.add(assignment)
            return []
        known = self._types.get(assignment)
        self._types[assignment] = join(known, type_) if known and self._round >= _FREE_ROUNDS else type_
        self._changed |= self._types[assignment] != known
        return list(self._homes.get(assignment, {}).values())

    def carried(self, loop: int, name: str) -> Assignments:
        """The assignments in a loop that its next iteration can see."""
        return self._carried.get((loop, name), frozenset())

    def carry(self, loop: int, name: str, assignments: Assignments) -> None:
        self._changed |= not assignments <= self.carried(loop, name)
        self._carried[loop, name] = assignments | self.carried(loop, name)

    def are_scalars(self, assignments: Assignments) -> bool:
        return self._not_scalars.isdisjoint(assignments)

    def read(self, assignments: Assignments) -> tuple[ScalarType, Home | None]:
        """The type and home of a read. Until one of its assignments is seen, it has the least type and no home."""
        if not assignments:
            self.is_guessing = True
            return ScalarType(BOOL, weak=True), None
        type_ = join(*{self._types[assignment] for assignment in assignments})
        self._reads[assignments, type_.dtype] = None
        return type_, self._find((min(assignments), type_.dtype))

    def track(self, variable: Hashable) -> None:
        self._changed |= variable not in self.tracked
        self.tracked.add(variable)

    def settle(self) -> bool:
        """Ends a round. Gives whether it was made with the final types and homes."""
        settled = not self._changed and self._reads.keys() == self._earlier_reads.keys()
        self._earlier_reads, self._reads, self._merged, self._homes = self._reads, {}, {}, {}
        self._round, self._changed, self.is_guessing = self._round + 1, False, False
        for assignments, dtype in self._earlier_reads:
            homes = {self._find((assignment, dtype)) for assignment in assignments}
            self._merged |= dict.fromkeys(homes, min(homes, key=lambda home: home[0]))
        for assignments, dtype in self._earlier_reads:
            for assignment in assignments:
                self._homes.setdefault(assignment, {})[dtype] = self._find((assignment, dtype))
        return settled

    def _find(self, home: Home) -> Home:
        while self._merged.get(home, home) != home:
            home = self._merged[home]
        return home
