"""The order in which the kinds of fusion are tried: first those that add no work."""

from hybrid.planning.arrange import arrange
from hybrid.planning.fusion.loops import fuse_nests
from hybrid.planning.fusion.producers import inline_maps, tile_stencils
from hybrid.planning.fusion.profitability import Profitability
from hybrid.planning.schedule import Schedule
from hybrid.planning.targets import Target


def fuse(schedule: Schedule, target: Target, boundary_cycles: int = 0) -> dict[str, str]:
    """Gives the reasons why tensors stayed, by their names.

    `boundary_cycles` is what it costs to leave even the smallest tensor between two nests.
    """
    profit = Profitability(schedule, target, boundary_cycles)
    inline_maps(profit, may_recompute=False)
    fuse_nests(profit)
    fused = schedule.program
    inline_maps(profit, may_recompute=True)
    if schedule.program is not fused:
        fuse_nests(profit)
    tile_stencils(profit)
    return {name: "; ".join(reasons) for name, reasons in profit.reasons.items()}


def fuse_loops(schedule: Schedule, target: Target) -> None:
    """Only the fusion that recomputes nothing and cuts no tiles, so that more can follow in a larger program."""
    arrange(schedule)
    fuse_nests(Profitability(schedule, target, boundary_cycles=0))
