"""Where local variables live, and their types.

A read has the join of the types of the assignments that reach it. Assignments and reads share a buffer only where a
value passes between them. Loops make this circular, so a function is translated again until nothing here changes.
"""

from collections.abc import Hashable, Iterable

from hybrid.frontends.script.promotion import ScalarType, join
from hybrid.ir.dtypes import BOOL, DType

Key = Hashable  # an assignment or a variable, within one inlined call
Home = tuple[Key, DType]


class Storage:
    def __init__(self) -> None:
        self._types: dict[Key, ScalarType] = {}
        self._not_scalars: set[Key] = set()
        self._merged: dict[Home, Home] = {}
        self._homes: dict[Key, dict[DType, Home]] = {}
        self._reads: dict[tuple[tuple[Key, ...], DType], None] = {}
        self._earlier_reads: dict[tuple[tuple[Key, ...], DType], None] = {}
        self.tracked: set[Key] = set()  # variables that need a run-time record of whether they are assigned
        self._changed = False

    def define(self, assignment: Key, type_: ScalarType | None) -> list[Home]:
        """Records an assignment (of something other than a scalar, for None), and gives the homes that it fills."""
        if type_ is None:
            self._changed |= assignment not in self._not_scalars
            self._not_scalars.add(assignment)
            return []
        known = self._types.get(assignment)
        self._types[assignment] = join(known, type_) if known else type_
        self._changed |= self._types[assignment] != known
        return list(self._homes.get(assignment, {}).values())

    def are_scalars(self, assignments: Iterable[Key]) -> bool:
        return self._not_scalars.isdisjoint(assignments)

    def read(self, assignments: Iterable[Key]) -> tuple[ScalarType, Home | None]:
        """The type and home of a read. Until one of its assignments is seen, it has the least type and no home."""
        seen = tuple(assignment for assignment in assignments if assignment in self._types)
        if not seen:
            return ScalarType(BOOL, weak=True), None
        type_ = join(*(self._types[assignment] for assignment in seen))
        self._reads[seen, type_.dtype] = None
        return type_, self._find((seen[0], type_.dtype))

    def track(self, variable: Key) -> None:
        self._changed |= variable not in self.tracked
        self.tracked.add(variable)

    def settle(self) -> bool:
        """Ends a translation. Gives whether it was made with the final types and homes."""
        settled = not self._changed and self._reads.keys() == self._earlier_reads.keys()
        self._earlier_reads, self._reads, self._changed = self._reads, {}, False
        self._merged, self._homes = {}, {}
        for assignments, dtype in self._earlier_reads:
            for assignment in assignments[1:]:
                self._merged[self._find((assignment, dtype))] = self._find((assignments[0], dtype))
        for assignments, dtype in self._earlier_reads:
            for assignment in assignments:
                self._homes.setdefault(assignment, {})[dtype] = self._find((assignment, dtype))
        return settled

    def _find(self, home: Home) -> Home:
        while self._merged.get(home, home) != home:
            home = self._merged[home]
        return home
