"""The measurements of a run, and what follows from them."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from benchmarks.measure import Measurement
from benchmarks.peers import OURS, is_ours

# Drift between rounds cannot close a gap this wide.
HOPELESS = 3


@dataclass
class Results:
    rows: list[str]
    peers: list[str]
    measurements: dict[tuple[str, str], list[Measurement]] = field(default_factory=dict)

    def add(self, row: str, peer: str, measurements: Iterable[Measurement]) -> None:
        self.measurements.setdefault((row, peer), []).extend(measurements)

    def of(self, rows: list[str]) -> "Results":
        return replace(self, rows=rows)

    @property
    def ours(self) -> list[str]:
        return list(filter(is_ours, self.peers))

    def outcomes(self, row: str, peer: str) -> list[Measurement]:
        """For each formulation, its best round, or its failure if any round failed."""
        rounds: dict[str, list[Measurement]] = {}
        for m in self.measurements.get((row, peer), []):
            rounds.setdefault(m.formulation, []).append(m)
        return [min(ms, key=lambda m: (m.status == "ok", m.seconds or 0)) for ms in rounds.values()]

    def cell(self, row: str, peer: str) -> Measurement:
        """A peer's fastest right formulation, or else its failure. Any failure of ours overrides our time."""
        outcomes = self.outcomes(row, peer)
        timed = [m for m in outcomes if m.status == "ok"]
        failed = [m for m in outcomes if m.status != "ok"]
        if failed and (is_ours(peer) or not timed):
            return failed[0]
        return min(timed, key=lambda m: m.seconds, default=Measurement("", "missing"))

    def times(self, row: str) -> dict[str, float]:
        return {peer: seconds for peer in self.peers if (seconds := self.cell(row, peer).seconds) is not None}

    def best_peer(self, row: str) -> str | None:
        times = self.times(row)
        return min((peer for peer in times if not is_ours(peer)), key=times.__getitem__, default=None)

    def ratio(self, row: str, ours: str = OURS) -> float | None:
        """The best peer's time over ours: above 1, we are faster."""
        times, best = self.times(row), self.best_peer(row)
        return times[best] / times[ours] if best and ours in times else None

    def mean_ratio(self, rows: Iterable[str], ours: str = OURS) -> float | None:
        """The geometric mean of the rows' ratios, if every one of them has a ratio."""
        ratios = [self.ratio(row, ours) for row in rows]
        return statistics.geometric_mean(ratios) if ratios and None not in ratios else None

    def settled(self, row: str, peer: str) -> set[str]:
        """The formulations not worth another round: they failed, or are hopelessly behind the best other peer."""
        best = self.best_peer(row)
        # Measured against the peers alone, so that the one we are compared with always gets every round.
        limit = HOPELESS * self.times(row)[best] if best and not is_ours(peer) else float("inf")
        return {m.formulation for m in self.outcomes(row, peer) if m.seconds is None or m.seconds > limit}

    def needs_round(self, row: str, peer: str) -> bool:
        outcomes = self.outcomes(row, peer)
        return not outcomes or len(self.settled(row, peer)) < len(outcomes)

    @property
    def failed_rows(self) -> list[str]:
        """The rows on which we gave no right answer."""
        return [row for row in self.rows if any(self.cell(row, ours).status != "ok" for ours in self.ours)]
