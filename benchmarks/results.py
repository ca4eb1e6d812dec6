"""The measurements of a run, and what follows from them."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from benchmarks.measure import Measurement
from benchmarks.rows import OURS, Row

# Drift between rounds cannot close a gap this wide.
HOPELESS = 3


def is_ours(column: str) -> bool:
    """We may have several columns, such as "hybrid jit"."""
    return column.partition(" ")[0] == OURS


@dataclass
class Results:
    rows: Mapping[str, Row]
    columns: Sequence[str]
    measurements: dict[tuple[str, str], list[Measurement]] = field(default_factory=dict)

    def add(self, row: str, column: str, measurements: Iterable[Measurement]) -> None:
        self.measurements.setdefault((row, column), []).extend(measurements)

    @property
    def ours(self) -> list[str]:
        return list(filter(is_ours, self.columns))

    def outcomes(self, row: str, column: str) -> list[Measurement]:
        """For each formulation, its best round, or its failure if any round failed."""
        rounds: dict[str, list[Measurement]] = {}
        for m in self.measurements.get((row, column), []):
            rounds.setdefault(m.formulation, []).append(m)
        return [min(ms, key=lambda m: (m.status == "ok", m.value or 0)) for ms in rounds.values()]

    def cell(self, row: str, column: str) -> Measurement:
        """A column's best right formulation, or else its failure. Any failure of ours overrides our figure."""
        outcomes = self.outcomes(row, column)
        right = [m for m in outcomes if m.status == "ok"]
        failed = [m for m in outcomes if m.status != "ok"]
        if failed and (is_ours(column) or not right):
            return failed[0]
        return min(right, key=lambda m: m.value, default=Measurement("", "n/a"))

    def values(self, row: str) -> dict[str, float]:
        return {column: value for column in self.columns if (value := self.cell(row, column).value) is not None}

    def best_peer(self, row: str) -> str | None:
        values = self.values(row)
        return min((column for column in values if not is_ours(column)), key=values.__getitem__, default=None)

    def ratio(self, row: str, ours: str | None = None) -> float | None:
        """The best peer's time over ours, by default by our first route: above 1, we are faster."""
        values, best, ours = self.values(row), self.best_peer(row), ours or self.ours[0]
        return values[best] / values[ours] if best and ours in values else None

    def mean_ratio(self, rows: Iterable[str], ours: str | None = None) -> float | None:
        """The geometric mean of the rows' ratios, if every one of them has a ratio."""
        return geometric_mean([self.ratio(row, ours) for row in rows])

    def growth(self, row: str, figure: str) -> float | None:
        """One of our figures, over that of the row's baseline."""
        own, base = (self.cell(each, self.ours[0]).figures.get(figure) for each in (row, self.rows[row].baseline))
        return own / base if own and base else None

    def settled(self, row: str, column: str) -> set[str]:
        """The formulations not worth another round: they failed, or are hopelessly behind the best other peer."""
        best = self.best_peer(row)
        # Measured against the peers alone, so that the one we are compared with always gets every round.
        limit = HOPELESS * self.values(row)[best] if best and not is_ours(column) else float("inf")
        return {m.formulation for m in self.outcomes(row, column) if m.value is None or m.value > limit}

    def needs_round(self, row: str, column: str) -> bool:
        outcomes = self.outcomes(row, column)
        return len(self.settled(row, column)) < len(outcomes) if outcomes else column in self.rows[row].columns

    @property
    def failed_rows(self) -> list[str]:
        """The rows on which we gave no right answer."""
        return [row for row in self.rows if any(self.cell(row, ours).status not in ("ok", "n/a") for ours in self.ours)]


def geometric_mean(ratios: Sequence[float | None]) -> float | None:
    return statistics.geometric_mean(ratios) if ratios and None not in ratios else None
