"""The rewrites. Each checks its own legality, so any list of them either keeps the answer or is refused."""

from hybrid.schedule.rewrites.buffers import Expand, Factor, Hold, Pack, Privatise
from hybrid.schedule.rewrites.domains import Cut
from hybrid.schedule.rewrites.dot_products import GroupTerms
from hybrid.schedule.rewrites.invariants import Precompute
from hybrid.schedule.rewrites.iteration import EvenSplit, Fuse, Reorder, Split
from hybrid.schedule.rewrites.kinds import SetKind
from hybrid.schedule.rewrites.layout import MoveAxis
from hybrid.schedule.rewrites.lengths import Limit
from hybrid.schedule.rewrites.locality import Adjoin, Shift, Shrink, Tidy, Widen
from hybrid.schedule.rewrites.mirroring import Mirror
from hybrid.schedule.rewrites.producers import ComputeAt, Inline
from hybrid.schedule.rewrites.rectangles import Rectify, Skip, Speculate, Tighten
from hybrid.schedule.rewrites.regrouping import Group, Separate
from hybrid.schedule.rewrites.scalars import Substitute
from hybrid.schedule.rewrites.screening import Screen
from hybrid.schedule.rewrites.search import Locate
from hybrid.schedule.rewrites.settle import Settle
from hybrid.schedule.rewrites.statements import Fission, Merge, Postpone, Unfold
from hybrid.schedule.rewrites.step import Step
from hybrid.schedule.rewrites.tensorize import Tensorize
from hybrid.schedule.rewrites.traffic import Anticipate, Stream
from hybrid.schedule.rewrites.versions import Specialise

__all__ = [
    "Adjoin",
    "Anticipate",
    "ComputeAt",
    "Cut",
    "EvenSplit",
    "Expand",
    "Factor",
    "Fission",
    "Fuse",
    "Group",
    "GroupTerms",
    "Hold",
    "Inline",
    "Limit",
    "Locate",
    "Merge",
    "Mirror",
    "MoveAxis",
    "Pack",
    "Postpone",
    "Precompute",
    "Privatise",
    "Rectify",
    "Reorder",
    "Screen",
    "Separate",
    "SetKind",
    "Settle",
    "Shift",
    "Shrink",
    "Skip",
    "Specialise",
    "Speculate",
    "Split",
    "Step",
    "Stream",
    "Substitute",
    "Tensorize",
    "Tidy",
    "Tighten",
    "Unfold",
    "Widen",
]
