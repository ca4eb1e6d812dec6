"""The order in which the kinds of fusion are tried: first those that add no work."""

from hybrid.planning.cpu.costs import Costs
from hybrid.planning.fusion.inlining import inline_maps
from hybrid.planning.fusion.judge import Judge
from hybrid.planning.fusion.merging import merge_nests
from hybrid.planning.fusion.tiling import tile_stencils
from hybrid.planning.schedule import Schedule


def fuse(schedule: Schedule, costs: Costs, boundary_cycles: int = 0) -> dict[str, str]:
    """Gives the reasons why tensors stayed, by their names.

    `boundary_cycles` is what it costs to leave even the smallest tensor between two nests.
    """
    judge = Judge(schedule, costs, boundary_cycles)
    inline_maps(judge, may_recompute=False)
    merge_nests(judge)
    merged = schedule.program
    inline_maps(judge, may_recompute=True)
    if schedule.program is not merged:
        merge_nests(judge)
    tile_stencils(judge)
    return {name: "; ".join(reasons) for name, reasons in judge.reasons.items()}
