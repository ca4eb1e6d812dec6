"""The rewrites. Each checks its own legality, so any list of them either keeps the answer or is refused."""

from hybrid.transforms.rewrites.buffers import Expand, Factor, Hold, Pack, Privatise
from hybrid.transforms.rewrites.domains import Cut
from hybrid.transforms.rewrites.dot_products import GroupTerms
from hybrid.transforms.rewrites.invariants import Precompute
from hybrid.transforms.rewrites.iteration import EvenSplit, Fuse, Reorder, Split
from hybrid.transforms.rewrites.kinds import SetKind
from hybrid.transforms.rewrites.layout import MoveAxis
from hybrid.transforms.rewrites.lengths import Limit
from hybrid.transforms.rewrites.locality import Adjoin, Shift, Shrink, Tidy, Widen
from hybrid.transforms.rewrites.mirroring import Mirror
from hybrid.transforms.rewrites.producers import ComputeAt, Inline
from hybrid.transforms.rewrites.rectangles import Rectify, Skip, Speculate, Tighten
from hybrid.transforms.rewrites.regrouping import Group, Separate
from hybrid.transforms.rewrites.scalars import Substitute
from hybrid.transforms.rewrites.screening import Screen
from hybrid.transforms.rewrites.search import Locate
from hybrid.transforms.rewrites.settle import Settle
from hybrid.transforms.rewrites.statements import Fission, Merge, Postpone, Unfold
from hybrid.transforms.rewrites.step import Step
from hybrid.transforms.rewrites.tensorize import Tensorize
from hybrid.transforms.rewrites.traffic import Anticipate, Stream
from hybrid.transforms.rewrites.versions import Specialise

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
